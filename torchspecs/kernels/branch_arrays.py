"""Quick tests of masks and choices in arrays. They find that there is a fault, but not where."""

from functools import lru_cache

import numpy as np
from numpy import ndarray
from torch import Tensor

from torchspecs._compat.torch import is_plain_cpu

# Beyond this many branches in all rows together, the cost of torch's calls does not count.
_MOST_CHOICES = 16_384


def all_true(flags: ndarray) -> bool:
    """`flags.all()` for bools, in a tenth of the time where there are few."""
    return 0 not in flags.tobytes()


def any_true(flags: ndarray) -> bool:
    """The same for `flags.any()`."""
    return 1 in flags.tobytes()


class BranchArrays:
    """For `[rows, sum(branches)]` masks and `[rows, branches]` choices, in any leading shape."""

    def __init__(self, branches: tuple[int, ...], rows: int) -> None:
        sizes = np.array(branches)
        self._width = branches[0] if len(set(branches)) == 1 else 0
        self._sizes = np.tile(sizes, rows).astype(np.uint64)
        # Where each row's branches begin in the flattened mask.
        self.starts = np.add.outer(np.arange(rows) * sizes.sum(), sizes.cumsum() - sizes).ravel()

    def none_is_empty(self, mask: ndarray) -> bool:
        """Whether every branch of every row allows something."""
        if self._width:  # A search for the first allowed choice starts no loop per row.
            return all_true(mask.take(mask.reshape(-1, self._width).argmax(1) + self.starts))
        return all_true(np.logical_or.reduceat(mask.ravel(), self.starts))

    def all_are_allowed(self, mask: ndarray, choices: ndarray) -> bool:
        """Whether every int64 choice is in range, and allowed by its mask."""
        flat = choices.ravel()
        # Read as unsigned, a negative choice is past the end too.
        in_range = all_true(flat.view(np.uint64) < self._sizes)
        return in_range and all_true(mask.take(flat + self.starts))


branch_arrays = lru_cache(maxsize=64)(BranchArrays)


def any_set(flags: Tensor) -> bool:
    """`flags.any()` for a tensor of bools."""
    if flags.numel() == 1:
        return bool(flags.item())
    return any_true(flags.numpy()) if flags.is_cpu else bool(flags.any())


def has_no_empty_branch(mask: Tensor, branches: tuple[int, ...]) -> bool:
    """True only if every branch of every row allows something. False leaves that to torch."""
    if not is_plain_cpu(mask):
        return False
    flags = mask.numpy()
    if flags.size == branches[0] and len(branches) == 1:
        return any_true(flags)
    rows = flags.size // sum(branches)
    is_small = 0 < rows * len(branches) <= _MOST_CHOICES
    return is_small and branch_arrays(branches, rows).none_is_empty(flags)


def are_all_allowed(mask: Tensor, choices: Tensor, branches: tuple[int, ...]) -> bool:
    """True only if each int64 choice is in range and allowed. False leaves that to torch."""
    count = choices.numel() if mask.is_cpu and choices.is_cpu else 0
    if not 0 < count <= _MOST_CHOICES:
        return False
    if count == 1:
        choice = int(choices.item())
        return 0 <= choice < branches[0] and bool(mask.numpy().item(choice))
    tests = branch_arrays(branches, count // len(branches))
    return tests.all_are_allowed(mask.numpy(), choices.numpy())
