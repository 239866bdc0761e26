"""The distribution of actions with both continuous dimensions and discrete branches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, kl_divergence, register_kl

from torchspecs.errors import SetupError


class Hybrid(Distribution):
    """The product of a continuous and a discrete distribution. A value is a pair."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(self, continuous: Distribution, discrete: Distribution) -> None:
        if continuous.batch_shape != discrete.batch_shape:
            raise SetupError(
                f"the continuous part has batch shape {list(continuous.batch_shape)} and the"
                f" discrete one {list(discrete.batch_shape)}; expected the same. Expand one."
            )
        self.continuous, self.discrete = continuous, discrete
        super().__init__(torch.Size(discrete.batch_shape), validate_args=False)

    @property
    def mode(self) -> Any:
        return self.continuous.mode, self.discrete.mode

    @property
    def deterministic_sample(self) -> Any:
        return self.mode

    def sample(self, sample_shape: Sequence[int] = ()) -> Any:
        shape = torch.Size(sample_shape)
        return self.continuous.sample(shape), self.discrete.sample(shape)

    def log_prob(self, value: Any) -> Tensor:
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise SetupError(
                f"the value is a {type(value).__name__}; expected the pair (continuous, discrete),"
                " as sample() gives."
            )
        continuous, discrete = value
        return self.continuous.log_prob(continuous) + self.discrete.log_prob(discrete)

    def entropy(self) -> Tensor:
        return self.continuous.entropy() + self.discrete.entropy()

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Hybrid":
        shape = torch.Size(batch_shape)
        return Hybrid(self.continuous.expand(shape), self.discrete.expand(shape))


@register_kl(Hybrid, Hybrid)
def _kl(p: Hybrid, q: Hybrid) -> Tensor:
    return kl_divergence(p.continuous, q.continuous) + kl_divergence(p.discrete, q.discrete)
