"""Converts between a `Batch` and a tensordict. The two share their tensors."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchspecs.spec.batch import AgentAxes, Batch, Key, as_key
from torchspecs.torchrl.internals.core import unchecked_tensordict


def as_batch(td: TensorDictBase) -> Batch:
    """A tensordict's leaves. One that is no tensor, such as a string, is passed along as it is."""
    entries: dict[Key, Tensor] = {}
    agent_axes: dict[tuple[str, ...], tuple[int, ...]] = {}

    def add(path: tuple[str, ...], node: TensorDictBase) -> None:
        for name, value in node.items():
            if type(value) is Tensor or not isinstance(value, TensorDictBase):
                entries[(*path, name) if path else name] = value
                continue
            inner = (*path, name)
            if value.ndim > node.ndim:
                agent_axes[_without_next(inner)] = tuple(value.batch_size[td.ndim :])
            add(inner, value)

    add((), td)
    return Batch(entries, tuple(td.batch_size), agent_axes)


def as_tensordict(batch: Batch) -> TensorDictBase:
    """What rules, hooks and TorchRL get. Setting an entry of it leaves `batch` as it is."""
    if isinstance(batch, TensorDictBase):  # TRANSITION
        return batch.copy()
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
    return unchecked_tensordict(entries, torch.Size(shape), device)


def _without_next(path: tuple[str, ...]) -> tuple[str, ...]:
    return path[1:] if path[0] == "next" else path
