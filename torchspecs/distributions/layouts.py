"""Three ways to hold `[rows, n]` masked logits in memory, each the quickest for some shapes.

A *table* is an array in a layout's own order. Forbidden entries are -inf in it, or left out.
"""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchspecs.distributions import inverse_cdf

# Where the layouts cross over, measured on one core; see benchmarks/categorical.py.
_PACKED_ENTRY_COST, _PACKED_ROW_COST = 3, 40
_MOST_COLUMNS, _LEAST_ROWS_A_COLUMN = 128, 8
_CACHED_ENTRIES = 1 << 16


class Layout(ABC):
    """The few operations in which the layouts differ."""

    def __init__(self, mask: ndarray) -> None:
        self.rows, self.n = mask.shape

    @abstractmethod
    def mask(self) -> Tensor:
        """The `[rows, n]` mask as it was given."""

    @abstractmethod
    def pack(self, logits: ndarray) -> ndarray:
        """A new table. An allowed NaN becomes NaN or +inf."""

    @abstractmethod
    def unpack(self, table: Tensor, fill: float) -> Tensor:
        """`[rows, n]` from a table, with `fill` for entries left out. It is differentiable."""

    @abstractmethod
    def unpack_gradient(self, table: ndarray) -> ndarray:
        """`unpack` with a fill of 0, for arrays."""

    @abstractmethod
    def max(self, table: ndarray) -> ndarray:
        """Each row's largest entry."""

    @abstractmethod
    def sum(self, table: ndarray) -> ndarray:
        """Each row's sum."""

    @abstractmethod
    def spread(self, by_row: ndarray) -> ndarray:
        """One value a row, made to broadcast against a table."""

    @abstractmethod
    def locate(self, choices: ndarray) -> ndarray | None:
        """Where `[..., rows]` choices in `range(n)` lie in a flat table; None if one is absent."""

    @abstractmethod
    def first_zero(self, table: ndarray) -> ndarray:
        """The first choice in each row whose entry is 0, the row's largest."""

    @abstractmethod
    def draw(self, weights: ndarray, count: int) -> ndarray:
        """`[count, rows]` integer choices from a table of weights, which may be overwritten."""


def _masked(logits: ndarray, mask: ndarray) -> ndarray:
    # np.where branches on every entry. fmin does not, and a cap of -inf wins over NaN too.
    cap = mask.astype(logits.dtype)
    cap -= 0.5
    cap *= math.inf
    return np.fmin(logits, cap, out=cap)


class Dense(Layout):
    """A layout that holds every entry."""

    def __init__(self, mask: ndarray) -> None:
        super().__init__(mask)
        self._mask = mask.copy()

    def mask(self) -> Tensor:
        return torch.from_numpy(self._mask)


class Rows(Dense):
    """`[rows, n]`, for long rows or few of them."""

    def pack(self, logits: ndarray) -> ndarray:
        return _masked(logits, self._mask)

    def unpack(self, table: Tensor, fill: float) -> Tensor:
        return table

    def unpack_gradient(self, table: ndarray) -> ndarray:
        return table

    def max(self, table: ndarray) -> ndarray:
        return np.maximum.reduce(table, 1)

    def sum(self, table: ndarray) -> ndarray:
        return np.add.reduce(table, 1)

    def spread(self, by_row: ndarray) -> ndarray:
        return by_row[:, None]

    def locate(self, choices: ndarray) -> ndarray:
        return choices + np.arange(0, self.rows * self.n, self.n)

    def first_zero(self, table: ndarray) -> ndarray:
        return table.argmax(1)

    def draw(self, weights: ndarray, count: int) -> ndarray:
        return inverse_cdf.draw_from_rows(weights, count)


class Columns(Dense):
    """`[n, rows]`, for many short rows: every operation then runs along the long axis."""

    def pack(self, logits: ndarray) -> ndarray:
        table = np.empty((self.n, self.rows), logits.dtype)
        step = _CACHED_ENTRIES // self.n
        for start in range(0, self.rows, step):  # A transpose is quick only inside the cache.
            block = slice(start, start + step)
            table[:, block] = _masked(logits[block], self._mask[block]).T
        return table

    def unpack(self, table: Tensor, fill: float) -> Tensor:
        return table.T.contiguous()

    def unpack_gradient(self, table: ndarray) -> ndarray:
        return np.ascontiguousarray(table.T)

    def max(self, table: ndarray) -> ndarray:
        return np.maximum.reduce(table, 0)

    def sum(self, table: ndarray) -> ndarray:
        return np.add.reduce(table, 0)

    def spread(self, by_row: ndarray) -> ndarray:
        return by_row

    def locate(self, choices: ndarray) -> ndarray:
        places = choices * self.rows
        places += np.arange(self.rows, dtype=np.uint32 if self.rows < 2**32 else np.int64)
        return places

    def first_zero(self, table: ndarray) -> ndarray:
        countdown = np.arange(self.n, 0, -1, dtype=np.uint8)[:, None]
        return self.n - self.max((table == 0).view(np.uint8) * countdown).astype(np.int64)

    def draw(self, weights: ndarray, count: int) -> ndarray:
        return inverse_cdf.draw_from_columns(weights, count)


class Packed(Layout):
    """The allowed entries alone, row after row, for masks that allow few."""

    def __init__(self, mask: ndarray) -> None:
        super().__init__(mask)
        self._places = np.flatnonzero(mask)
        origins = np.arange(0, mask.size + 1, self.n)
        edges = self._places.searchsorted(origins)
        self._origins, self._starts, self._ends = origins[:-1], edges[:-1], edges[1:]
        self.counts = self._ends - self._starts

    def mask(self) -> Tensor:
        return self.unpack(torch.ones(self._places.shape, dtype=torch.bool, device="cpu"), False)

    def pack(self, logits: ndarray) -> ndarray:
        if logits.flags.c_contiguous:
            return logits.take(self._places)
        return logits[np.divmod(self._places, self.n)]  # take() would copy every logit first.

    def unpack(self, table: Tensor, fill: float) -> Tensor:
        filled = table.new_full((self.rows * self.n,), fill)
        return filled.scatter(0, torch.from_numpy(self._places), table).view(self.rows, self.n)

    def unpack_gradient(self, table: ndarray) -> ndarray:
        full = np.zeros((self.rows, self.n), table.dtype)
        full.reshape(-1)[self._places] = table
        return full

    def max(self, table: ndarray) -> ndarray:
        return np.maximum.reduceat(table, self._starts)

    def sum(self, table: ndarray) -> ndarray:
        return np.add.reduceat(table, self._starts)

    def spread(self, by_row: ndarray) -> ndarray:
        return by_row.repeat(self.counts)

    def locate(self, choices: ndarray) -> ndarray | None:
        wanted = choices + self._origins
        found = self._places.searchsorted(wanted)
        return found if (self._places.take(found, mode="clip") == wanted).all() else None

    def first_zero(self, table: ndarray) -> ndarray:
        zeros = np.flatnonzero(table == 0)
        return self._places[zeros[zeros.searchsorted(self._starts)]] - self._origins

    def draw(self, weights: ndarray, count: int) -> ndarray:
        drawn = inverse_cdf.draw_from_runs(weights, self._starts, self._ends, count)
        return self._places[drawn] - self._origins


def choose_layout(mask: ndarray) -> Layout | None:
    """The quickest layout for a `[rows, n]` mask; None if it cannot hold an empty row it met."""
    rows, n = mask.shape
    is_tall = n <= _MOST_COLUMNS and rows >= _LEAST_ROWS_A_COLUMN * n
    spare = mask.size - (_PACKED_ROW_COST * rows if is_tall else 0)
    if spare > 0 and _PACKED_ENTRY_COST * np.count_nonzero(mask) < spare:
        packed = Packed(mask)
        return packed if packed.counts.all() else None
    return Columns(mask) if is_tall else Rows(mask)
