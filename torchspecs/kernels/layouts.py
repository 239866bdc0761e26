"""Three ways to store `[rows, n]` masked logits, each the fastest for some shapes.

A *table* is an array in a layout's own order. Forbidden entries are -inf in it, or left out.
The layouts have the same methods, which `Rows` documents.
"""

import math

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchspecs.kernels import inverse_cdf

# Where one layout overtakes another, measured on one core; see benchmarks/categorical.py.
_PACKED_ENTRY_COST = 3
_PACKED_ROW_COST = 40
_MAX_COLUMNS = 128
_MIN_ROWS_PER_COLUMN = 8


class Rows:
    """`[rows, n]`, for long rows or few of them."""

    def __init__(self, mask: ndarray) -> None:
        self.rows, self.n = mask.shape
        self._mask = mask.copy()

    def mask(self) -> Tensor:
        """The `[rows, n]` mask as it was given."""
        return torch.from_numpy(self._mask)

    def pack(self, logits: ndarray) -> ndarray:
        """A new table. An allowed NaN becomes NaN or +inf."""
        # np.where branches on every entry. fmin does not, and a cap of -inf wins over NaN too.
        cap = self._mask.astype(logits.dtype)
        cap -= 0.5
        cap *= math.inf
        return np.fmin(logits, cap, out=cap)

    def unpack(self, table: Tensor, fill: float) -> Tensor:
        """`[rows, n]` from a table, with `fill` for entries left out. It is differentiable."""
        return table

    def unpack_gradient(self, table: ndarray) -> ndarray:
        """`unpack` with a fill of 0, in NumPy."""
        return table

    def reduce(self, operation: np.ufunc, table: ndarray) -> ndarray:
        """One value per row, such as its sum for `np.add`."""
        return operation.reduce(table, 1)

    def spread(self, per_row: ndarray) -> ndarray:
        """One value per row, shaped to broadcast against a table."""
        return per_row[:, None]

    def locate(self, choices: ndarray) -> ndarray | None:
        """The flat indices of `[..., rows]` choices in `range(n)`; None if one is left out."""
        return choices + np.arange(0, self.rows * self.n, self.n)

    def draw(self, weights: ndarray, count: int) -> ndarray:
        """`[count, rows]` integer choices from a table of weights, which may be overwritten."""
        return inverse_cdf.draw_from_rows(weights, count)


class Columns(Rows):
    """The transpose, for many short rows: every operation then runs along the long axis."""

    def pack(self, logits: ndarray) -> ndarray:
        return np.ascontiguousarray(super().pack(logits).T)

    def unpack(self, table: Tensor, fill: float) -> Tensor:
        return table.T.contiguous()

    def unpack_gradient(self, table: ndarray) -> ndarray:
        return np.ascontiguousarray(table.T)

    def reduce(self, operation: np.ufunc, table: ndarray) -> ndarray:
        return operation.reduce(table, 0)

    def spread(self, per_row: ndarray) -> ndarray:
        return per_row

    def locate(self, choices: ndarray) -> ndarray:
        indices = choices * self.rows
        indices += np.arange(self.rows)
        return indices

    def draw(self, weights: ndarray, count: int) -> ndarray:
        return inverse_cdf.draw_from_columns(weights, count)


class Packed:
    """Only the allowed entries, row after row, for sparse masks."""

    def __init__(self, mask: ndarray) -> None:
        self.rows, self.n = mask.shape
        self._indices = np.flatnonzero(mask)
        offsets = np.arange(0, mask.size + 1, self.n)
        edges = self._indices.searchsorted(offsets)
        self._offsets = offsets[:-1]
        self._starts = edges[:-1]
        self._ends = edges[1:]
        self.counts = self._ends - self._starts

    def mask(self) -> Tensor:
        return self.unpack(torch.ones(self._indices.shape, dtype=torch.bool, device="cpu"), False)

    def pack(self, logits: ndarray) -> ndarray:
        return logits.take(self._indices)

    def unpack(self, table: Tensor, fill: float) -> Tensor:
        filled = table.new_full((self.rows * self.n,), fill)
        return filled.scatter(0, torch.from_numpy(self._indices), table).view(self.rows, self.n)

    def unpack_gradient(self, table: ndarray) -> ndarray:
        full = np.zeros((self.rows, self.n), table.dtype)
        full.reshape(-1)[self._indices] = table
        return full

    def reduce(self, operation: np.ufunc, table: ndarray) -> ndarray:
        return operation.reduceat(table, self._starts)

    def spread(self, per_row: ndarray) -> ndarray:
        return per_row.repeat(self.counts)

    def locate(self, choices: ndarray) -> ndarray | None:
        wanted = choices + self._offsets
        found = self._indices.searchsorted(wanted)
        return found if (self._indices.take(found, mode="clip") == wanted).all() else None

    def draw(self, weights: ndarray, count: int) -> ndarray:
        drawn = inverse_cdf.draw_from_packed(weights, self._starts, self._ends, count)
        return self._indices[drawn] - self._offsets


Layout = Rows | Columns | Packed


def choose_layout(mask: ndarray) -> Layout | None:
    """The fastest layout for a `[rows, n]` mask; None if that is `Packed` and a row is empty."""
    rows, n = mask.shape
    is_tall = n <= _MAX_COLUMNS and rows >= _MIN_ROWS_PER_COLUMN * n
    budget = mask.size - (_PACKED_ROW_COST * rows if is_tall else 0)
    if budget > 0 and _PACKED_ENTRY_COST * np.count_nonzero(mask) < budget:
        packed = Packed(mask)
        return packed if packed.counts.all() else None
    return Columns(mask) if is_tall else Rows(mask)
