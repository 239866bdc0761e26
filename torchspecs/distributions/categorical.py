"""A categorical distribution over the allowed actions."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, register_kl

from torchspecs.actions.values import as_bool, as_tensor
from torchspecs.errors import MaskShapeError, NoLegalActionError


class MaskedCategorical(Distribution):
    """Softmax over the allowed logits. A forbidden logit has no effect, whatever its value.

    Args:
        logits: `[..., n]`.
        mask: True where allowed; `[..., n]`, with leading dimensions left out or of size 1.
        validate_args: With False, a row with nothing allowed counts as all allowed.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(self, logits: Tensor, mask: Any, validate_args: bool | None = None) -> None:
        logits = as_tensor(logits, "the logits are")
        mask = as_bool(mask, "the mask is", logits.shape[-1]).to(logits.device)
        try:
            if mask.shape[-1:] != logits.shape[-1:]:
                raise RuntimeError
            mask = mask.expand(logits.shape)
        except RuntimeError:
            raise MaskShapeError(
                f"the mask has shape {list(mask.shape)}; expected {list(logits.shape)}."
            ) from None
        empty = ~mask.any(-1, keepdim=True)
        if validate_args is not False and empty.any():
            raise NoLegalActionError(f"row {empty.nonzero()[0, :-1].tolist()} allows nothing.")
        self.mask = mask | empty
        self._dtype = logits.dtype
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        self._log_probs = torch.where(self.mask, wide, -math.inf).log_softmax(-1)
        super().__init__(logits.shape[:-1], validate_args=False)

    @property
    def probs(self) -> Tensor:
        return self._log_probs.exp().to(self._dtype)

    @property
    def mode(self) -> Tensor:
        return self._log_probs.argmax(-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        probs = self._log_probs.detach().exp().expand(*sample_shape, *self._log_probs.shape)
        drawn = torch.multinomial(probs.reshape(-1, probs.shape[-1]), 1)
        return drawn.reshape(probs.shape[:-1])

    def log_prob(self, value: Tensor) -> Tensor:
        index, table = torch.broadcast_tensors(value.long().unsqueeze(-1), self._log_probs)
        return table.gather(-1, index[..., :1]).squeeze(-1).to(self._dtype)

    def entropy(self) -> Tensor:
        finite = torch.where(self._log_probs > -math.inf, self._log_probs, 0)
        return -(self._log_probs.exp() * finite).sum(-1).to(self._dtype)


@register_kl(MaskedCategorical, MaskedCategorical)
def _kl(p: MaskedCategorical, q: MaskedCategorical) -> Tensor:
    gap = torch.where(p._log_probs > -math.inf, p._log_probs - q._log_probs, 0)
    return (p._log_probs.exp() * gap).sum(-1).to(p._dtype)
