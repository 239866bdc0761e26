"""Quick tests of masks and choices in arrays. They find that there is a fault, but not where."""

from functools import lru_cache

import numpy as np
from numpy import ndarray


class BranchArrays:
    """For `[rows, sum(branches)]` masks and `[rows, branches]` choices, in any leading shape."""

    def __init__(self, branches: tuple[int, ...], rows: int) -> None:
        sizes = np.array(branches)
        self._sizes = np.tile(sizes, rows).astype(np.uint64)
        # Where each row's branches begin in the flattened mask.
        self.starts = np.add.outer(np.arange(rows) * sizes.sum(), sizes.cumsum() - sizes).ravel()

    def none_is_empty(self, mask: ndarray) -> bool:
        """Whether every branch of every row allows something."""
        filled = np.logical_or.reduceat(mask.ravel(), self.starts)
        return np.count_nonzero(filled) == len(filled)

    def all_are_allowed(self, mask: ndarray, choices: ndarray) -> bool:
        """Whether every choice is an integer in range that its mask allows."""
        flat, count = choices.ravel(), len(self.starts)
        if flat.dtype.kind not in "iub" or len(flat) != count:
            return False
        flat = flat.astype(np.int64, copy=False)
        # Read as unsigned, a negative choice is past the end too.
        if np.count_nonzero(flat.view(np.uint64) >= self._sizes):
            return False
        return np.count_nonzero(mask.take(flat + self.starts)) == count


branch_arrays = lru_cache(maxsize=64)(BranchArrays)
