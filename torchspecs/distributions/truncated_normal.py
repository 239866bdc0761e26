"""A normal distribution truncated to an interval in each dimension."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import constraints, register_kl

from torchspecs.distributions.arguments import check_comparable, expanded_shape, read_value
from torchspecs.distributions.base import BaseDistribution
from torchspecs.distributions.normal_slice import EasySlice, NormalSlice, is_hard
from torchspecs.kernels.static_graph import expect_none

# A bound this many standard deviations from the mode counts as infinite. A finite stand-in for
# such a bound keeps gradients from becoming inf * 0.
_OPEN = 40.0
# The same in the bounds' own unit. Its fourth power, in a second derivative, is still finite.
_HUGE = 1e50


class TruncatedNormal(BaseDistribution):
    """Independent normals, each truncated to `[low, high]`; the last axis is the event.

    Bounds may be infinite. A dimension with `low == high` is fixed, and adds nothing to
    `log_prob`, `entropy` or KL. The maths runs in float64, since the tails cancel badly. Values
    have a dtype that holds the bounds exactly; scores have that of `loc`.
    """

    def __init__(self, loc: Tensor, scale: Tensor, low: Tensor, high: Tensor) -> None:
        given = loc, scale, low.clone(), high.clone()
        self.loc, self.scale, self.low, self.high = torch.broadcast_tensors(*given)
        centre = self.loc.double()
        self._scale = self.scale.double()
        a = (self.low.double().clamp(min=-_HUGE) - centre) / self._scale
        b = (self.high.double().clamp(max=_HUGE) - centre) / self._scale
        # Values are standardised from `_origin`, which lies `_offset` deviations from `loc`.
        self._origin = centre
        self._offset: Tensor | None = None
        self._slice: EasySlice | NormalSlice
        if expect_none(is_hard(a, b)):
            self._slice = EasySlice(a, b)
        else:
            # From the mode. No result depends on that choice, so it is constant.
            self._origin = centre.detach().clamp(self.low.detach(), self.high.detach())
            self._offset = torch.where(self._free, self._origin - centre, 0) / self._scale
            ends = self._standardised(self.low, -_OPEN), self._standardised(self.high, _OPEN)
            self._slice = NormalSlice(self._offset, *ends)
        self._log_norm = self._slice.log_mass + self._scale.log()
        super().__init__(self.loc.shape[:-1], self.loc.shape[-1:], validate_args=False)

    @property
    def _free(self) -> Tensor:
        return self.low < self.high

    def _standardised(self, bound: Tensor, open_end: float) -> Tensor:
        distance = bound - self._origin
        near = self._free & (distance.abs() < _OPEN * self._scale)
        return torch.where(near, torch.where(near, distance, 0) / self._scale, open_end)

    def _clamp(self, value: Tensor) -> Tensor:
        dtype = torch.promote_types(self.loc.dtype, self.low.dtype)
        return value.to(dtype).clamp(self.low, self.high)

    def _total(self, terms: Tensor) -> Tensor:
        if self._offset is not None:  # A fixed dimension is a hard one.
            terms = torch.where(self._free, terms, 0)
        return terms.sum(-1).to(self.loc.dtype)

    def _nll(self, first: Tensor, second: Tensor) -> Tensor:
        """-log p in each dimension, from a standardised value and its square, or their means."""
        nll = self._log_norm + 0.5 * second
        return nll if self._offset is None else nll + self._offset * first

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.interval(self.low, self.high), 1)

    @property
    def mode(self) -> Tensor:
        return self._clamp(self.loc)

    @property
    def mean(self) -> Tensor:
        return self._clamp(self._origin + self._scale * self._slice.moments()[0])

    @property
    def variance(self) -> Tensor:
        first, second = self._slice.moments()
        variance = self._scale.square() * (second - first.square())
        return torch.where(self._free, variance, 0).to(self.loc.dtype)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = (*sample_shape, *self.loc.shape)
        with torch.no_grad():
            uniform = torch.rand(shape, dtype=torch.float64, device=self.loc.device)
            uniform = uniform.clamp(min=2**-54)  # An open end's own quantile is infinite.
            return self._clamp(self._origin + self._scale * self._slice.quantile(uniform))

    def log_prob(self, value: Tensor) -> Tensor:
        value = read_value(value, self.batch_shape, self.loc.device, self.event_shape)
        outside = (value < self.low) | (value > self.high) | value.isinf()
        t = torch.where(outside, 0, value - self._origin) / self._scale
        return torch.where(outside.any(-1), -math.inf, -self._total(self._nll(t, t * t)))

    def entropy(self) -> Tensor:
        return self._total(self._nll(*self._slice.moments()))

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "TruncatedNormal":
        loc = self.loc.expand(*expanded_shape(self, batch_shape), -1)
        return TruncatedNormal(loc, self.scale, self.low, self.high)


@register_kl(TruncatedNormal, TruncatedNormal)
def _kl(p: TruncatedNormal, q: TruncatedNormal) -> Tensor:
    check_comparable(p, q, list(p.event_shape), list(q.event_shape))
    first, second = p._slice.moments()
    ratio = p._scale / q._scale
    shift = (p._origin - q._origin) / q._scale
    second_in_q = ratio.square() * second + shift * (2 * ratio * first + shift)
    under_q = q._nll(ratio * first + shift, second_in_q)
    covered = ((p.low >= q.low) & (p.high <= q.high) & (p._free == q._free)).all(-1)
    return torch.where(covered, p._total(under_q - p._nll(first, second)), math.inf)
