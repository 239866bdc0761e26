"""Calls a rule or a hook, and finds the mistakes that only a batch of envs brings out."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from numbers import Number
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchspecs._compat.torch import is_eager
from torchspecs.actions.groups import Group
from torchspecs.actions.rules import Rule
from torchspecs.actions.values import AmbiguousAxesError, Axes, UnsureAxes
from torchspecs.errors import MaskShapeError, SetupError, TorchSpecsError

Chosen = tuple[Tensor, ...] | None

_DATA = (Number, str, type(None), Tensor, np.ndarray, np.generic, range, torch.dtype, torch.device)
_CODE = (ModuleType, BuiltinFunctionType, type)
_MOST_LEVELS = 6


def ask(
    rule: Rule,
    role: str,
    group: Group,
    td: TensorDictBase,
    read: Callable[[Any, Axes], Tensor],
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
    may_confuse = group.agent_shape == axes["envs"] and not rule.has_agent_rows
    if not (may_confuse and td.numel() > 1 and is_eager()):
        return read(value, axes)
    try:
        return read(value, UnsureAxes(axes))
    except AmbiguousAxesError:
        result = read(value, axes).clone()  # The next call may refill the function's buffer.
    if not _has_agent_rows(rule, role, group, td, read, chosen):
        count = td.numel()
        raise MaskShapeError(
            f"the {role} {rule.name!r} for {group} returned {count} rows, and there are {count}"
            f" envs and {count} agents; expected an axis for each, [envs, agents, actions]. For one"
            f" mask per env, return mask[..., None, :].expand(*td.batch_size, {count}, -1). For one"
            " per agent, return mask.expand(*td.batch_size, -1, -1)."
        )
    rule.has_agent_rows = True
    return result


def _call(rule: Rule, td: TensorDictBase, chosen: Chosen) -> Any:
    return rule.fn(td) if chosen is None else rule.fn(td, chosen)


def _call_on(rule: Rule, td: TensorDictBase, chosen: Chosen, index: Any) -> Any:
    return _call(rule, td[index], chosen and tuple(choice[index] for choice in chosen))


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
    read: Callable[[Any, Axes], Tensor],
    chosen: Chosen,
) -> bool:
    """Whether the rows stay the same with one env, and cannot be those of a simulator's batch."""
    try:
        read(_call_on(rule, td, chosen, slice(1)), {"envs": (1,), "agents": group.agent_shape})
    except Exception:
        return False
    # What a policy calls meets batches of every size, so it cannot rest on a simulator's.
    return role != "rule" or _is_plain(rule.fn, _MOST_LEVELS)


def _is_plain(value: object, levels: int) -> bool:
    """Whether it is fixed data, or a function that reaches nothing else."""
    if isinstance(value, _DATA + _CODE):
        return True
    if callable(value):
        value = inspect.unwrap(value)
    if inspect.isfunction(value):
        value = _captured(value)
    if not (levels and isinstance(value, Mapping | list | tuple | set)):
        return False
    items = value.values() if isinstance(value, Mapping) else value
    return all(_is_plain(item, levels - 1) for item in items)


def _captured(function: FunctionType) -> list[object]:
    """The variables that a function takes from around it, and its defaults."""
    values = [function.__globals__.get(name) for name in _names_in(function.__code__)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It has yet to be assigned.
            values.append(cell.cell_contents)
    return [*values, *(function.__defaults__ or ())]


def names_used(rules: Collection[Rule]) -> set[str]:
    """The names and keys in the code of these rules, and of the functions that they call."""
    used = {rule.name for rule in rules}
    functions: list[object] = [rule.fn for rule in rules]
    for _ in range(2):
        plain = [one for one in map(_function_of, functions) if inspect.isfunction(one)]
        for function in plain:
            used.update(_names_in(function.__code__, keys=True))
        functions = [value for function in plain for value in _captured(function)]
    return used


def _function_of(value: object) -> object:
    """The plain function behind a method or a `partial`."""
    if isinstance(value, partial):
        return _function_of(value.func)
    return value.__func__ if inspect.ismethod(value) else value


def _names_in(code: CodeType, *, keys: bool = False) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant, keys=keys)
        elif keys:
            items = constant if isinstance(constant, tuple) else (constant,)
            yield from (item for item in items if isinstance(item, str) and item)
