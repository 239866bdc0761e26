"""Builds a task's env, with its mask."""

from collections.abc import Mapping
from typing import Any

import torch
from torchrl.envs import EnvBase

from torchspecs._arguments import checked_device, checked_seed, whole_number
from torchspecs.envs.registry import to_torchrl
from torchspecs.errors import SetupError
from torchspecs.masks.rules import Rules
from torchspecs.missions.wrapper import assigned_as_a_batch, with_other_missions
from torchspecs.tasks.factories import on_device, on_own_device, open_parameters
from torchspecs.tasks.task import Task
from torchspecs.torchrl.masking.wrapper import OnIllegal, is_masked, masked

_PARAMETERS_OF_MAKE = ("num_envs", "seed", "device", "rule", "task_rule", "on_illegal")


def build_env(
    task: Task,
    env_kwargs: Mapping[str, object],
    *,
    ours: Mapping[str, object] | None = None,
    num_envs: int | None = None,
    seed: int | None = None,
    device: torch.device | str | None = None,
    rule: Rules = None,
    task_rule: bool = True,
    on_illegal: OnIllegal = "raise",
    quiet: bool = False,
    moves: bool = True,
) -> EnvBase:
    """`make`. `env_kwargs` go to the simulator, and `ours` are fields of a `MaskRequest`.

    Without `moves`, an env that cannot be built on `device` stays where it is built.
    """
    num_envs = None if num_envs is None else whole_number("num_envs", num_envs, 1)
    seed = None if seed is None else checked_seed(seed)
    device = None if device is None else checked_device(device)
    request = task.mask.updated(**(ours or {}))
    is_built_there = device not in (None, "cpu") and _takes_device(task)
    built = _built(task, num_envs, env_kwargs, {"device": device} if is_built_there else {})
    env = built if isinstance(built, EnvBase) and is_masked(built) else to_torchrl(built, request)
    if device is not None:
        env = on_device(env, device) if moves else on_own_device(env)
    own_rule = task.rule_for(env) if task_rule and task.rule_for else None
    env = masked(env, [own_rule, rule], request, on_illegal, quiet=quiet)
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
    own = {name: value for name, value in arguments.items() if name in _PARAMETERS_OF_MAKE}
    rest = {name: value for name, value in arguments.items() if name not in own}
    return build_env(task, rest, **own, **options)


def _takes_device(task: Task) -> bool:
    if task.constructor is None:
        return task.takes_device
    return "device" in open_parameters(task.constructor())


def _built(
    task: Task, num_envs: int | None, env_kwargs: Mapping[str, object], place: Mapping[str, object]
) -> object:
    try:
        return task.build(num_envs, **env_kwargs, **place)
    except TypeError as error:
        if not env_kwargs:
            raise
        raise SetupError(
            f"the task does not take this argument list, {list(env_kwargs)}: {error}"
        ) from error
