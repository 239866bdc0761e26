"""Integrals, moments and quantiles of a standard normal's density over an interval."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.special import log_ndtr, ndtri

from torchspecs._compat.torch import is_eager

_SQRT_2PI = math.sqrt(2 * math.pi)
# The closed forms keep ten digits for slices nearer and wider than these; quadrature does the rest.
_FAR = 8.0
_NARROW = 0.05
# Beyond this many standard deviations, or e-foldings, the density is below float64's precision.
_NEGLIGIBLE = 36.0
_RULE = [values.tolist() for values in np.polynomial.legendre.leggauss(24)]
# Below this log-probability exp() underflows, and ndtri cannot be used.
_UNDERFLOW = -700.0


def is_hard(a: Tensor, b: Tensor) -> Tensor:
    """Where `[a, b]` is too far out or too narrow for an `EasySlice`."""
    return (a > _FAR) | (b < -_FAR) | (b.detach() - a.detach() < _NARROW)


class EasySlice:
    """exp(-z^2 / 2) over `[a, b]`, in closed form. The ends are finite float64 tensors.

    Attributes:
        log_mass: The logarithm of the integral.
    """

    def __init__(self, a: Tensor, b: Tensor) -> None:
        self._a = a
        self._b = b
        # Mirror each slice into the lower tail, where the CDF keeps its precision.
        self._sign = 1 - 2 * (a.detach() + b.detach() > 0).to(a.dtype)
        # erfc(-z / sqrt(2)) is twice the CDF. torch's ndtr is imprecise in the lower tail.
        factor = self._sign * -math.sqrt(0.5)
        self._at_a = torch.erfc(a * factor)
        self._at_b = torch.erfc(b * factor)
        self._mass = (self._at_b - self._at_a) * (self._sign * (_SQRT_2PI / 2))
        self.log_mass = self._mass.log()

    def moments(self) -> tuple[Tensor, Tensor]:
        """E[z] and E[z^2]."""
        a = self._a
        b = self._b
        at_a = (a * a * -0.5).exp()
        at_b = (b * b * -0.5).exp()
        return (at_a - at_b) / self._mass, 1 + (a * at_a - b * at_b) / self._mass

    def quantile(self, uniform: Tensor) -> Tensor:
        """Turn uniform draws in (0, 1) into draws of z. Mirrored slices count from the top."""
        cdf = torch.minimum(self._at_a, self._at_b) / 2 + uniform * (self._mass / _SQRT_2PI)
        return self._sign * ndtri(cdf.clamp(max=1 - 2**-53))


class NormalSlice:
    """exp(-c t - t^2 / 2) over `[low, high]`, finite float64 tensors with low <= 0 <= high.

    That is a standard normal with the origin moved to the interval's point nearest the peak, a
    distance c away. This avoids cancellation, however far into the tail the interval lies.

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
        self._hard = is_hard(c + low, c + high)
        # Where values can be read without a sync, quadrature runs on the hard slices only.
        self._selects = is_eager() and c.is_cpu
        # Each method gets harmless inputs where it is not used, or its gradient would be NaN.
        self._near = torch.where(self._hard, 0, self._c)
        lower = torch.where(self._hard, -1, self._low)
        upper = torch.where(self._hard, 1, self._high)
        self._easy = EasySlice(self._near + lower, self._near + upper)
        self._points, self._masses = self._quadrature()
        easy = self._easy.log_mass + 0.5 * self._near.square()
        self.log_mass = self._merged(easy, self._masses.sum(-1).log())

    def _hard_part(self, values: Tensor, harmless: float) -> Tensor:
        if self._selects:
            return values[self._hard]
        return torch.where(self._hard, values, harmless)

    def _merged(self, easy: Tensor, hard: Tensor) -> Tensor:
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
        c = self._near
        mean, square = self._easy.moments()
        weighted = self._points * self._masses / self._masses.sum(-1, keepdim=True)
        first = self._merged(mean - c, weighted.sum(-1))
        second = self._merged(square + c * (c - 2 * mean), (weighted * self._points).sum(-1))
        return self._sign * first, second

    def quantile(self, uniform: Tensor) -> Tensor:
        """Turn uniform draws in (0, 1) into draws of t. Mirrored slices count from the top."""
        easy = self._easy.quantile(uniform) - self._near
        return self._sign * torch.where(self._hard, self._hard_quantile(uniform), easy)

    def _hard_quantile(self, uniform: Tensor) -> Tensor:
        below = log_ndtr(self._c + self._low)
        above = log_ndtr(self._c + self._high)
        log_cdf = torch.logaddexp(below + (-uniform).log1p(), above + uniform.log())
        tail = log_cdf.clamp(max=_UNDERFLOW)
        z = -(-2 * tail).sqrt()
        for _ in range(3):  # Newton's method; this far out, the slope of log_ndtr is about -z.
            z = z + (log_ndtr(z) - tail) / z
        return torch.where(log_cdf > _UNDERFLOW, ndtri(log_cdf.exp()), z) - self._c
