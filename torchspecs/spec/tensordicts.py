"""Converts between a `Batch` and a tensordict. The two share their tensors."""

from contextlib import suppress
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor

from torchspecs.spec.batch import RAGGED, AgentAxes, Batch, Key, as_key
from torchspecs.torchrl.internals.core import unchecked_tensordict


def as_batch(td: TensorDictBase) -> Batch:
    """A tensordict's leaves. One that is no tensor, such as a string, is passed along as it is."""
    agent_axes: dict[tuple[str, ...], tuple[int, ...]] = {}
    batch = Batch((), tuple(td.batch_size), agent_axes)
    _add_leaves(batch, agent_axes, (), td)
    return batch


def _add_leaves(
    batch: Batch,
    agent_axes: dict[tuple[str, ...], tuple[int, ...]],
    path: tuple[str, ...],
    node: TensorDictBase,
) -> None:
    is_lazy = type(node) is LazyStackedTensorDict
    for name, value in _stacked_items(node) if is_lazy else node.items():
        if type(value) is Tensor or name == RAGGED or not _has_entries(value):
            batch[(*path, name) if path else name] = value
            continue
        inner = (*path, name)
        if len(value.batch_size) > len(node.batch_size):
            agent_axes[_without_next(inner)] = tuple(value.batch_size[len(batch.batch_size) :])
        _add_leaves(batch, agent_axes, inner, value)


def _has_entries(value: object) -> bool:
    if type(value) is TensorDict:  # The other checks take microseconds.
        return True
    return isinstance(value, TensorDictBase) and not is_non_tensor(value)


def _stacked_items(stack: LazyStackedTensorDict) -> list[tuple[str, Any]]:
    """The entries that all of a stack have in one shape, and the rest as one, under `RAGGED`."""
    items = []
    for name in stack.keys():
        with suppress(RuntimeError):
            items.append((name, stack.get(name)))
    rest = stack.exclude(*(name for name, _ in items))
    has_rest = any(len(part.keys()) for part in rest.tensordicts)
    return [*items, (RAGGED, rest)] if has_rest else items


def as_tensordict(batch: Batch) -> TensorDictBase:
    """What rules, hooks and TorchRL get. Setting an entry of it leaves `batch` as it is."""
    return _nested(batch, (), batch.batch_size, batch.batch_size, batch.agent_axes, batch.device)


def _nested(
    tensors: dict[Key, Tensor],
    path: tuple[str, ...],
    shape: tuple[int, ...],
    batch_size: tuple[int, ...],
    agent_axes: AgentAxes,
    device: torch.device,
) -> TensorDictBase:
    entries: dict[str, Tensor | TensorDictBase] = {}
    children: dict[str, dict[Key, Tensor]] = {}
    for key, tensor in tensors.items():
        if isinstance(key, str):
            entries[key] = tensor
        else:
            children.setdefault(key[0], {})[as_key(key[1:])] = tensor
    for name, own in children.items():
        inner = (*path, name)
        agents = agent_axes.get(_without_next(inner))
        own_shape = shape if agents is None else (*batch_size, *agents)
        entries[name] = _nested(own, inner, own_shape, batch_size, agent_axes, device)
    ragged: TensorDictBase = entries.pop(RAGGED, None)
    td = unchecked_tensordict(entries, torch.Size(shape), device)
    return td if ragged is None else ragged.copy().update(td)


def _without_next(path: tuple[str, ...]) -> tuple[str, ...]:
    return path[1:] if path[0] == "next" else path
