"""Refuses to train opponents as one team."""

import torch
from tensordict import TensorDictBase

from torchspecs.actions.groups import Group
from torchspecs.errors import SetupError
from torchspecs.losses.advantage import agent_rewards

# So many steps are no coincidence.
_CANCELLING_STEPS = 32
_ROUNDING = 1e-5


class CooperationCheck:
    """Watches a team's rewards until their sum is first something other than 0."""

    def __init__(self, team: list[Group], algorithm: str) -> None:
        self._team = team
        self._algorithm = algorithm
        self._cancelled = 0
        self._has_earned = False

    def add(self, batch: TensorDictBase) -> None:
        """Raise if whatever one agent has won so far, its teammates have lost."""
        if self._has_earned:
            return
        following = batch.get("next")
        rewards = torch.cat([agent_rewards(group, following) for group in self._team], -1)
        paid = rewards.abs().sum(-1)
        self._has_earned = bool((rewards.sum(-1).abs() > _ROUNDING * paid).any())
        self._cancelled += int((paid > 0).sum())
        if not self._has_earned and self._cancelled >= _CANCELLING_STEPS:
            names = " and ".join(map(str, self._team))
            raise SetupError(
                f"{self._algorithm} trains the agents of {names} as one team, and their rewards"
                f" have cancelled out on all {self._cancelled} steps that paid any. So they are"
                ' opponents, and the team has nothing to learn from. Use algorithm="iql" or "ppo".'
            )
