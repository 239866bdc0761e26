"""Deep Q-learning. In a group each agent learns from its own rewards, which is IQL."""

from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchrl.envs import EnvBase

from torchspecs.algorithms.gradient import Figures
from torchspecs.algorithms.off_policy import OffPolicy, require_discrete, with_random_biases
from torchspecs.algorithms.steps import GroupSteps
from torchspecs.algorithms.td import TDSettings, agent_targets, takes_next, value_loss
from torchspecs.errors import SetupError
from torchspecs.masks.constraints import Constraints
from torchspecs.masks.dependent import NextBranchMask
from torchspecs.masks.rules import Rules
from torchspecs.policy.actor import Actor
from torchspecs.policy.choice import best_choices, value_of
from torchspecs.policy.critic import Critic
from torchspecs.policy.group_net import Nets
from torchspecs.spec.batch import Batch
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.policies.base import actors_of
from torchspecs.torchrl.policies.q_policy import MaskedQPolicy
from torchspecs.training.options import Options


def double_q(
    online_q: Tensor,
    target_q: Tensor,
    branches: tuple[int, ...],
    constraints: Constraints,
    masks: NextBranchMask | None = None,
) -> tuple[Tensor, Tensor]:
    """A state's value in double Q-learning (van Hasselt et al., 2016), over the allowed actions.

        V(s) = Q_target(s, a*),  a* = argmax of Q_online(s, a) over the allowed a

    With one net as both, it is the plain maximum. An action's value is the sum of its branches'.

    Args:
        online_q: `[..., sum(branches)]`.
        target_q: The same.
        branches: The number of choices in each.
        constraints: What is allowed. No row is empty.
        masks: If a branch's mask depends on the choices before it.

    Returns:
        V(s) as `[...]`, and a* as `[..., branches]`.
    """
    best = best_choices(online_q, branches, constraints, masks).choices
    return value_of(target_q, best, branches), best


def dqn_loss(steps: GroupSteps, settings: TDSettings) -> Figures:
    """The `value_loss` of each agent's Q(s, a), against a target from its own rewards."""
    q = q_values(steps, settings)
    target, counted = agent_targets(steps, q.next_value, settings, q.greedy_next)
    return value_loss(steps.batch, [q.taken], target, counted, settings.distance)


class QValues(NamedTuple):
    """One group's values in some steps.

    Attributes:
        taken: Q(s, a), as `[*batch, *agents]`. It alone has a gradient.
        next_value: The value of the best action that the policy would be allowed in s'.
        greedy_next: With `sums_greedy_steps`, whether every agent took that action, as `[*batch]`.
    """

    taken: Tensor
    next_value: Tensor
    greedy_next: Tensor | None


def q_values(steps: GroupSteps, settings: TDSettings) -> QValues:
    """Run a group's net on the states before and after the steps."""
    actor = steps.actor
    branches = actor.group.branches
    following = steps.following
    taken = value_of(actor.stored_scores(steps.now)[0], steps.choices, branches)
    with torch.no_grad(), actor.net.in_eval_mode():
        online_q = None
        # A net's own mask is the one that it writes now, not the one its target would write.
        if settings.double or actor.net.takes_tensordict:
            online_q, constraints = actor.next_scores(following)
        else:
            constraints = actor.apply_hooks(following, actor.constraints_from_env(following))
            constraints = actor.resolve(following, constraints)
        with settings.target_weights():
            target_q = actor.net(following, constraints.mask)[0]
        if online_q is None or not settings.double:
            online_q = target_q
        masks = actor.branch_masks(following, constraints)
        next_value, best = double_q(online_q, target_q, branches, constraints, masks)
    greedy_next = takes_next(steps, best) if settings.sums_greedy_steps else None
    return QValues(taken, next_value, greedy_next)


class BestValue(Critic):
    """The Q-value of the best allowed action, by the policy's own net."""

    def scaled_value(self, actor: Actor, states: Batch) -> Tensor:
        q, constraints = actor.next_scores(states)
        masks = actor.branch_masks(states, constraints)
        return double_q(q.detach(), q, actor.group.branches, constraints, masks)[0]


class DQN(OffPolicy[MaskedQPolicy]):
    """Double Q-learning with a squared error, n-step targets and an epsilon-greedy policy."""

    output = "action_value"
    n_step = 3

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
        self._epsilon = policy.epsilon
        self._follow_schedules(0)

    def _delayed(self, team: list[Actor]) -> list[nn.Module]:
        return [actor.net for actor in team]

    def _loss(self, team: list[GroupSteps], settings: TDSettings) -> tuple[Tensor, Figures]:
        loss = reduce(torch.add, [dqn_loss(steps, settings)["loss"] for steps in team])
        return loss, {"value_loss": loss}

    def _follow_schedules(self, progress: float) -> dict[str, float]:
        # Reading it from an accelerator would make the host wait.
        used = self.policy.epsilon if self.device.type == "cpu" else round(self._epsilon, 7)
        self._epsilon = min(max(self.options.scheduled("epsilon", progress), 0), 1)
        self.policy.epsilon = self._epsilon
        return {"epsilon": used}
