"""The walk over the branches that sampling, greedy choice, random actions and export share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class BranchMasks(Protocol):
    """The mask of the next branch after some choices, and of all branches along a whole action."""

    def __call__(self, chosen: Sequence[Tensor]) -> Tensor: ...

    def along(self, choices: Tensor) -> Tensor: ...


class Path(NamedTuple):
    """`[..., branches]` choices, and the `[..., sum(branches)]` masks they were made under."""

    choices: Tensor
    mask: Tensor


def choose_branches(
    branches: Sequence[int],
    next_mask: Callable[[Sequence[Tensor]], Tensor],
    pick: Callable[[int, Tensor], Tensor],
) -> Path:
    """Choose the branches in order. `pick(branch, mask)` returns that branch's `[...]` choices."""
    chosen: list[Tensor] = []
    masks = []
    for branch in range(len(branches)):
        # A copy, since a user's function may return one buffer for every branch.
        masks.append(next_mask(chosen).clone())
        chosen.append(pick(branch, masks[-1]))
    return Path(torch.stack(chosen, -1), torch.cat(masks, -1))
