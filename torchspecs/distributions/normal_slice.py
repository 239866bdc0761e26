"""Integrals and quantiles of exp(-c t - t^2 / 2) over [low, high], where low <= 0 <= high.

That is a standard normal with the origin moved to the interval's point nearest the peak, a distance
c away. This avoids cancellation, however far into the tail the interval lies.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.special import log_ndtr, ndtri

from torchspecs._compat.torch import is_eager

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
# The closed forms keep ten digits for slices nearer and wider than these; quadrature does the rest.
_FAR = 8.0
_NARROW = 0.05
# Beyond this many standard deviations, or e-foldings, the density is below float64's precision.
_NEGLIGIBLE = 36.0
_RULE = [values.tolist() for values in np.polynomial.legendre.leggauss(24)]
# Below this log-probability exp() underflows, and ndtri cannot be used.
_UNDERFLOW = -700.0


def _cdf(z: Tensor) -> Tensor:
    return 0.5 * torch.erfc(z * -math.sqrt(0.5))  # torch's ndtr is imprecise in the lower tail.


class NormalSlice:
    """One slice per entry of three float64 tensors. `low` and `high` are finite.

    Attributes:
        log_mass: The logarithm of the integral.
    """

    def __init__(self, c: Tensor, low: Tensor, high: Tensor) -> None:
        # Mirror each slice into the lower tail, where the CDF keeps its precision.
        self._sign = torch.where(low + high + 2 * c > 0, -1.0, 1.0)
        flipped = self._sign < 0
        self._c = c * self._sign
        self._low = torch.where(flipped, -high, low)
        self._high = torch.where(flipped, -low, high)
        hard = (c.abs() > _FAR) | (high - low < _NARROW)
        # Where values can be read without a sync, quadrature runs on the hard slices only.
        self._selects = is_eager() and c.is_cpu
        self._hard = None if self._selects and not hard.any() else hard
        # Each method gets harmless inputs where it is not used, or its gradient would be NaN.
        self._near = self._c
        lower = self._low
        upper = self._high
        if self._hard is not None:
            self._near = torch.where(hard, 0, self._c)
            lower = torch.where(hard, -1, lower)
            upper = torch.where(hard, 1, upper)
        self._a = self._near + lower
        self._b = self._near + upper
        self._cdf_a = _cdf(self._a)
        self._mass = _cdf(self._b) - self._cdf_a
        self.log_mass = self._mass.log() + 0.5 * self._near.square() + _LOG_SQRT_2PI
        if self._hard is not None:
            self._points, self._masses = self._quadrature()
            self.log_mass = self._merged(self.log_mass, self._masses.sum(-1).log())

    def _hard_part(self, values: Tensor, harmless: float) -> Tensor:
        assert self._hard is not None
        if self._selects:
            return values[self._hard]
        return torch.where(self._hard, values, harmless)

    def _merged(self, easy: Tensor, hard: Tensor) -> Tensor:
        assert self._hard is not None
        if self._selects:
            return easy.masked_scatter(self._hard, hard)
        return torch.where(self._hard, hard, easy)

    def _quadrature(self) -> tuple[Tensor, Tensor]:
        """Gauss-Legendre points in each hard slice, and the mass of each."""
        c = self._hard_part(self._c, 0).unsqueeze(-1)
        reach = _NEGLIGIBLE / c.detach().abs().clamp(min=1)
        low = self._hard_part(self._low, -1).unsqueeze(-1).clamp(min=-reach)
        high = self._hard_part(self._high, 1).unsqueeze(-1).clamp(max=reach)
        nodes, weights = torch.tensor(_RULE, dtype=c.dtype).to(c.device, non_blocking=True)
        radius = (high - low) / 2
        points = low + radius * (1 + nodes)
        return points, (-points * (c + points / 2)).exp() * (radius * weights)

    def moments(self) -> tuple[Tensor, Tensor]:
        """E[t] and E[t^2]."""
        a = self._a
        b = self._b
        c = self._near
        at_a, at_b = ((-0.5 * end.square() - _LOG_SQRT_2PI).exp() / self._mass for end in (a, b))
        first = at_a - at_b - c
        second = 1 + (a - c) * at_a - (b - c) * at_b - c * first
        if self._hard is not None:
            weighted = self._points * self._masses / self._masses.sum(-1, keepdim=True)
            first = self._merged(first, weighted.sum(-1))
            second = self._merged(second, (weighted * self._points).sum(-1))
        return self._sign * first, second

    def quantile(self, uniform: Tensor) -> Tensor:
        """Turn uniform draws in [0, 1) into draws of t. Mirrored slices count from the top."""
        uniform = uniform.clamp(min=2**-54)  # An open end's own quantile is infinite.
        t = ndtri((self._cdf_a + uniform * self._mass).clamp(max=1 - 2**-53)) - self._near
        if self._hard is not None:
            t = torch.where(self._hard, self._hard_quantile(uniform), t)
        return self._sign * t

    def _hard_quantile(self, uniform: Tensor) -> Tensor:
        below = log_ndtr(self._c + self._low)
        above = log_ndtr(self._c + self._high)
        log_cdf = torch.logaddexp(below + (-uniform).log1p(), above + uniform.log())
        tail = log_cdf.clamp(max=_UNDERFLOW)
        z = -(-2 * tail).sqrt()
        for _ in range(3):  # Newton's method; this far out, the slope of log_ndtr is about -z.
            z = z + (log_ndtr(z) - tail) / z
        return torch.where(log_cdf > _UNDERFLOW, ndtri(log_cdf.exp()), z) - self._c
