"""The masked softmax for a handful of logits, where the number of calls is the whole cost."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import threshold

from torchspecs.actions.eager import is_eager
from torchspecs.distributions.plain_softmax import PlainSoftmax


class SmallSoftmax(PlainSoftmax):
    """`PlainSoftmax` for eager mode on the CPU, where a look at the values replaces its guards."""

    @classmethod
    def attempt(cls, logits: Tensor, mask: Tensor) -> "SmallSoftmax | None":
        """Build one, unless a row is empty or its largest allowed logit is not finite."""
        softmax = cls(logits, mask.clone())
        return None if math.isnan(softmax._log_probs.detach().max()) else softmax

    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def sample(self, shape: tuple[int, ...]) -> Tensor:
        if not is_eager():
            return super().sample(shape)
        running = self._log_probs.detach().exp().cumsum(-1, dtype=torch.float64)
        totals = running.numpy()[..., -1:]
        uniform = torch.rand(shape + totals.shape, dtype=torch.float64, device="cpu")
        return torch.from_numpy(np.asarray((running.numpy() > uniform.numpy() * totals).argmax(-1)))

    def log_prob(self, value: Tensor) -> Tensor:
        if value.dtype == torch.int64 and value.shape == self.mask.shape[:-1] and is_eager():
            try:
                found = self._log_probs.gather(-1, value.unsqueeze(-1)).squeeze(-1)
            except RuntimeError:  # A value is out of range.
                return super().log_prob(value)
            if not found.requires_grad or found.detach().min().item() > -math.inf:
                return found
        return super().log_prob(value)

    def entropy(self) -> Tensor:
        finite = threshold(self._log_probs, -math.inf, 0)
        return (self._log_probs.exp() * finite).sum(-1).neg()
