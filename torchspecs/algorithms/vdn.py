"""Value decomposition networks."""

from typing import cast

from torch import nn
from torchrl.envs import EnvBase

from torchspecs.algorithms.cooperation import CooperationCheck
from torchspecs.algorithms.q_learning import BestValue, QLearning
from torchspecs.errors import SpecError
from torchspecs.policy.actor import Actor
from torchspecs.policy.base import actor_of
from torchspecs.policy.q_policy import MaskedQPolicy
from torchspecs.torchrl.losses.team import MaskedVDNLoss
from torchspecs.training.options import Options


class VDN(QLearning):
    """A team's value is the sum of its agents' values."""

    as_team = True

    @staticmethod
    def build_critic(actor: Actor, own: nn.Module | None, options: Options) -> BestValue:
        if len(actor.group.agent_shape) != 1:
            found = "several agent axes" if actor.group.agent_shape else "a single agent"
            raise SpecError(
                f"{options.algorithm} mixes the values of a team of agents, and {actor.group} has"
                f' {found}. Use algorithm="dqn".'
            )
        return QLearning.build_critic(actor, own, options)

    def __init__(self, env: EnvBase, policy: MaskedQPolicy, options: Options) -> None:
        super().__init__(env, policy, options)
        teams = ([actor.group for actor in team] for team in self._teams())
        self._checks += [CooperationCheck(env, groups, options.algorithm) for groups in teams]

    def _teams(self) -> list[list[Actor]]:
        teams = (actor.spec.team(actor.group) for actor in self.actors)
        distinct = {team[0].name: team for team in teams}.values()
        return [[actor_of(self.policy, group.name) for group in team] for team in distinct]

    def play_one_seat(self) -> None:
        for loss in cast(list[MaskedVDNLoss], self.losses):
            loss.plays_one_seat = True
        self._waits = self._new_waits(as_team=False)
        super().play_one_seat()

    def _loss(self, actor: Actor) -> MaskedVDNLoss:
        gamma = self.options.gamma
        return MaskedVDNLoss(self.policy, actor.group.name, gamma=gamma, double_dqn=True)
