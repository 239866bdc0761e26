"""Inverse-CDF sampling from unnormalised weights, for each layout.

A choice is the first whose running sum exceeds a target below the row's total. Sums run in order,
so a weight of 0 repeats the sum before it and is never chosen. Every row must sum to 1 or
more. The weights may be overwritten, and each function returns `[count, rows]` choices.
"""

import math

import numpy as np
import torch
from numpy import ndarray

# In float32, the running sum of a row longer than this would round away its rare choices.
LONGEST_FLOAT32_ROW = 256
_TORCH_DTYPES = {4: torch.float32, 8: torch.float64}


def _uniform_below(totals: ndarray, shape: tuple[int, int]) -> ndarray:
    """Uniform draws below `totals`, from torch's generator."""
    targets = torch.rand(shape, dtype=_TORCH_DTYPES[totals.itemsize], device="cpu").numpy()
    targets *= totals
    return targets


def _search(weights: ndarray, count: int) -> ndarray:
    running = torch.from_numpy(weights).cumsum_(1)
    targets = _uniform_below(weights[:, -1:], (len(weights), count))
    return torch.searchsorted(running, torch.from_numpy(targets), right=True).numpy()


def draw_from_rows(weights: ndarray, count: int) -> ndarray:
    """From `[rows, n]` weights. In a long row it draws a block, then a choice within the block."""
    rows, n = weights.shape
    if n <= LONGEST_FLOAT32_ROW:
        return _search(weights, count).T
    size = math.isqrt(n)
    blocks = np.add.reduceat(weights, np.arange(0, n, size), 1).astype(np.float64)
    # A target below a denormal total may round up to it; treat such a block as empty.
    blocks[blocks < 1e-300] = 0
    firsts = _search(blocks, count) * size
    columns = firsts[..., None] + np.arange(size)
    is_real = columns < n
    columns += np.arange(0, rows * n, n)[:, None, None]
    within = np.multiply(weights.take(columns, mode="clip"), is_real, dtype=np.float64)
    return (firsts + _search(within.reshape(-1, size), 1).reshape(rows, count)).T


def draw_from_columns(weights: ndarray, count: int) -> ndarray:
    """From `[n, rows]` weights, where `n` is below 256."""
    total = weights[0]
    for weight in weights[1:]:  # np.cumsum is not SIMD.
        total = np.add(total, weight, weight)
    passed = weights[:-1, None] <= _uniform_below(total, (count, len(total)))
    return np.add.reduce(passed.view(np.uint8), 0, np.uint8)


def draw_from_packed(weights: ndarray, starts: ndarray, ends: ndarray, count: int) -> ndarray:
    """From flat weights, of which a row is `weights[start:end]`. Choices index the flat array."""
    running = np.zeros(len(weights) + 1)
    running[1:] = weights
    torch.from_numpy(running).cumsum_(0)
    before = running[starts]
    after = running[ends]
    targets = _uniform_below(after - before, (count, len(starts)))
    targets += before
    # Rounding must not carry a target over into the next row.
    after *= 1 - 2**-53
    return running[1:].searchsorted(np.minimum(targets, after, out=targets), "right")
