"""Gathers branches of unequal size into a few padded blocks, to avoid a loop over branches."""

from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from torchspecs._compat.torch import is_eager

# Branches up to this size share a block: another block would cost more than their padding.
_SMALL = 8


def _pick(values: Tensor, index: Tensor | slice) -> Tensor:
    if isinstance(index, slice):
        return values[..., index]
    # On the last axis gather is several times faster than index_select, especially backward.
    return values.gather(-1, index.expand(*values.shape[:-1], -1))


def _by_padded_size(branches: tuple[int, ...]) -> dict[int, list[int]]:
    """The numbers of the branches that are padded to each size."""
    padded = {}
    size = max(branches)
    for own in sorted(set(branches), reverse=True):
        if 2 * own < size and size > _SMALL:
            size = own
        padded[own] = size
    by_size: dict[int, list[int]] = {}
    for number, own in enumerate(branches):
        by_size.setdefault(padded[own], []).append(number)
    return by_size


class Buckets:
    """Branches sorted into buckets. Padding at most doubles a size, so there are O(log n) of them.

    Attributes:
        members: The branch numbers in each bucket.
        real: For each bucket, which of its `[members, size]` entries are not padding; None if all.
    """

    def __init__(self, branches: tuple[int, ...], device: torch.device) -> None:
        by_size = _by_padded_size(branches)
        self.members = list(by_size.values())
        self._shapes = [(len(members), size) for size, members in by_size.items()]
        self.real: list[Tensor | None] = []
        self._sources: list[Tensor | slice] = []
        starts = [0, *accumulate(branches)]
        total = sum(branches)
        columns = []
        for size, members in by_size.items():
            start = torch.tensor([[starts[member]] for member in members], device=device)
            own_size = torch.tensor([[branches[member]] for member in members], device=device)
            steps = torch.arange(size, device=device)
            is_padded = any(branches[member] < size for member in members)
            self.real.append(steps < own_size if is_padded else None)
            # Padding is numbered past the last column, so that it sorts last.
            columns.append(torch.where(steps < own_size, start + steps, total).flatten())
            if is_padded or members[-1] - members[0] >= len(members):
                self._sources.append(columns[-1].clamp(max=total - 1))
            else:
                self._sources.append(slice(starts[members[0]], starts[members[-1] + 1]))
        self._flat_order = torch.cat(columns).argsort()[:total]
        self._order = torch.tensor([m for members in self.members for m in members], device=device)
        self._inverse = self._order.argsort()

    def block(self, flat: Tensor, number: int) -> Tensor:
        """One bucket's `[..., members, size]`, from `[..., sum(branches)]`."""
        return _pick(flat, self._sources[number]).unflatten(-1, self._shapes[number])

    def flat(self, blocks: list[Tensor]) -> Tensor:
        """`[..., sum(branches)]`, from every bucket's block."""
        return _pick(torch.cat([block.flatten(-2) for block in blocks], -1), self._flat_order)

    def split(self, choices: Tensor) -> list[Tensor]:
        """Each bucket's `[..., members]`, from `[..., branches]`."""
        if len(self.members) == 1:
            return [choices]
        return list(_pick(choices, self._order).split([count for count, _ in self._shapes], -1))

    def join(self, choices: list[Tensor]) -> Tensor:
        """The inverse of `split`."""
        return choices[0] if len(choices) == 1 else _pick(torch.cat(choices, -1), self._inverse)


def buckets_for(branches: tuple[int, ...], device: torch.device) -> Buckets:
    """The buckets of these branches. They are cached in eager mode, where tensors are real."""
    return _cached(branches, device) if is_eager() else Buckets(branches, device)


@lru_cache(maxsize=64)
def _cached(branches: tuple[int, ...], device: torch.device) -> Buckets:
    with torch.inference_mode(False):
        return Buckets(branches, device)
