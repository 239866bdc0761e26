"""Quick tests of masks and choices in arrays. They find that there is a fault, but not where."""

from functools import lru_cache

import numpy as np
from numpy import ndarray
from torch import Tensor

from torchspecs._compat.torch import is_plain_cpu

_MAX_QUICK = 4096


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
        self._sizes = np.tile(sizes, rows).astype(np.uint64)
        # Where each row's branches begin in the flattened mask.
        self.starts = np.add.outer(np.arange(rows) * sizes.sum(), sizes.cumsum() - sizes).ravel()

    def none_is_empty(self, mask: ndarray) -> bool:
        """Whether every branch of every row allows something."""
        return all_true(np.logical_or.reduceat(mask.ravel(), self.starts))

    def all_are_allowed(self, mask: ndarray, choices: ndarray) -> bool:
        """Whether every choice is an integer in range that its mask allows."""
        flat = choices.ravel()
        if flat.dtype.kind not in "iub" or len(flat) != len(self.starts):
            return False
        flat = flat.astype(np.int64, copy=False)
        # Read as unsigned, a negative choice is past the end too.
        in_range = all_true(flat.view(np.uint64) < self._sizes)
        return in_range and all_true(mask.ravel()[flat + self.starts])


branch_arrays = lru_cache(maxsize=64)(BranchArrays)


def quick_tests(mask: Tensor, branches: tuple[int, ...]) -> BranchArrays | None:
    """The tests for a mask so small that torch's calls would cost more than its work."""
    if is_plain_cpu(mask) and 0 < (size := mask.numel()) <= _MAX_QUICK:
        return branch_arrays(branches, size // mask.shape[-1])
    return None
