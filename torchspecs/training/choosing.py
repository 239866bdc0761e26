"""Settles a run's options from what was given, what was stored, the task and the algorithm."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torchspecs.errors import RunError, SetupError
from torchspecs.games.opponents.names import is_name
from torchspecs.tasks.task import Task
from torchspecs.training.options import ALGORITHM_OPTIONS, Options

# A batch from few envs is made longer: to this share of the run, and to this many minibatches.
_SHARE_OF_THE_RUN, _LEAST_MINIBATCHES = 1 / 32, 2
# A network's own defaults are for long runs. A short one gets smaller batches, and so more of them.
_LEAST_STEPS, _LEAST_MINIBATCH, _MINIBATCH_SHARE = 32, 128, 1 / 512
# A batch from many envs is made shorter, to the same share of the run, but keeps this many steps.
_FEWEST_STEPS = 4
OF_THE_LAYERS = ("recurrent", "hidden", "share_params", "central_critic")
_OF_THE_PROBLEM = ("env_kwargs", "missions", "mask_form", "idle_branches")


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
        layers.insert(0, task.tuned.get(name, {}) if task else {})
        self._algorithm, self._layers = ALGORITHM_OPTIONS[name], layers
        self._chosen = earlier, given
        self.options = Options.of(self._algorithm.defaults, *layers)

    def for_network(self, network: str) -> Options:
        """The options, with the defaults that suit this network."""
        return Options.of(*self._defaults(network), *self._layers, {"network": network})

    def _defaults(self, network: str) -> list[Mapping[str, Any]]:
        return [self._algorithm.defaults, self._algorithm.network_defaults.get(network, {})]

    def for_envs(self, network: str, count: int) -> Options:
        """`for_network`, with a default batch and minibatch that suit this many envs and frames."""
        options, (_, own) = self.for_network(network), self._defaults(network)
        if "minibatch" in own and self._is_open("minibatch"):
            size = max(int(options.frames * _MINIBATCH_SHARE), _LEAST_MINIBATCH)
            options = options.replace(minibatch=min(size, options.minibatch))
        if self._is_open("steps"):
            options = self._for_few_envs(options, network, count)
        if all(layer.get("steps") is None for layer in self._chosen):
            options = self._for_many_envs(options, network, count)
        return options

    def _for_many_envs(self, options: Options, network: str, count: int) -> Options:
        """More envs than the defaults are for would leave a run only a few updates."""
        usual = Options.of(*self._defaults(network), *self._layers[:2])
        most = max(usual.num_envs * usual.steps, options.frames * _SHARE_OF_THE_RUN)
        steps = max(math.ceil(most / count), _FEWEST_STEPS)
        return options.replace(steps=min(steps, options.steps))

    def _for_few_envs(self, options: Options, network: str, count: int) -> Options:
        own = self._defaults(network)[1]
        defaults = Options.of(*self._defaults(network))
        wanted = max(options.frames * _SHARE_OF_THE_RUN, _LEAST_MINIBATCHES * options.minibatch)
        steps = math.ceil(min(wanted, defaults.num_envs * defaults.steps, options.frames) / count)
        least = min(options.steps, _LEAST_STEPS) if own else options.steps
        return options.replace(steps=max(steps, least))

    def _is_open(self, option: str) -> bool:
        return all(layer.get(option) is None for layer in self._layers)


def refuse_change(name: str, stored: str | None, asked: str | None) -> None:
    """Raise if a resumed run would get another task or algorithm."""
    if None not in (stored, asked) and stored != asked:
        raise RunError(
            f"this run has the {name} {stored}, so it does not fit {asked}. Resume it with its own"
            f" {name}, or choose another folder."
        )


def resumed_with(given: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, for a resumed run. Format 1 wrote True for the critic that is now "agents"."""
    repeats = given.get("central_critic") is True and stored["central_critic"] == "agents"
    return {**given, "central_critic": "agents"} if repeats else dict(given)


@contextmanager
def naming_other_layers(earlier: Mapping[str, Any], options: Options) -> Iterator[None]:
    """Where weights do not fit, blame an option that has changed the layers."""
    try:
        yield
    except RunError as error:
        for name in OF_THE_LAYERS if isinstance(error.__cause__, RuntimeError) else ():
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
    arguments = now.get("factory_arguments")
    if before.get("factory_arguments", arguments) != arguments:
        changed.append("argument of the factory")
    return changed


def _opponent_of(header: Mapping[str, Any]) -> str:
    name: str = header["options"].get("opponent") or "self"
    return name if is_name(name) else os.path.realpath(name)


def refuse_task_options(options: Mapping[str, Any]) -> None:
    """Raise if an option is for building envs, and there is no task to build them from."""
    for name in ("num_envs", "env_kwargs", "task_rule", "workers", "ray"):
        if options.get(name) is not None:
            raise SetupError(
                f"`{name}` is for building envs, and `train` was given a built one. Pass a factory"
                " in its place: the env's class, or a function that returns a new env."
            )
