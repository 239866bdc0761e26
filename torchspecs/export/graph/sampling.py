"""Draws from a truncated normal, in float32, by operators that every ONNX runtime has."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
# An open end, in standard deviations. Its square still fits a float32.
_FAR = 1e9
_SMALLEST_STEP = 2.0**-24
_NEWTON_STEPS = 4


def uniform_like(value: Tensor) -> Tensor:
    """Uniform draws that are never 0 or 1, so that both logarithms are finite."""
    return torch.rand_like(value).clamp(_SMALLEST_STEP, 1 - _SMALLEST_STEP)


def truncated_normal(
    location: Tensor, scale: Tensor, low: Tensor, high: Tensor, uniform: Tensor
) -> Tensor:
    """The `uniform` quantile of a normal cut to `[low, high]`.

    ONNX has no inverse error function, and its `Erf` saturates in the tails. So the quantile's
    smaller tail is found in log space and inverted by Newton's method.
    """
    below_low, above_low = _log_tails(((low - location) / scale).clamp(-_FAR, _FAR))
    below_high, above_high = _log_tails(((high - location) / scale).clamp(-_FAR, _FAR))
    weight_low = (1 - uniform).log()
    weight_high = uniform.log()
    below = _log_add(below_low + weight_low, below_high + weight_high)
    above = _log_add(above_low + weight_low, above_high + weight_high)
    tail = torch.minimum(below, above)
    distance = (-2 * tail).sqrt()
    for _ in range(_NEWTON_STEPS):
        ratio = _mills_ratio(distance)
        distance = distance + (_log_upper_tail(distance, ratio) - tail) * ratio
    return location + scale * torch.where(below < above, -distance, distance)


def _log_tails(z: Tensor) -> tuple[Tensor, Tensor]:
    """The log-probabilities of a standard normal being below and above `z`."""
    small = _log_upper_tail(z.abs(), _mills_ratio(z.abs()))
    large = (1 - small.exp()).log()
    negative = z < 0
    return torch.where(negative, small, large), torch.where(negative, large, small)


def _log_upper_tail(z: Tensor, mills_ratio: Tensor) -> Tensor:
    return mills_ratio.log() - 0.5 * z * z - _LOG_SQRT_2PI


def _log_add(first: Tensor, second: Tensor) -> Tensor:
    return torch.maximum(first, second) + (1 + (-(first - second).abs()).exp()).log()


def _mills_ratio(z: Tensor) -> Tensor:
    """The upper tail over the density, for `z >= 0`."""
    t = 3 / (3 + z)
    total = t * _mills_polynomial()[0]
    for coefficient in _mills_polynomial()[1:]:
        total = (total + coefficient) * t
    return total


@cache
def _mills_polynomial() -> list[float]:
    """The ratio over t = 3 / (3 + z), as a polynomial in t, highest power first."""

    def exact(t: float) -> float:
        z = 3 / t - 3
        if z > 30:  # erfc underflows; the asymptotic series is good to 1e-10 here.
            return (1 / z - z**-3 + 3 * z**-5 - 15 * z**-7) / t
        return math.erfc(z / math.sqrt(2)) / 2 * math.exp(z * z / 2 + _LOG_SQRT_2PI) / t

    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(exact), 9, domain=[0, 1])
    return fit.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()
