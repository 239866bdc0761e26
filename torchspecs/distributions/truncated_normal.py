"""A normal distribution cut to an interval in each dimension."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, register_kl
from torch.special import log_ndtr, ndtri

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
# Below this log-probability exp() underflows in float64, and ndtri cannot be used.
_UNDERFLOW = -700.0
# An open end, in standard deviations: finite, so that no gradient is inf * 0.
_FAR = 1e8


class TruncatedNormal(Distribution):
    """Independent normals, each cut to `[low, high]`; the last axis is the event.

    Bounds may be infinite. A dimension with `low == high` is fixed, and adds nothing to
    `log_prob`, `entropy` or KL. The maths runs in float64, since the tails cancel badly.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(self, loc: Tensor, scale: Tensor, low: Tensor, high: Tensor) -> None:
        self.loc, self.scale, self.low, self.high = torch.broadcast_tensors(
            loc, scale, low.clone(), high.clone()
        )
        self._loc, self._scale = self.loc.double(), self.scale.double()
        self._free = self.low < self.high
        a = torch.where(self._free, self._standardised(self.low, -_FAR), -1.0)
        b = torch.where(self._free, self._standardised(self.high, _FAR), 1.0)
        # Mirror the interval into the lower tail, where log_ndtr keeps its precision.
        self._sign = torch.where(a + b > 0, -1.0, 1.0)
        self._a = torch.minimum(a * self._sign, b * self._sign)
        self._b = torch.maximum(a * self._sign, b * self._sign)
        self._log_cdf_a, self._log_cdf_b = log_ndtr(self._a), log_ndtr(self._b)
        self._log_mass = self._log_cdf_b + (-torch.expm1(self._log_cdf_a - self._log_cdf_b)).log()
        super().__init__(self.loc.shape[:-1], self.loc.shape[-1:], validate_args=False)

    def _standardised(self, bound: Tensor, open_end: float) -> Tensor:
        finite = bound.isfinite()
        distance = (torch.where(finite, bound, 0).double() - self._loc) / self._scale
        return torch.where(finite, distance, open_end)

    def _moments(self) -> tuple[Tensor, Tensor]:
        """E[z] and E[z^2] of the standardised value."""
        at_a, at_b = (
            (-0.5 * end**2 - _LOG_SQRT_2PI - self._log_mass).exp() for end in (self._a, self._b)
        )
        return self._sign * (at_a - at_b), 1 + self._a * at_a - self._b * at_b

    def _inside(self, value: Tensor) -> Tensor:
        dtype = torch.promote_types(self.loc.dtype, self.low.dtype)
        return value.to(dtype).clamp(self.low, self.high)

    def _total(self, terms: Tensor) -> Tensor:
        return torch.where(self._free, terms, 0).sum(-1).to(self.loc.dtype)

    @property
    def mode(self) -> Tensor:
        return self._inside(self.loc)

    @property
    def mean(self) -> Tensor:
        return self._inside(self._loc + self._scale * self._moments()[0])

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = (*sample_shape, *self.loc.shape)
        u = torch.rand(shape, dtype=torch.float64, device=self.loc.device).clamp(min=1e-300)
        log_cdf = torch.logaddexp(self._log_cdf_a + (-u).log1p(), self._log_cdf_b + u.log())
        tail = log_cdf.clamp(max=_UNDERFLOW)
        z = -(-2 * tail).sqrt()
        for _ in range(3):  # Newton's method; this far out, the slope of log_ndtr is about -z.
            z = z + (log_ndtr(z) - tail) / z
        z = torch.where(log_cdf > _UNDERFLOW, ndtri(log_cdf.exp().clamp(max=1 - 1e-16)), z)
        return self._inside(self._loc + self._scale * self._sign * z)

    def log_prob(self, value: Tensor) -> Tensor:
        z = (value.double() - self._loc) / self._scale
        total = self._total(-0.5 * z**2 - _LOG_SQRT_2PI - self._scale.log() - self._log_mass)
        inside = ((value >= self.low) & (value <= self.high)).all(-1)
        return torch.where(inside, total, -math.inf)

    def entropy(self) -> Tensor:
        spread = self._scale.log() + self._log_mass
        return self._total(_LOG_SQRT_2PI + spread + 0.5 * self._moments()[1])


@register_kl(TruncatedNormal, TruncatedNormal)
def _kl(p: TruncatedNormal, q: TruncatedNormal) -> Tensor:
    first, second = p._moments()
    ratio, shift = p._scale / q._scale, (p._loc - q._loc) / q._scale
    under_q = ratio**2 * second + 2 * ratio * shift * first + shift**2
    total = p._total(0.5 * (under_q - second) - ratio.log() + q._log_mass - p._log_mass)
    covered = ((p.low >= q.low) & (p.high <= q.high) & (p._free == q._free)).all(-1)
    return torch.where(covered, total, math.inf)
