"""Continuous dimensions beside discrete branches."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, kl_divergence, register_kl


class Hybrid(Distribution):
    """The product of a continuous and a discrete distribution. Its values are pairs of theirs."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(self, continuous: Distribution, discrete: Distribution) -> None:
        self.continuous, self.discrete = continuous, discrete
        super().__init__(torch.Size(discrete.batch_shape), validate_args=False)

    @property
    def mode(self) -> Any:
        return self.continuous.mode, self.discrete.mode

    def sample(self, sample_shape: Any = ()) -> Any:
        return self.continuous.sample(sample_shape), self.discrete.sample(sample_shape)

    def log_prob(self, value: Any) -> Tensor:
        continuous, discrete = value
        return self.continuous.log_prob(continuous) + self.discrete.log_prob(discrete)

    def entropy(self) -> Tensor:
        return self.continuous.entropy() + self.discrete.entropy()


@register_kl(Hybrid, Hybrid)
def _kl(p: Hybrid, q: Hybrid) -> Tensor:
    return kl_divergence(p.continuous, q.continuous) + kl_divergence(p.discrete, q.discrete)
