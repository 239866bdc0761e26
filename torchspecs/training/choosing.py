"""Settles a run's options from what was given, what was stored, the task and the algorithm."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from torchspecs.errors import RunError, SetupError, unknown_name
from torchspecs.tasks.task import Task
from torchspecs.training.algorithms.registry import ALGORITHMS
from torchspecs.training.options import Options

# A batch from few envs is made longer: to this share of the run, and to this many minibatches.
_SHARE_OF_THE_RUN, _LEAST_MINIBATCHES = 1 / 32, 2


class Choice:
    """The first of these that has an option wins: `given`, `earlier`, the task, the algorithm.

    `earlier` are the options of the resumed run, or those that `init` implies.
    """

    def __init__(
        self, given: Mapping[str, Any], earlier: Mapping[str, Any], task: Task | None
    ) -> None:
        layers = [task.train_defaults if task else {}, earlier, given]
        if earlier.get("env_kwargs") and isinstance(given.get("env_kwargs"), Mapping):
            layers.append({"env_kwargs": {**earlier["env_kwargs"], **given["env_kwargs"]}})
        name = Options.of(*({"algorithm": layer.get("algorithm")} for layer in layers)).algorithm
        if name not in ALGORITHMS:
            raise SetupError(unknown_name("algorithm", name, ALGORITHMS))
        layers.insert(0, task.tuned.get(name, {}) if task else {})
        self._has_steps = any(layer.get("steps") is not None for layer in layers)
        self._defaults = Options.of(ALGORITHMS[name].defaults)
        self.options = Options.of(ALGORITHMS[name].defaults, *layers)

    def for_envs(self, count: int) -> Options:
        """The options, with default `steps` that make a useful batch from this many envs."""
        options, usual = self.options, self._defaults.num_envs * self._defaults.steps
        if self._has_steps:
            return options
        wanted = max(options.frames * _SHARE_OF_THE_RUN, _LEAST_MINIBATCHES * options.minibatch)
        steps = math.ceil(min(wanted, usual, options.frames) / count)
        return dataclasses.replace(options, steps=max(steps, options.steps))


def refuse_change(name: str, stored: str | None, asked: str | None) -> None:
    """Raise if a resumed run would get another task or algorithm."""
    if None not in (stored, asked) and stored != asked:
        raise RunError(
            f"this run has the {name} {stored}, so it does not fit {asked}. Resume it with its own"
            f" {name}, or choose another folder."
        )


def refuse_task_options(options: Mapping[str, Any]) -> None:
    """Raise if an option is for building envs, and there is no task to build them from."""
    for name in ("num_envs", "env_kwargs", "task_rule", "workers", "ray"):
        if options.get(name) is not None:
            raise SetupError(
                f"`{name}` is for building envs, and `train` was given a built one. Pass a factory"
                " in its place: the env's class, or a function that returns a new env."
            )
