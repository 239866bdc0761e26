"""Gathers branches of unequal size into a few padded blocks, so that no loop runs over them."""

from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from torchspecs._compat.torch import is_eager

# Branches this small share a block whatever their sizes: a block costs more than their padding.
_SMALL = 8


def _pick(values: Tensor, index: Tensor) -> Tensor:
    # On the last axis gather is several times quicker than index_select, above all backwards.
    return values.gather(-1, index.expand(*values.shape[:-1], -1))


class Buckets:
    """Branches sorted into buckets. Padding at most doubles a size, so there are O(log n) of them.

    Attributes:
        members: The branch numbers in each bucket.
        real: For each bucket, which of its `[members, size]` entries are not padding; None if all.
    """

    def __init__(self, branches: tuple[int, ...], device: torch.device) -> None:
        padded, size = {}, max(branches)
        for own in sorted(set(branches), reverse=True):
            size = padded[own] = size if 2 * own >= size or size <= _SMALL else own
        by_size: dict[int, list[int]] = {}
        for number, own in enumerate(branches):
            by_size.setdefault(padded[own], []).append(number)
        self.members = list(by_size.values())
        self._shapes = [(len(members), size) for size, members in by_size.items()]
        self.real: list[Tensor | None] = [None]
        self._is_even = len(padded) == 1
        if self._is_even:
            return
        firsts = [0, *accumulate(branches)]
        self.real, targets, self._total = [], [], firsts[-1]
        self._sources: list[Tensor | slice] = []
        for size, members in by_size.items():
            first, own_sizes = torch.tensor(
                [[firsts[m] for m in members], [branches[m] for m in members]], device=device
            ).unsqueeze(-1)
            steps = torch.arange(size, device=device)
            is_padded = any(branches[member] < size for member in members)
            self.real.append(steps < own_sizes if is_padded else None)
            # Padding reads the last column, and writes to one past it.
            targets.append(torch.where(steps < own_sizes, first + steps, self._total).flatten())
            if is_padded or members[-1] - members[0] >= len(members):
                self._sources.append(targets[-1].clamp(max=self._total - 1))
            else:
                self._sources.append(slice(firsts[members[0]], firsts[members[-1] + 1]))
        self._targets = torch.cat(targets)
        self._order = torch.tensor([m for members in self.members for m in members], device=device)
        self._unorder = self._order.argsort()

    def block(self, flat: Tensor, number: int) -> Tensor:
        """One bucket's `[..., members, size]`, from `[..., sum(branches)]`."""
        if not self._is_even:
            source = self._sources[number]
            flat = flat[..., source] if isinstance(source, slice) else _pick(flat, source)
        return flat.unflatten(-1, self._shapes[number])

    def flat(self, blocks: list[Tensor]) -> Tensor:
        """`[..., sum(branches)]`, from every bucket's block."""
        joined = torch.cat([block.flatten(-2) for block in blocks], -1)
        if self._is_even:
            return joined
        flat = joined.new_zeros(*joined.shape[:-1], self._total + 1)
        return flat.scatter(-1, self._targets.expand_as(joined), joined)[..., :-1]

    def split(self, choices: Tensor) -> list[Tensor]:
        """Each bucket's `[..., members]`, from `[..., branches]`."""
        if len(self.members) == 1:
            return [choices]
        return list(_pick(choices, self._order).split([count for count, _ in self._shapes], -1))

    def join(self, choices: list[Tensor]) -> Tensor:
        """The inverse of `split`."""
        return choices[0] if len(choices) == 1 else _pick(torch.cat(choices, -1), self._unorder)


def buckets_for(branches: tuple[int, ...], device: torch.device) -> Buckets:
    """The buckets of these branches, built once where tensors may be kept."""
    return _kept(branches, device) if is_eager() else Buckets(branches, device)


@lru_cache(maxsize=64)
def _kept(branches: tuple[int, ...], device: torch.device) -> Buckets:
    with torch.inference_mode(False):
        return Buckets(branches, device)
