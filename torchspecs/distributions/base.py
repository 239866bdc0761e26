"""What our distributions share."""

from typing import Any

from torch.distributions import Distribution, constraints


class BaseDistribution(Distribution):
    """Checks its own arguments, so it declares no constraints for torch to check."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    @property
    def deterministic_sample(self) -> Any:
        """The mode, under the name that TorchRL's actors ask for."""
        return self.mode
