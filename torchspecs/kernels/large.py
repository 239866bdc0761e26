"""The masked softmax for many logits: in NumPy, with a hand-written gradient.

With s = logits - row max and w = exp(s): log p = s - log(sum w), and the entropy is
log(sum w) - sum(w s) / sum(w). Neither depends on the shift, so it counts as a constant.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchspecs._compat.torch import is_batched_gradient, is_eager
from torchspecs.distributions.plain_softmax import PlainSoftmax
from torchspecs.kernels.layouts import Layout, choose_layout

# A finite stand-in for -inf: its exp() is 0 in float64 too, so w s is 0 and not NaN.
_FLOOR = -1000.0


def shifted_table(logits: ndarray, mask: ndarray) -> tuple[Layout, ndarray] | None:
    """s for `[rows, n]` logits; None if a row has no finite largest allowed logit."""
    if (layout := choose_layout(mask)) is None:
        return None
    table = layout.pack(logits)
    largest = layout.reduce(np.maximum, table)
    if np.count_nonzero(np.isfinite(largest)) < layout.rows:
        return None
    table -= layout.spread(largest)
    return layout, table


def mean_shift(layout: Layout, shifted: ndarray, weights: ndarray, total: ndarray) -> ndarray:
    """Each row's mean of s."""
    weighted = shifted.clip(_FLOOR, 0)
    weighted *= weights
    return layout.reduce(np.add, weighted) / total


class LargeSoftmax:
    """What `PlainSoftmax` computes, for rows whose largest allowed logit is finite."""

    def __init__(self, logits: Tensor, layout: Layout, shifted: ndarray) -> None:
        self._layout = layout
        self._shape = logits.shape
        self._shifted = shifted
        weights = np.exp(shifted)
        total = layout.reduce(np.add, weights)
        self._log_total = np.log(total)
        needs_grad = logits.requires_grad and torch.is_grad_enabled()
        self._tracked = _Track.apply(logits, self, weights, total) if needs_grad else None
        self._spare_weights = [] if needs_grad else [weights]

    @classmethod
    @np.errstate(all="ignore")
    def attempt(cls, logits: Tensor, mask: Tensor) -> "LargeSoftmax | None":
        """Build one, unless a row is empty or its largest allowed logit is not finite."""
        n = logits.shape[-1]
        found = shifted_table(logits.numpy(force=True).reshape(-1, n), mask.numpy().reshape(-1, n))
        return None if found is None else cls(logits, *found)

    def _weights(self) -> ndarray:
        """Weights that the caller may overwrite. The first caller saves an exp()."""
        try:
            return self._spare_weights.pop()
        except IndexError:
            with np.errstate(under="ignore"):
                return np.exp(self._shifted)

    def _logits(self) -> Tensor:
        table = self._tracked[0] if self._tracked else torch.from_numpy(self._shifted)
        return self._layout.unpack(table, -math.inf).view(self._shape)

    def plain(self) -> PlainSoftmax:
        """The same distribution, on the same autograd graph."""
        return PlainSoftmax(self._logits(), self._layout.mask().view(self._shape))

    def mode(self) -> Tensor:
        return self._logits().argmax(-1)

    def sample(self, shape: tuple[int, ...]) -> Tensor:
        if not is_eager():
            return self.plain().sample(shape)
        choices = self._layout.draw(self._weights(), math.prod(shape))
        choices = np.ascontiguousarray(choices, np.int64)
        return torch.from_numpy(choices.reshape((*shape, *self._shape[:-1])))

    def log_prob(self, value: Tensor) -> Tensor:
        indices = self._locate(value) if is_eager() else None
        if indices is not None:
            found = self._shifted.take(indices)
            if not self._tracked:
                found -= self._log_total
                return torch.from_numpy(found.reshape(value.shape))
            # A forbidden value must get no gradient, which only the plain path ensures.
            if np.count_nonzero(np.isfinite(found)) == found.size:
                shifted, log_total, _ = self._tracked
                return shifted.take(torch.from_numpy(indices.reshape(value.shape))) - log_total
        return self.plain().log_prob(value)

    def _locate(self, value: Tensor) -> ndarray | None:
        """The values' indices in the table; None unless they are in it and need no broadcast."""
        batch = self._shape[:-1]
        layout = self._layout
        if value.is_floating_point() or value.shape[value.ndim - len(batch) :] != batch:
            return None
        choices = value.numpy().astype(np.int64, copy=False).reshape(-1, layout.rows)
        # Read as unsigned, a negative choice is past the end too.
        if np.count_nonzero(choices.view(np.uint64) >= layout.n):
            return None
        return layout.locate(choices)

    def entropy(self) -> Tensor:
        if self._tracked:
            return self._tracked[2].clone()
        if not is_eager():
            return self.plain().entropy()
        with np.errstate(all="ignore"):
            weights = self._weights()
            total = self._layout.reduce(np.add, weights)
            mean = mean_shift(self._layout, self._shifted, weights, total)
        return self._per_row(self._log_total - mean)

    def _per_row(self, values: ndarray) -> Tensor:
        return torch.from_numpy(values.reshape(self._shape[:-1]))


class _Track(torch.autograd.Function):
    """Puts s, log(sum w) and the entropy on the graph, as one node with one dense gradient."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, softmax: LargeSoftmax, weights: ndarray, total: ndarray
    ) -> tuple[Tensor, ...]:
        ctx.layout = softmax._layout
        ctx.total = total
        ctx.shape = logits.shape
        ctx.mean = mean_shift(ctx.layout, softmax._shifted, weights, total)
        shifted = torch.from_numpy(softmax._shifted)
        log_total = softmax._log_total
        # As saved tensors, the large arrays are freed by the backward pass.
        ctx.save_for_backward(shifted, torch.from_numpy(weights))
        ctx.set_materialize_grads(False)
        return shifted, softmax._per_row(log_total), softmax._per_row(log_total - ctx.mean)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor, None, None, None]:
        if torch.is_grad_enabled() or not is_eager() or any(map(is_batched_gradient, grads)):
            return _gradient_in_torch(ctx, *grads), None, None, None
        of_shifted, *of_rows = (grad if grad is None else grad.numpy(force=True) for grad in grads)
        shifted, weights = (table.numpy(force=True) for table in ctx.saved_tensors)
        table = softmax_gradient(ctx.layout, shifted, weights, ctx.total, ctx.mean, *of_rows)
        if of_shifted is not None:
            table += of_shifted
        gradient = ctx.layout.unpack_gradient(table).reshape(ctx.shape)
        return torch.from_numpy(gradient), None, None, None


@np.errstate(all="ignore")
def softmax_gradient(
    layout: Layout,
    shifted: ndarray,
    weights: ndarray,
    total: ndarray,
    mean: ndarray,
    of_log_total: ndarray | None,
    of_entropy: ndarray | None,
) -> ndarray:
    """The table of a loss's gradient for s, from those for log(sum w) and for the entropy."""
    factor = (0 if of_log_total is None else of_log_total.reshape(-1)) / total
    if of_entropy is None:
        return weights * layout.spread(factor)
    slope = of_entropy.reshape(-1) / total
    factor += slope * mean
    table = shifted.clip(_FLOOR, 0)
    table *= layout.spread(slope)
    np.subtract(layout.spread(factor), table, table)
    table *= weights
    return table


def _gradient_in_torch(
    ctx: Any, of_shifted: Tensor | None, of_log_total: Tensor | None, of_entropy: Tensor | None
) -> Tensor:
    """The same gradient, in a form that can itself be differentiated or batched."""
    layout = ctx.layout
    shifted = layout.unpack(ctx.saved_tensors[0], -math.inf).reshape(ctx.shape)
    probs = shifted.softmax(-1)
    gradient = torch.zeros_like(probs)
    if of_shifted is not None:
        gradient = gradient + layout.unpack(of_shifted, 0).reshape(ctx.shape)
    if of_log_total is not None:
        gradient = gradient + probs * of_log_total.unsqueeze(-1)
    if of_entropy is not None:
        finite = shifted.clamp(min=_FLOOR)
        centred = finite - (probs * finite).sum(-1, keepdim=True)
        gradient = gradient - probs * centred * of_entropy.unsqueeze(-1)
    return gradient
