"""Settles a run's options from what was given, what was stored, the task and the algorithm."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torchspecs.errors import RunError
from torchspecs.games.opponents.names import is_name
from torchspecs.tasks.task import Task
from torchspecs.training.options import ALGORITHM_OPTIONS, Options

# The default batch grows on few envs and shrinks on many, towards this share of the run.
_BATCH_SHARE = 1 / 32
_MIN_MINIBATCHES = 2
_MIN_STEPS = 4
# A network's own defaults are for long runs. A short one gets smaller batches, down to these.
_NETWORK_MIN_STEPS = 32
_NETWORK_MIN_MINIBATCH = 128
_MINIBATCH_SHARE = 1 / 512

OF_THE_LAYERS = ("recurrent", "hidden", "share_params", "central_critic")
_OF_THE_PROBLEM = ("env_kwargs", "missions", "mask_form", "idle_branches")


def resolve_config(
    given: Mapping[str, Any],
    earlier: Mapping[str, Any],
    task: Task | None,
    *,
    network: str | None = None,
    num_envs: int | None = None,
) -> Options:
    """The first that has an option wins: `given`, `earlier`, the task, the network, the algorithm.

    Args:
        given: The caller's options. None stands for "not given".
        earlier: The options of the resumed run, or those that `init` implies.
        network: The kind of network, once the env's specs have decided it.
        num_envs: The number of training envs, once it is known. A batch or a minibatch that was
            left to its default is then sized for that many.
    """
    chosen = [earlier, given]
    if earlier.get("env_kwargs") and isinstance(given.get("env_kwargs"), Mapping):
        chosen.append({"env_kwargs": {**earlier["env_kwargs"], **given["env_kwargs"]}})
    of_task = [task.train_defaults] if task else []
    name = Options.of(
        *({"algorithm": each.get("algorithm")} for each in of_task + chosen)
    ).algorithm
    if task:
        of_task.insert(0, task.tuned.get(name, {}))
    algorithm = ALGORITHM_OPTIONS[name]
    of_network = algorithm.network_defaults.get(network, {}) if network else {}
    defaults = [algorithm.defaults, of_network]
    options = Options.of(*defaults, *of_task, *chosen, {"network": network})
    if num_envs is None:
        return options

    if "minibatch" in of_network and not _is_set("minibatch", of_task + chosen):
        size = max(int(options.frames * _MINIBATCH_SHARE), _NETWORK_MIN_MINIBATCH)
        options = options.replace(minibatch=min(size, options.minibatch))
    if not _is_set("steps", of_task + chosen):
        least = min(options.steps, _NETWORK_MIN_STEPS) if of_network else options.steps
        steps = _steps_for_few_envs(options, Options.of(*defaults), num_envs)
        options = options.replace(steps=max(steps, least))
    if not _is_set("steps", chosen):
        steps = _steps_for_many_envs(options, Options.of(*defaults, *of_task), num_envs)
        options = options.replace(steps=min(steps, options.steps))
    return options


def _is_set(option: str, layers: Iterable[Mapping[str, object]]) -> bool:
    return any(layer.get(option) is not None for layer in layers)


def _steps_for_few_envs(options: Options, usual: Options, num_envs: int) -> int:
    """Fewer envs than the `usual` options are for would leave a batch too small to learn from."""
    wanted = max(options.frames * _BATCH_SHARE, _MIN_MINIBATCHES * options.minibatch)
    batch = min(wanted, usual.num_envs * usual.steps, options.frames)
    return math.ceil(batch / num_envs)


def _steps_for_many_envs(options: Options, usual: Options, num_envs: int) -> int:
    """More envs than the `usual` options are for would leave a run only a few updates."""
    batch = max(usual.num_envs * usual.steps, options.frames * _BATCH_SHARE)
    return max(math.ceil(batch / num_envs), _MIN_STEPS)


def refuse_change(name: str, stored: str | None, asked: str | None) -> None:
    """Raise if a resumed run would get another task or algorithm."""
    if None not in (stored, asked) and stored != asked:
        raise RunError(
            f"this run has the {name} {stored}, so it does not fit {asked}. Resume it with its own"
            f" {name}, or choose another folder."
        )


@contextmanager
def naming_other_layers(earlier: Mapping[str, Any], options: Options) -> Iterator[None]:
    """Where weights do not fit, blame an option that has changed the layers."""
    try:
        yield
    except RunError as error:
        if not isinstance(error.__cause__, RuntimeError):  # What torch raises for other weights.
            raise
        for name in OF_THE_LAYERS:
            if name in earlier and earlier[name] != getattr(options, name):
                raise RunError(
                    f"these weights were trained with {name}={earlier[name]!r}, so they do not fit"
                    f" {getattr(options, name)!r}. Leave `{name}` out, or start a new run."
                ) from error
        raise


def changes_of_the_problem(
    before: Mapping[str, Any], now: Mapping[str, Any], also: Iterable[str] = ()
) -> list[str]:
    """What differs between two runs' headers, of all that decides the rewards and legal actions."""

    def problem(header: Mapping[str, Any]) -> dict[str, Any]:
        rules = [list(form["rules"]) for form in header["specs"]["native"].values()]
        return {
            **{name: header["options"][name] for name in _OF_THE_PROBLEM},
            **{name: header[name] for name in also},
            "rule": (rules, "dependent" in header["needs"]),
            "opponent": (_opponent_of(header), "opponent" in header["needs"]),
            "mask_hook": "mask_hook" in header["needs"],
            "mask": header["specs"]["mask_source"],
        }

    old = problem(before)
    changed = [name for name, value in problem(now).items() if old[name] != value]
    arguments = before["factory_arguments"], now["factory_arguments"]
    if None not in arguments and arguments[0] != arguments[1]:
        changed.append("argument of the factory")
    return changed


def _opponent_of(header: Mapping[str, Any]) -> str:
    name: str = header["options"].get("opponent") or "self"
    return name if is_name(name) else os.path.realpath(name)
