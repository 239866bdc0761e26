"""QMIX."""

from typing import cast

from torch import nn

from torchspecs.algorithms.q_learning import BestValue
from torchspecs.algorithms.vdn import VDN
from torchspecs.policy.actor import Actor
from torchspecs.torchrl.losses.team import DampedMixing, MaskedQMixLoss
from torchspecs.training.options import Options


class QMIX(VDN):
    """As VDN, with a learned monotonic mixer in place of the sum."""

    @staticmethod
    def build_critic(actor: Actor, own: nn.Module | None, options: Options) -> BestValue:
        critic = VDN.build_critic(actor, own, options)
        team = actor.spec.team(actor.group)
        if team[0].name == actor.group.name:
            # Here, so that `init` brings the mixer that the agents' values were learned for.
            critic.mixing = DampedMixing(actor.spec, team, options.hidden[-1])
        return critic

    def _loss(self, actor: Actor) -> MaskedQMixLoss:
        mixing, gamma = cast(BestValue, actor.critic).get_submodule("mixing"), self.options.gamma
        name = actor.group.name
        return MaskedQMixLoss(self.policy, name, mixer=mixing, gamma=gamma, double_dqn=True)
