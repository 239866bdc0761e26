"""Independent masked branches of unequal size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, kl_divergence, register_kl

from torchspecs.distributions.categorical import MaskedCategorical


class MaskedMultiCategorical(Distribution):
    """One masked categorical a branch; `log_prob` and `entropy` sum over the branches."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(
        self, logits: Tensor, mask: Any, branches: Sequence[int], validate_args: bool | None = None
    ) -> None:
        self.branches = tuple(branches)
        pairs = zip(logits.split(list(branches), -1), mask.split(list(branches), -1), strict=True)
        self._each = [MaskedCategorical(*pair, validate_args) for pair in pairs]
        super().__init__(logits.shape[:-1], torch.Size([len(branches)]), validate_args=False)

    @property
    def mode(self) -> Tensor:
        return torch.stack([branch.mode for branch in self._each], -1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return torch.stack([branch.sample(sample_shape) for branch in self._each], -1)

    def log_prob(self, value: Tensor) -> Tensor:
        pairs = zip(self._each, value.unbind(-1), strict=True)
        return torch.stack([branch.log_prob(choice) for branch, choice in pairs]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([branch.entropy() for branch in self._each]).sum(0)


@register_kl(MaskedMultiCategorical, MaskedMultiCategorical)
def _kl(p: MaskedMultiCategorical, q: MaskedMultiCategorical) -> Tensor:
    return torch.stack([kl_divergence(*pair) for pair in zip(p._each, q._each, strict=True)]).sum(0)
