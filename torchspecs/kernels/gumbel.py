"""Chooses from a few masked logits in arrays, by the largest logit plus Gumbel noise."""

import math
from functools import lru_cache

import numpy as np
import torch
from numpy import ndarray

from torchspecs.kernels.branch_arrays import all_true, branch_arrays

# Above this many logits, padding included, noise for each costs more than an inverse CDF's calls.
_MAX_LOGITS = 4096
_FORBIDDEN, _ABOVE_ZERO = np.array(-math.inf), 1e-300


def gumbel_noise(shape: tuple[int, ...]) -> ndarray:
    """Standard Gumbel draws from torch's generator, in float64 so that rare choices stay exact."""
    uniform = torch.rand(shape, dtype=torch.float64, device="cpu").numpy()
    return -np.log(-np.log(uniform + _ABOVE_ZERO))


class GumbelChooser:
    """For `[rows, sum(branches)]` logits, in any leading shape."""

    def __init__(self, branches: tuple[int, ...], rows: int) -> None:
        self._starts = branch_arrays(branches, rows).starts
        self._branches, self.size = len(branches), rows * sum(branches)
        # A short branch repeats its last column, which a tie never prefers to the column itself.
        steps = np.minimum.outer(np.tile(branches, rows) - 1, np.arange(max(branches)))
        self._owners = np.arange(len(self._starts)).repeat(np.tile(branches, rows))
        self._columns = self._starts[:, None] + steps

    def best(self, values: ndarray, mask: ndarray) -> ndarray | None:
        """The flat choices of the highest allowed values; None unless those are finite."""
        masked = np.where(mask.ravel(), values.ravel(), _FORBIDDEN)
        choices = masked[self._columns].argmax(1)
        return choices if all_true(np.isfinite(masked[choices + self._starts])) else None

    @np.errstate(all="ignore")
    def choose(
        self, logits: ndarray, mask: ndarray, noise: ndarray | None
    ) -> tuple[ndarray, ndarray] | None:
        """Flat choices and each row's log-probability. With no `[size]` noise, the greedy ones.

        None if a branch is empty or its logits are not usable.
        """
        masked = np.where(mask.ravel(), logits.ravel().astype(np.float64), _FORBIDDEN)
        choices = (masked if noise is None else masked + noise)[self._columns].argmax(1)
        # The chosen logit is close enough to the largest that no float64 exp() overflows.
        masked -= masked[choices + self._starts][self._owners]
        log_prob = -np.log(np.add.reduceat(np.exp(masked), self._starts))
        if self._branches > 1:
            log_prob = np.add.reduce(log_prob.reshape(-1, self._branches), 1)
        return (choices, log_prob.astype(logits.dtype)) if all_true(np.isfinite(log_prob)) else None


@lru_cache(maxsize=64)
def gumbel_chooser(branches: tuple[int, ...], rows: int) -> GumbelChooser | None:
    """The chooser for this shape, unless the distributions themselves are faster on it."""
    fits = 0 < rows * len(branches) * max(branches, default=0) <= _MAX_LOGITS
    return GumbelChooser(branches, rows) if fits else None
