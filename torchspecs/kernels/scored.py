"""The log-probability and entropy of stored choices, and their gradient, without autograd."""

from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from torchspecs.kernels.large import mean_shift, shifted_table, softmax_gradient
from torchspecs.kernels.layouts import Layout


class _Block(NamedTuple):
    """The branches of one size, each as a row of its own: the layout holds `[rows * k, size]`."""

    columns: Any
    layout: Layout
    shifted: ndarray
    weights: ndarray
    total: ndarray
    mean: ndarray
    taken: ndarray


@lru_cache(maxsize=64)
def _by_size(branches: tuple[int, ...]) -> list[tuple[int, Any, Any]]:
    """Each branch size, with an index of its branches and one of their columns."""
    starts, found = [0, *accumulate(branches)], []
    for size in dict.fromkeys(branches):
        members = [number for number, own in enumerate(branches) if own == size]
        first, stop = members[0], members[-1] + 1
        columns: Any = slice(starts[first], starts[stop])
        if stop - first > len(members):
            columns = np.add.outer(np.take(starts, members), np.arange(size)).ravel()
        found.append((size, np.array(members), columns))
    return found


class ScoredChoices:
    """`[rows, branches]` choices under `[rows, sum(branches)]` logits and masks.

    Attributes:
        log_prob: Each row's joint log-probability.
        entropy: Each row's joint entropy.
    """

    def __init__(self, logits: ndarray) -> None:
        self.log_prob, self.entropy = np.zeros((2, len(logits)), logits.dtype)
        self._logits = logits
        self._blocks: list[_Block] = []

    @classmethod
    @np.errstate(all="ignore")
    def attempt(
        cls, logits: ndarray, mask: ndarray, choices: ndarray, branches: tuple[int, ...]
    ) -> "ScoredChoices | None":
        """Build one, unless a choice is forbidden or a row's logits are not usable."""
        scored = cls(logits)
        for size, members, columns in _by_size(branches):
            own = choices[:, members].reshape(-1)
            found = shifted_table(*(each[:, columns].reshape(-1, size) for each in (logits, mask)))
            # Read as unsigned, a negative choice is past the end too.
            if found is None or np.count_nonzero(own.view(np.uint64) >= size):
                return None
            layout, shifted = found
            if (taken := layout.locate(own)) is None:
                return None
            weights = np.exp(shifted)
            total = layout.reduce(np.add, weights)
            mean, log_total = mean_shift(layout, shifted, weights, total), np.log(total)
            scored.log_prob += _row_sums(shifted.take(taken) - log_total, len(members))
            scored.entropy += _row_sums(log_total - mean, len(members))
            scored._blocks.append(_Block(columns, layout, shifted, weights, total, mean, taken))
        return scored if np.isfinite(scored.log_prob).all() else None

    def gradient(self, of_log_prob: ndarray, of_entropy: ndarray) -> ndarray:
        """A loss's gradient for the logits, from those for each row's two values."""
        rows, gradient = len(self._logits), np.empty_like(self._logits)
        for columns, layout, shifted, weights, total, mean, taken in self._blocks:
            slope, bonus = (each.repeat(layout.rows // rows) for each in (of_log_prob, of_entropy))
            table = softmax_gradient(layout, shifted, weights, total, mean, -slope, bonus)
            table.put(taken, table.take(taken) + slope)
            gradient[:, columns] = layout.unpack_gradient(table).reshape(rows, -1)
        return gradient


def _row_sums(values: ndarray, count: int) -> ndarray:
    return values if count == 1 else values.reshape(-1, count).sum(1)
