"""The masked softmax in plain torch: for every device, compiler, tracer and transform."""

import math

import torch
from torch import Tensor


class PlainSoftmax:
    """Softmax over the allowed entries of `[..., n]` logits. It never branches on a value.

    The mask has the logits' shape and no empty row, and the caller must not change it later.
    """

    def __init__(self, logits: Tensor, mask: Tensor) -> None:
        self.mask = mask
        self.logits = torch.where(mask, logits, -math.inf)
        self.log_softmax = self.logits.log_softmax(-1)

    def plain(self) -> "PlainSoftmax":
        return self

    def broken_rows(self) -> Tensor:
        """Rows with NaN or +inf among their allowed logits, or only -inf: these are all NaN."""
        return self.log_softmax[..., 0].isnan()

    def log_probs(self) -> Tensor:
        """`[..., n]`. No gradient flows back from an entry of -inf."""
        return _detach_infinite(self.log_softmax)

    def mode(self) -> Tensor:
        return allowed_first(self.logits.detach(), self.mask).argmax(-1)

    def sample(self, shape: tuple[int, ...]) -> Tensor:
        # Gumbel noise, as a GPU's running sum is not monotonic and could land on a weight of 0.
        log_probs = self.log_softmax.detach()
        uniform = torch.rand_like(log_probs.expand(*shape, *log_probs.shape).contiguous())
        noise = -(-uniform.clamp(1e-30, 1 - 2**-24).log()).log()
        return allowed_first(log_probs + noise, self.mask).argmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        n = self.mask.shape[-1]
        index = value.long().clamp(0, n - 1)
        shape = torch.broadcast_shapes(index.shape, self.mask.shape[:-1])
        found = self.log_softmax.expand(*shape, n).gather(-1, index.expand(shape).unsqueeze(-1))
        return torch.where(index == value, _detach_infinite(found.squeeze(-1)), -math.inf)

    def entropy(self) -> Tensor:
        return -(self.log_softmax.exp() * _zero_infinite(self.log_softmax)).sum(-1)

    def kl(self, other: "PlainSoftmax") -> Tensor:
        ours = self.log_softmax
        theirs = other.log_softmax
        total = (ours.exp() * (_zero_infinite(ours) - _zero_infinite(theirs))).sum(-1)
        uncovered = ((ours > -math.inf) & (theirs == -math.inf)).any(-1)
        return torch.where(uncovered, math.inf, total)


def allowed_first(scores: Tensor, mask: Tensor) -> Tensor:
    """`scores` in which every allowed entry, even NaN or -inf, is above every forbidden one."""
    least = torch.finfo(scores.dtype).min
    return torch.where(mask, torch.where(scores > least, scores, least), -math.inf)


def _detach_infinite(log_probs: Tensor) -> Tensor:
    return torch.where(log_probs == -math.inf, -math.inf, log_probs)


def _zero_infinite(log_probs: Tensor) -> Tensor:
    # Zero, since a large finite stand-in overflows when the loss is scaled up.
    return torch.where(log_probs == -math.inf, 0, log_probs)
