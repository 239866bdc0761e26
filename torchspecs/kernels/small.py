"""The masked softmax for few logits, where the cost is the number of torch calls."""

import math

import torch
from torch import Tensor

from torchspecs._compat.torch import is_eager
from torchspecs.distributions.plain_softmax import PlainSoftmax
from torchspecs.kernels.inverse_cdf import LONGEST_FLOAT32_ROW


class SmallSoftmax(PlainSoftmax):
    """`PlainSoftmax` that checks the values once, instead of guarding every operation."""

    @classmethod
    def attempt(cls, logits: Tensor, mask: Tensor) -> "SmallSoftmax | None":
        """Build one, unless a row is empty or its largest allowed logit is not finite."""
        softmax = cls(logits, mask.clone())
        return None if math.isnan(softmax.log_softmax.detach().max()) else softmax

    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def sample(self, shape: tuple[int, ...]) -> Tensor:
        if shape or not is_eager():
            return super().sample(shape)
        weights = self.log_softmax.detach().exp()
        is_long = weights.shape[-1] > LONGEST_FLOAT32_ROW
        running = (weights.double() if is_long else weights).cumsum_(-1)
        totals = running[..., -1:]
        targets = torch.rand_like(totals).mul_(totals)
        return torch.searchsorted(running.contiguous(), targets, right=True).squeeze(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        if value.dtype == torch.int64 and value.shape == self.mask.shape[:-1] and is_eager():
            try:
                found = self.log_softmax.gather(-1, value.unsqueeze(-1)).squeeze(-1)
            except RuntimeError:  # A value is out of range.
                return super().log_prob(value)
            if not found.requires_grad or found.detach().min().item() > -math.inf:
                return found
        return super().log_prob(value)

    def entropy(self) -> Tensor:
        finite = torch.threshold(self.log_softmax, -math.inf, 0)
        return (self.log_softmax.exp() * finite).sum(-1).neg()
