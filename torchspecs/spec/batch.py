"""The flat dict of tensors that envs, layers, actors and losses pass to one another."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from torchspecs._devices import moved_together

# A name, or a path of two or more: "observation", ("agents", "action"), ("next", "done").
Key = str | tuple[str, ...]
# The axes that the entries under a path have after the batch's, such as {("agents",): (4,)}.
AgentAxes = Mapping[tuple[str, ...], tuple[int, ...]]
# This entry is no tensor. It holds what differs in shape among a TorchRL env's envs or agents.
RAGGED = "_ragged"


def as_path(key: Key) -> tuple[str, ...]:
    """A key as a tuple, nested or not."""
    return (key,) if isinstance(key, str) else tuple(key)


def as_key(path: Sequence[str]) -> Key:
    """A path in the form in which a batch and a tensordict list their keys."""
    return path[0] if len(path) == 1 else tuple(path)


def next_key(key: Key) -> Key:
    """Where a stored step keeps the value that this entry had after it."""
    return ("next", *as_path(key))


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    """`torch.cat`, without the copy of a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)


class Batch(dict[Key, Tensor]):
    """Tensors of shape `[*batch_size, *agents, ...]`, on one device, under a tensordict's keys.

    It checks nothing, and so costs what a dict costs. Replace an entry rather than change it in
    place: other batches may share it.

    Attributes:
        batch_size: The env's for one state, `[envs, time]` for stored steps.
        agent_axes: What `as_tensordict` needs to give each group its own batch size.
    """

    __slots__ = ("agent_axes", "batch_size")

    def __init__(
        self,
        entries: Mapping[Key, Tensor] | Iterable[tuple[Key, Tensor]],
        batch_size: tuple[int, ...],
        agent_axes: AgentAxes,
    ) -> None:
        dict.__init__(self, entries)
        self.batch_size = batch_size
        self.agent_axes = agent_axes

    def __reduce__(self) -> tuple[type["Batch"], tuple[object, ...]]:
        return Batch, (dict(self), self.batch_size, self.agent_axes)

    @property
    def device(self) -> torch.device:
        for value in self.values():
            if isinstance(value, Tensor):
                return value.device
        return torch.empty(0).device

    def numel(self) -> int:
        """The number of states."""
        return math.prod(self.batch_size)

    def copy(self) -> "Batch":
        """A batch of the same tensors, whose entries can be replaced."""
        return Batch(self, self.batch_size, self.agent_axes)

    def like(self, entries: Mapping[Key, Tensor]) -> "Batch":
        """Other entries for the same states."""
        return Batch(entries, self.batch_size, self.agent_axes)

    def to(self, device: torch.device) -> "Batch":
        """The same on `device`, in one transfer. An entry that is no tensor stays as it is."""
        if self.device == device:
            return self
        tensors = {key: value for key, value in self.items() if isinstance(value, Tensor)}
        arrived = moved_together(list(tensors.values()), device)
        return self.like({**self, **dict(zip(tensors, arrived, strict=True))})

    def select(self, keys: Iterable[Key]) -> "Batch":
        """Those of these entries that it has."""
        return self.like({key: self[key] for key in keys if key in self})

    def following(self) -> "Batch":
        """The states that these steps led to: the entries under "next"."""
        after = (key for key in self if isinstance(key, tuple) and key[0] == "next")
        return self.like({as_key(key[1:]): self[key] for key in after})

    def map(self, change: Callable[[Tensor], Tensor], batch_size: tuple[int, ...]) -> "Batch":
        """`change` of each entry, after which they have this batch size."""
        changed = {key: change(value) for key, value in self.items()}
        return Batch(changed, batch_size, self.agent_axes)

    def reshape(self, *batch_size: int) -> "Batch":
        """The same states along other leading axes."""
        axes = len(self.batch_size)
        return self.map(lambda value: value.reshape(batch_size + value.shape[axes:]), batch_size)

    def rows(self, indices: Tensor) -> "Batch":
        """The states at these indices of the first axis."""

        def taken(value: Tensor) -> Tensor:
            # `index_select` is several times as fast, but an entry may be no tensor.
            return value.index_select(0, indices) if isinstance(value, Tensor) else value[indices]

        return self.map(taken, (len(indices), *self.batch_size[1:]))
