"""Chooses from a few masked scores in NumPy, where torch's calls would cost more than the work.

Scores and masks are `[..., sum(branches)]`. Choices are `[..., branches]`, or `[...]` for one
branch. Each function gives None for what it does not cover: many scores, another device or dtype, a
tracer, a branch with nothing allowed, or scores that are not finite.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchspecs._compat.torch import is_plain_cpu
from torchspecs.kernels.branch_arrays import all_true, any_true

# Above this many scores, padding included, noise for each costs more than an inverse CDF's calls.
_MAX_SCORES = 4096
_MOST_DRAWN_AHEAD = 16_384
_DTYPES = (torch.float32, torch.float64)


class _Layout:
    """Where each row's branches lie among the flattened scores.

    Attributes:
        starts: The first entry of each branch of each row.
        owners: For each entry, the index of its branch in `starts`.
    """

    def __init__(self, branches: tuple[int, ...], leading: tuple[int, ...]) -> None:
        sizes = np.tile(branches, math.prod(leading))
        self.leading = leading
        self.branches = len(branches)
        self.choice_shape = leading if len(branches) == 1 else (*leading, len(branches))
        self.starts = sizes.cumsum() - sizes
        self.owners = np.arange(len(sizes)).repeat(sizes)
        self._columns: ndarray | None = None
        if min(branches) < max(branches):
            # A short branch repeats its last column, which a tie never prefers to that column.
            steps = np.minimum.outer(sizes - 1, np.arange(max(branches)))
            self._columns = self.starts[:, None] + steps

    def argmax(self, scores: ndarray) -> ndarray:
        """Each branch's best choice."""
        if self._columns is None:
            return scores.reshape(len(self.starts), -1).argmax(1)
        return scores[self._columns].argmax(1)


@lru_cache(maxsize=64)
def _layout(branches: tuple[int, ...], shape: torch.Size) -> _Layout | None:
    leading = tuple(shape[:-1])
    fits = 0 < math.prod(leading) * len(branches) * max(branches) <= _MAX_SCORES
    return _Layout(branches, leading) if fits else None


def _layout_of(scores: Tensor, mask: Tensor, branches: tuple[int, ...]) -> _Layout | None:
    is_covered = is_plain_cpu(scores) and scores.dtype in _DTYPES and mask.is_cpu
    return _layout(branches, scores.shape) if is_covered else None


def _array(scores: Tensor) -> ndarray:
    return (scores.detach() if scores.requires_grad else scores).numpy()


def _masked(scores: ndarray, mask: ndarray) -> ndarray:
    """New flat float64 scores, with -inf for what is forbidden. `np.where` is slower to start."""
    masked = scores.astype(np.float64).ravel()
    np.putmask(masked, ~mask.ravel(), -math.inf)
    return masked


def _uniform(size: int) -> ndarray:
    """From torch's generator, and in float64, so that rare choices stay exact."""
    return torch.rand(size, dtype=torch.float64, device="cpu").numpy()


def _gumbel(size: int) -> ndarray:
    return -np.log(-np.log(_uniform(size)))


class _DrawnAhead:
    """Draws for many steps, in ever larger blocks: a small draw is mostly overhead."""

    def __init__(self, draw: Callable[[int], ndarray]) -> None:
        self._draw = draw
        self._block = np.empty(0)
        self._used = 0

    def take(self, size: int) -> ndarray:
        if self._used + size > len(self._block):
            steps = max(min(2 * len(self._block), _MOST_DRAWN_AHEAD) // size, 1)
            self._block = self._draw(steps * size)
            self._used = 0
        self._used += size
        return self._block[self._used - size : self._used]


class Noise(NamedTuple):
    """Each gives that many independent float64 numbers."""

    uniform: Callable[[int], ndarray] = _uniform
    gumbel: Callable[[int], ndarray] = _gumbel

    @classmethod
    def ahead(cls) -> "Noise":
        """For a run of steps, in which nobody sets torch's seed."""
        return cls(_DrawnAhead(_uniform).take, _DrawnAhead(_gumbel).take)


def softmax_choices(
    logits: Tensor,
    mask: Tensor,
    branches: tuple[int, ...],
    *,
    greedy: bool,
    noise: Noise,
) -> tuple[Tensor, Tensor] | None:
    """Choices from each branch's softmax, and their joint `[...]` log-probability.

    A draw is the largest logit after Gumbel noise is added.
    """
    layout = _layout_of(logits, mask, branches)
    return None if layout is None else _softmax_choices(layout, logits, mask, greedy, noise)


@np.errstate(all="ignore")
def _softmax_choices(
    layout: _Layout, logits: Tensor, mask: Tensor, greedy: bool, noise: Noise
) -> tuple[Tensor, Tensor] | None:
    given = _array(logits)
    masked = _masked(given, mask.numpy())
    choices = layout.argmax(masked if greedy else masked + noise.gumbel(len(masked)))
    # The chosen logit is close enough to the largest that no float64 exp() overflows.
    masked -= masked.take(choices + layout.starts).take(layout.owners)
    log_prob = -np.log(np.bincount(layout.owners, np.exp(masked)))
    if layout.branches > 1:
        log_prob = np.add.reduce(log_prob.reshape(-1, layout.branches), 1)
    if not all_true(np.isfinite(log_prob)):
        return None
    return (
        torch.from_numpy(choices.reshape(layout.choice_shape)),
        torch.from_numpy(log_prob.astype(given.dtype).reshape(layout.leading)),
    )


def choices_alone(
    logits: Tensor, mask: Tensor, branches: tuple[int, ...], noise: Noise | None
) -> Tensor | None:
    """`softmax_choices` without the log-probability, which is half its work. No noise is greedy."""
    layout = _layout_of(logits, mask, branches)
    if layout is None:
        return None
    masked = _masked(_array(logits), mask.numpy())
    choices = layout.argmax(masked if noise is None else masked + noise.gumbel(len(masked)))
    # A NaN or +inf would have been chosen, and so would -inf where nothing is allowed.
    if not all_true(np.isfinite(masked[choices + layout.starts])):
        return None
    return torch.from_numpy(choices.reshape(layout.choice_shape))


def epsilon_greedy_choices(
    values: Tensor, mask: Tensor, branches: tuple[int, ...], epsilon: float, noise: Noise
) -> tuple[Tensor, Tensor] | None:
    """Each branch's best choice, or in a share `epsilon` of the rows a uniform one.

    With them comes the sum of their values, as `[..., 1]` and without a gradient.
    """
    layout = _layout_of(values, mask, branches)
    if layout is None:
        return None
    ranked = given = _array(values).ravel()
    if not all_true(np.isfinite(given)):
        return None
    if epsilon:
        width = values.shape[-1]
        explores = noise.uniform(len(given) // width) < epsilon
        if any_true(explores):
            ranked = np.where(explores.repeat(width), noise.uniform(len(given)), given)
    allowed = mask.numpy().ravel()
    choices = layout.argmax(_masked(ranked, allowed))
    taken = choices + layout.starts
    if not all_true(allowed[taken]):
        return None
    value = given[taken].reshape(*layout.leading, -1)
    if len(branches) > 1:
        value = np.add.reduce(value, -1, keepdims=True)
    return torch.from_numpy(choices.reshape(layout.choice_shape)), torch.from_numpy(value)
