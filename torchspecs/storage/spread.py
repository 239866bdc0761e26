"""Means over seeds, and how far the seeds lie apart."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from torchspecs.diagnostics.comparison_plot import Band

_MAX_POINTS = 1_000


class Spread(NamedTuple):
    """The mean of some runs' values. One value has no standard deviation or standard error."""

    mean: float
    standard_deviation: float | None
    standard_error: float | None
    values: list[float]


def spread_of(values: Sequence[float]) -> Spread:
    """The mean, the sample standard deviation, and the standard error of the mean."""
    array = np.asarray(values, dtype=np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = float(array.mean())
        if len(array) == 1:
            return Spread(mean, None, None, array.tolist())
        deviation = float(array.std(ddof=1))
    return Spread(mean, deviation, deviation / math.sqrt(len(array)), array.tolist())


def band_of(curves: Sequence[Sequence[tuple[float, float]]]) -> Band | None:
    """The mean and standard deviation of `(frames, value)` curves; None if none has a number.

    It starts once every curve has a value. Each is interpolated linearly, and keeps its last value
    after its end: dropping a run that reached its target early would drag the mean down.
    """
    arrays = [np.array(curve, dtype=np.float64).reshape(-1, 2) for curve in curves]
    arrays = [array[np.isfinite(array[:, 1])] for array in arrays]
    arrays = [array for array in arrays if len(array)]
    if not arrays:
        return None
    first_end = min(array[-1, 0] for array in arrays)
    frames = np.unique(np.concatenate([array[:, 0] for array in arrays]))
    frames = frames[frames >= max(array[0, 0] for array in arrays)]
    if len(frames) > _MAX_POINTS:
        kept = frames[np.linspace(0, len(frames) - 1, _MAX_POINTS).round().astype(int)]
        frames = np.union1d(kept, frames[frames == first_end])
    table = np.stack([np.interp(frames, *array.T) for array in arrays])
    deviation = table.std(0, ddof=1) if len(table) > 1 else np.zeros_like(frames)
    return Band(frames, table.mean(0), deviation, first_end)
