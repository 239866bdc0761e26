"""Builds a task's env, with its mask."""

import inspect
from collections.abc import Mapping
from typing import Any

from torchrl.envs import EnvBase

from torchspecs._arguments import checked_device, checked_seed, whole_number
from torchspecs.envs.registry import simulation_of, to_torchrl
from torchspecs.errors import SetupError, UnknownNameError
from torchspecs.masks.discovery.places import wrappers_of
from torchspecs.masks.discovery.request import MaskRequest
from torchspecs.masks.rules import Rules
from torchspecs.missions.wrapper import assigned_as_a_batch, with_other_missions
from torchspecs.tasks.task import Task
from torchspecs.torchrl.internals.envs import constructor_of
from torchspecs.torchrl.masking.wrapper import OnIllegal, is_masked, masked

_OF_MAKE = ("num_envs", "seed", "device", "rule", "task_rule", "on_illegal")


def build_env(
    task: Task,
    env_kwargs: Mapping[str, Any],
    *,
    ours: Mapping[str, Any] | None = None,
    shared: Mapping[str, Any] | None = None,
    num_envs: int | None = None,
    seed: int | None = None,
    device: Any = None,
    rule: Rules = None,
    task_rule: bool = True,
    on_illegal: OnIllegal = "raise",
    quiet: bool = False,
) -> EnvBase:
    """`make`. `ours` are options of `with_mask`, and so are the `shared` that the env leaves."""
    num_envs = None if num_envs is None else whole_number("num_envs", num_envs, 1)
    seed = None if seed is None else checked_seed(seed)
    device = None if device is None else checked_device(device)
    built, left, swallowed = _built(task, num_envs, env_kwargs, shared or {})

    def with_options(options: Mapping[str, Any]) -> EnvBase:
        request = task.mask.updated(**{**(ours or {}), **options})
        env = built if is_masked(built) else to_torchrl(built, request)
        env = env if device is None else env.to(device)
        rules = [task.rule_for(env) if task_rule else None, rule]
        return masked(env, rules, request, on_illegal, quiet=quiet)

    try:
        env = with_options({**left, **swallowed})
    except UnknownNameError as error:
        if "mask" not in swallowed:
            raise
        raise UnknownNameError(
            f"{error} If `mask` is meant for the env's **kwargs, bind it in the factory:"
            " ts.register(name, functools.partial(factory, mask=...))."
        ) from error
    env = assigned_as_a_batch(env)
    if task.missions:
        env = with_other_missions(env, task.missions, task.apply)
    elif task.apply:
        vars(env)["task_apply"] = task.apply
    if seed is not None:
        env.set_seed(seed)
    return env


def build_with_arguments(task: Task, arguments: Mapping[str, Any], **options: Any) -> EnvBase:
    """`build_env` for `env_kwargs` or `--env-arg`, which may hold `make`'s named parameters."""
    own = {name: value for name, value in arguments.items() if name in _OF_MAKE}
    rest = {name: value for name, value in arguments.items() if name not in own}
    return build_env(task, rest, **own, **options)


def _built(
    task: Task, num_envs: int | None, env_kwargs: Mapping[str, Any], shared: Mapping[str, Any]
) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """The env, the shared options that it does not take, and those that its **kwargs took."""
    named, takes_any = (
        _parameters(task.constructor()) if shared and task.constructor else ((), False)
    )
    given = {name: value for name, value in shared.items() if takes_any or name in named}
    while True:
        try:
            built = task.build(num_envs, **env_kwargs, **given)
            break
        except TypeError as error:
            refused = [n for n in (*given, *env_kwargs) if f"keyword argument {n!r}" in str(error)]
            if not refused:
                raise
            if refused[0] not in given:
                raise SetupError(f"the task does not take this argument: {error}") from error
            del given[refused[0]]
    left = {name: value for name, value in shared.items() if name not in given}
    if unnamed := given.keys() - set(named):
        for layer in wrappers_of(simulation_of(to_torchrl(built)).simulator):
            unnamed -= set(_parameters(type(layer))[0])
    return built, left, {name: given[name] for name in unnamed if _is_option(name, given[name])}


def _parameters(create: Any) -> tuple[list[str], bool]:
    """The names that a callable takes, and whether it takes any other too."""
    try:
        parameters = inspect.signature(constructor_of(create)[0]).parameters
    except (TypeError, ValueError):
        return [], False
    return list(parameters), any(one.kind is one.VAR_KEYWORD for one in parameters.values())


def _is_option(name: str, value: Any) -> bool:
    try:
        return bool(MaskRequest(**{name: value}))
    except (SetupError, ValueError):
        return False
