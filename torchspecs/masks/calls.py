"""Calls a rule or a hook, and finds the mistakes that only a batch of envs brings out."""

import inspect
from collections.abc import Callable

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from torchspecs._compat.torch import is_eager
from torchspecs._pickling import dumps_without
from torchspecs.errors import MaskShapeError, SetupError, TorchSpecsError
from torchspecs.masks.rules import Rule
from torchspecs.masks.values import AmbiguousAxesError, Axes, UnsureAxes
from torchspecs.spec.groups import Group

Chosen = tuple[Tensor, ...] | None


def ask(
    rule: Rule,
    role: str,
    group: Group,
    td: TensorDictBase,
    read: Callable[[object, Axes], Tensor],
    chosen: Chosen = None,
) -> Tensor:
    """What `read(value, axes)` makes of the function's answer in `td`.

    `role` is what messages call the function, and `chosen` is for a `Dependent` one.
    """
    try:
        value = _call(rule, td, chosen)
    except Exception as error:
        if isinstance(error, TorchSpecsError) or not _works_on_one_env(rule, td, chosen):
            raise
        raise SetupError(
            f"the {role} {rule.name!r} works on one env, and raised {error!r:.200} on a batch of"
            f" shape {list(td.batch_size)}. Rules and hooks get a batch of envs, and return a mask"
            " for each. Use tensor operations in place of .item() and `if`: mask ="
            " torch.ones(*td.batch_size, n, dtype=torch.bool); mask[..., 0] = condition. Or run it"
            " env by env, which is slower: lambda td: torch.stack([torch.as_tensor(fn(one)) for one"
            " in td.reshape(-1)]).reshape(*td.batch_size, -1)."
        ) from error
    axes = group.axes(td)
    if group.agent_shape != axes["envs"] or rule.has_agent_rows or td.numel() < 2 or not is_eager():
        return read(value, axes)
    try:
        return read(value, UnsureAxes(axes))
    except AmbiguousAxesError as doubt:
        # Copies, since the next call may refill the function's buffer.
        table = doubt.args[0].cpu().clone()
    result = read(value, axes).clone()
    if rule.agent_table is None and _has_agent_rows(rule, role, group, td, read, chosen):
        # What a policy calls meets batches of every size, so it cannot rest on a simulator's.
        if role != "rule":
            rule.has_agent_rows = True
            return result
        rule.agent_table = table
    if rule.agent_table is None or not rule.agent_table.equal(table):
        count = td.numel()
        raise MaskShapeError(
            f"the {role} {rule.name!r} for {group} returned {count} rows, and there are {count}"
            f" envs and {count} agents; expected an axis for each, [envs, agents, actions]. For one"
            f" mask per env, return mask[..., None, :].expand(*td.batch_size, {count}, -1). For one"
            " per agent, return mask.expand(*td.batch_size, -1, -1)."
        )
    return result


def _call(rule: Rule, td: TensorDictBase, chosen: Chosen) -> object:
    return rule.fn(td) if chosen is None else rule.fn(td, chosen)


def _call_on(
    rule: Rule, td: TensorDictBase, chosen: Chosen, index: slice | tuple[int, ...]
) -> object:
    own = None if chosen is None else tuple(choice[index] for choice in chosen)
    return _call(rule, td[index], own)


def _works_on_one_env(rule: Rule, td: TensorDictBase, chosen: Chosen) -> bool:
    """Whether the function takes each env of the batch by itself."""
    if not (td.ndim and td.numel() and is_eager()):
        return False
    try:
        for index in np.ndindex(*td.batch_size):
            _call_on(rule, td, chosen, index)
    except Exception:
        return False
    return True


def _has_agent_rows(
    rule: Rule,
    role: str,
    group: Group,
    td: TensorDictBase,
    read: Callable[[object, Axes], Tensor],
    chosen: Chosen,
) -> bool:
    """Whether the rows stay the same with one env, and cannot be those of a simulator's batch."""
    try:
        read(_call_on(rule, td, chosen, slice(1)), {"envs": (1,), "agents": group.agent_shape})
    except Exception:
        return False
    return role != "rule" or not _holds_an_env(rule.fn)


def _holds_an_env(function: Callable[..., object]) -> bool:
    """Whether a copy of the function would take an env or a simulator with it."""
    try:
        # Pickle stores a module's function by name, without the variables that it uses.
        used = inspect.getclosurevars(function).globals if inspect.isfunction(function) else {}
        return bool(dumps_without((function, used), _is_env)[1])
    except Exception:  # Plain data can be pickled.
        return True


def _is_env(value: object) -> bool:
    return hasattr(type(value), "reset") and hasattr(type(value), "step")
