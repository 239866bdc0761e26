"""Value decomposition networks."""

from torch import nn

from torchspecs.errors import SpecError
from torchspecs.losses.team import MaskedVDNLoss
from torchspecs.policies.actor import Actor
from torchspecs.training.algorithms.iql import IQL
from torchspecs.training.algorithms.q_learning import BestValue, QLearning
from torchspecs.training.options import Options


class VDN(QLearning):
    """Each group is a team, whose value is the sum of its agents' values."""

    defaults = IQL.defaults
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

    def _loss(self, actor: Actor) -> MaskedVDNLoss:
        gamma = self.options.gamma
        return MaskedVDNLoss(self.policy, actor.group.name, gamma=gamma, double_dqn=True)
