"""Keeps a group's `ReturnScale` up to date."""

import torch
from torch import Tensor

from torchspecs.algorithms.returns.advantage import agent_flags, agent_rewards
from torchspecs.errors import SetupError
from torchspecs.kernels.scan import scan_forward
from torchspecs.policy.critic import ReturnScale
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import Group


def require_finite(group: Group, reward: Tensor) -> None:
    """Raise for a reward that is NaN or infinite."""
    finite = reward.isfinite()
    if not finite.all():
        raise SetupError(
            f"{group} paid a reward of {reward[~finite][0].item()}, so the gradient is not"
            " finite, and training stops to protect the weights. Make the env pay finite ones."
        )


class ReturnTracker:
    """Sums each agent's discounted rewards across consecutive batches."""

    def __init__(self, group: Group, scale: ReturnScale, gamma: float) -> None:
        self._group = group
        self._scale = scale
        self._gamma = gamma
        self._discounted: Tensor | float = 0.0

    def update(self, batch: Batch) -> None:
        """Add an `[envs, time]` batch to the scale."""
        group = self._group
        following = batch.following()
        reward = agent_rewards(group, following).movedim(1, 0).double()
        require_finite(group, reward)
        discount = self._gamma * (~agent_flags(group, following, "done")).movedim(1, 0).double()
        # A step's discount applies to the sum that it hands on.
        carry = torch.cat([torch.ones_like(discount[:1]), discount[:-1]])
        seen = scan_forward(reward, carry, self._discounted)
        self._discounted = seen[-1] * discount[-1]
        self._scale.update(seen)

    def scaled(self, following: Batch) -> Tensor:
        """The rewards in the states after a step, for learning, as `[*batch, n_agents, 1]`."""
        reward = agent_rewards(self._group, following)
        return (reward / self._scale.divisor.to(reward.dtype)).unsqueeze(-1)
