"""The value of a dead agent that is still paid."""

import torch
from torch import Tensor

from torchspecs.spec.groups import Group


class StandIns:
    """Gives the dead the mean value of their living teammates, while all get the same rewards.

    The dead often observe only zeros. A value learned from those is one average over all their
    steps, which overrates an early death. Where no one stands in, a loss therefore sums the rewards
    that follow, and uses that value only where its batch ends.

    Tensors are `[*batch, *agents]`.

    Attributes:
        shares_rewards: Whether all the agents have had equal rewards so far.
    """

    def __init__(self, group: Group) -> None:
        self._agent_axes = len(group.agent_shape)
        self.shares_rewards = True

    def compare(self, reward: Tensor) -> None:
        """Once two agents' rewards have differed, no one stands in again."""
        rows = self._rows(reward)
        self.shares_rewards = self.shares_rewards and bool((rows == rows[..., :1]).all())

    def covered(self, alive: Tensor) -> Tensor:
        """The living, and the dead that they stand in for."""
        rows = self._rows(alive)
        has_stand_in = rows.any(-1, keepdim=True) & self.shares_rewards
        return (rows | has_stand_in).reshape(alive.shape)

    def values(self, value: Tensor, alive: Tensor) -> Tensor:
        """`value`, with the stand-ins' for the dead that have any."""
        replaced = self.covered(alive) & ~alive
        return torch.where(replaced, self.mean(value, alive), value)

    def mean(self, value: Tensor, alive: Tensor) -> Tensor:
        """For every agent, the mean over the living; 0 if there are none."""
        living = self._rows(alive)
        total = torch.where(living, self._rows(value), 0).sum(-1, keepdim=True)
        mean = total / living.sum(-1, keepdim=True).clamp(min=1)
        return mean.expand(living.shape).reshape(value.shape)

    def _rows(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(*tensor.shape[: tensor.ndim - self._agent_axes], -1)
