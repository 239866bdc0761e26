"""Refuses the teams that one shared value cannot train."""

import math

import torch
from torchrl.envs import EnvBase

from torchspecs.algorithms.returns.advantage import agent_rewards
from torchspecs.envs.registry import simulation_of
from torchspecs.errors import SetupError
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import Group

# So many steps are no coincidence.
_CANCELLING_STEPS = 32
_ROUNDING = 1e-5


class CooperationCheck:
    """Watches a team's rewards until their sum is first something other than 0."""

    def __init__(self, env: EnvBase, team: list[Group], algorithm: str) -> None:
        size = sum(math.prod(group.agent_shape) for group in team)
        self._hides_moves = size > 1 and _collects_moves_in_turns(env)
        self._team = team
        self._algorithm = algorithm
        self._cancelled = 0
        self._has_earned = False

    def add(self, batch: Batch) -> None:
        """Raise if the moves are hidden, or if what one agent has won, its teammates have lost."""
        if self._has_earned:
            return
        if self._hides_moves:
            raise SetupError(
                f"{self._algorithm} values the moves that a team makes on one step. This env takes"
                " simultaneous moves one per step, so only the last agent's would be learned. Pass"
                " its parallel form: pettingzoo.utils.aec_to_parallel(env)."
            )
        following = batch.following()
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


def _collects_moves_in_turns(env: EnvBase) -> bool:
    """Whether it is a PettingZoo game in turns whose observations change only after each round."""
    simulation = simulation_of(env)
    if not simulation.turn_based:
        return False
    return bool(getattr(simulation.simulator, "metadata", {}).get("is_parallelizable"))
