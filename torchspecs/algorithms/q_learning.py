"""What DQN, IQL, VDN and QMIX share: an epsilon-greedy policy, and its value."""

from numpy import ndarray
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from torchspecs.algorithms.off_policy import OffPolicy, require_discrete, with_random_biases
from torchspecs.algorithms.replay.n_step import spans
from torchspecs.errors import SetupError
from torchspecs.masks.rules import Rules
from torchspecs.policy.actor import Actor
from torchspecs.policy.base import actors_of
from torchspecs.policy.critic import Critic
from torchspecs.policy.group_net import Nets
from torchspecs.policy.q_policy import MaskedQPolicy, best_choices, value_of
from torchspecs.spec.spec import Spec
from torchspecs.training.options import Options


class BestValue(Critic):
    """The Q-value of the best allowed action, by the policy's own net."""

    def scaled_value(self, actor: Actor, td: TensorDictBase) -> Tensor:
        values, constraints = actor.scores_and_constraints(td, actor.constraints_from_env(td))
        constraints, branches = actor.resolve(td, constraints), actor.group.branches
        best = best_choices(
            values.detach(), branches, constraints, actor.branch_masks(td, constraints)
        )
        return value_of(values, best.choices, branches)


class QLearning(OffPolicy[MaskedQPolicy]):
    """Double Q-learning with a squared error. A subclass gives the loss."""

    output = "action_value"

    @staticmethod
    def build_policy(spec: Spec, net: Nets, mask_hook: Rules, options: Options) -> MaskedQPolicy:
        require_discrete(spec, options.algorithm)
        policy = MaskedQPolicy(spec, net, mask_hook=mask_hook)
        for actor in actors_of(policy):
            with_random_biases(actor.net.net)
        return policy

    @staticmethod
    def build_critic(actor: Actor, own: nn.Module | None, options: Options) -> BestValue:
        if own is not None:
            raise SetupError(
                f"{options.algorithm} has no critic: the policy's own network gives the Q-values."
                ' Pass your network as `net`, or use algorithm="ppo" or "sac".'
            )
        return BestValue(actor.net.in_keys)

    def __init__(self, env: EnvBase, policy: MaskedQPolicy, options: Options) -> None:
        super().__init__(env, policy, options)
        self._follow_schedules(0)

    def _spans(self, batch: TensorDictBase) -> ndarray | None:
        return None if self._needs_sequences else spans(self.actors, batch)

    def _follow_schedules(self, progress: float) -> dict[str, float]:
        used = self.policy.epsilon
        self.policy.epsilon = min(max(self.options.scheduled("epsilon", progress), 0), 1)
        return {"epsilon": used}
