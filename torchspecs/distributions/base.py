"""What our distributions share: a base class, and their supports."""

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from torchspecs.errors import SetupError
from torchspecs.spec.branches import is_allowed

MAX_ENUMERATED = 1_000_000


class BaseDistribution(Distribution):
    """Checks its own arguments, so it declares no constraints for torch to check."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    @property
    def deterministic_sample(self) -> Tensor:
        """The mode, under the name that TorchRL's actors ask for."""
        return self.mode


class AllowedActions(constraints.Constraint):
    """The actions that a mask allows. With `branches`, a value has one choice per branch."""

    is_discrete = True

    def __init__(self, mask: Tensor, branches: tuple[int, ...] = ()) -> None:
        self._mask = mask
        self._branches = branches or (mask.shape[-1],)
        self.event_dim = 1 if branches else 0

    def check(self, value: Tensor) -> Tensor:
        """Whether each value is an allowed action."""
        value = value if self.event_dim else value.unsqueeze(-1)
        shape = torch.broadcast_shapes(value.shape[:-1], self._mask.shape[:-1])
        choices = value.long().expand(*shape, -1)
        allowed = is_allowed(self._mask.expand(*shape, -1), choices, self._branches)
        return (allowed & (choices == value)).all(-1)


def all_combinations(
    distribution: Distribution, branches: tuple[int, ...], device: torch.device, *, expand: bool
) -> Tensor:
    """`[prod(branches), *batch, len(branches)]`, with the last branch changing fastest."""
    count = 1
    batch = distribution.batch_shape
    for size in branches:
        count *= size
        if count > MAX_ENUMERATED:
            raise SetupError(
                f"branches {branches!r:.80} have more than {MAX_ENUMERATED:,} combinations, too"
                " many to list. Sample instead."
            )
    actions = torch.stack(torch.unravel_index(torch.arange(count, device=device), branches), -1)
    actions = actions.view(count, *[1] * len(batch), -1)
    return actions.expand(-1, *batch, -1) if expand else actions
