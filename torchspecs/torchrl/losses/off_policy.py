"""What the off-policy losses share: targets, and the mean over the agents that count."""

from functools import reduce
from typing import Any, TypeVar

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule, ValueEstimators, distance_loss

from torchspecs._arguments import real_number
from torchspecs.algorithms.critics.stand_ins import StandIns
from torchspecs.algorithms.returns.advantage import active_agents, agent_flags
from torchspecs.algorithms.returns.scan import scan_backward
from torchspecs.algorithms.returns.sequences import Outcome, after_waiting, continued, spread
from torchspecs.algorithms.steps import GroupSteps
from torchspecs.errors import SetupError, unknown_name
from torchspecs.policy.actor import Actor
from torchspecs.policy.base import PolicyBase, actor_of

Module = TypeVar("Module", bound=nn.Module)

_DISTANCES = ("l1", "l2", "smooth_l1")


def materialise(actor: Actor, module: nn.Module, *arguments: Any) -> None:
    """Give lazy layers their shapes, without which they cannot be copied for a target."""
    if any(nn.parameter.is_lazy(weight) for weight in module.parameters()):
        with torch.no_grad():
            module(actor.spec.observation_spec.zero(actor.spec.example_batch), *arguments)


def moved_to_policy(actor: Actor, module: Module) -> Module:
    """Move a default critic or mixer to the device and dtype of the policy's net."""
    weight = next(actor.net.parameters(), None)
    return module.to(actor.spec.device) if weight is None else module.to(weight)


class OffPolicyLoss(LossModule):
    """A one-step temporal-difference loss for one group.

    TorchRL's own losses rerun the whole policy on stored steps, multiply forbidden values by zero
    and know nothing of waiting agents. These keep their interface: parameter names, target
    updaters, `"td_error"` out, and `"priority_weight"` and `"steps_to_next_obs"` in.

    Attributes:
        checks_order: Whether a batch in which many moves lack the agent's next turn is an error.
        sums_greedy_steps: Whether, where the dead are paid, a target sums rewards for as long as
            the agents act greedily. The sum that a dead team gets is right at once, so it would
            look better than values that rise by one step at a time.
    """

    checks_order = True
    sums_greedy_steps = False

    def __init__(
        self, policy: PolicyBase, group: NestedKey | None, gamma: float, loss_function: str
    ) -> None:
        super().__init__()
        if loss_function not in _DISTANCES:
            raise SetupError(unknown_name("loss_function", loss_function, _DISTANCES))
        # An actor is no module, so the loss trains the group's net and never a hook.
        self._actor = actor = actor_of(policy, group)
        self._group, self.loss_function = actor.group, loss_function
        self.make_value_estimator(gamma=gamma)
        materialise(actor, actor.net, None)
        self._steps = GroupSteps(actor, policy.env_missions)
        observed = list(actor.spec.observation_spec.keys(True, True))
        self.in_keys = [*observed, *self._group.action_keys, "next"]

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> None:
        """Set `gamma` anew, as on TorchRL's losses. The target is always TD(0)."""
        if value_type not in (None, ValueEstimators.TD0) or set(hyperparams) - {"gamma", "device"}:
            raise SetupError(
                "this loss has a TD(0) target, whose one setting is `gamma`. For n-step targets,"
                " pass the batches through TorchRL's MultiStep."
            )
        gamma = hyperparams.get("gamma", getattr(self, "gamma", None))
        self.gamma = real_number("gamma", gamma, 0, 1)

    def _target(
        self,
        steps: GroupSteps,
        batch: TensorDictBase,
        next_value: Tensor,
        stops: Tensor | None = None,
        gap: Tensor | float = 0.0,
    ) -> tuple[Tensor, Tensor | None]:
        """Each agent's target, and whether it counts (None if all do), as `[*batch, n_agents]`.

        Where the dead are paid, a sum of rewards goes on until a step that `stops`. It adds each
        step's `gap`, by which `next_value` exceeds the value of the action that was taken next.
        """
        following = batch.get("next")
        valued = steps.valued(batch)
        outcome = steps.outcome(following, next_value, valued)
        acts_next = active_agents(steps.group, following)
        if acts_next is None:
            return self._discounted(batch, outcome), valued
        done = agent_flags(steps.group, following, "done")
        if steps.pays_the_dead:
            stops = torch.ones_like(done) if stops is None else spread(stops, done)
            flags = acts_next, done, stops
            return self._with_the_dead(steps.stand_ins, batch, outcome, *flags, gap), valued
        outcome = after_waiting(
            batch, steps.state_keys, outcome, acts_next, done, checks=self.checks_order
        )
        return self._discounted(batch, outcome), outcome.known

    def _with_the_dead(
        self,
        stand_ins: StandIns,
        batch: TensorDictBase,
        outcome: Outcome,
        alive: Tensor,
        done: Tensor,
        stops: Tensor,
        gap: Tensor | float,
    ) -> Tensor:
        """The targets of agents that are paid whether or not they are `alive` after the step."""
        stand_ins.compare(outcome.reward)
        if stand_ins.shares_rewards:
            outcome = outcome._replace(next_value=stand_ins.values(outcome.next_value, alive))
            return self._summed_until(
                batch, outcome, done | (stand_ins.covered(alive) & stops), gap
            )
        learned = self._summed_until(batch, outcome, done | stops, gap)
        nobody_is_dead = stand_ins.mean((~alive).float(), torch.ones_like(alive)) == 0
        summed = self._summed_until(batch, outcome, done | (nobody_is_dead & stops), gap)
        # A sum is right at once, while learned values lag behind. Unless the dead get the same lag
        # as the living, death looks better for as long as values are rising.
        lag = stand_ins.mean(learned - summed, alive)
        return torch.where(alive, learned, summed + lag)

    def _discounted(self, batch: TensorDictBase, outcome: Outcome) -> Tensor:
        future = outcome.next_value.masked_fill(outcome.terminated, 0)
        return outcome.reward.to(future.dtype) + self._discount(batch, future) * future

    def _discount(self, batch: TensorDictBase, like: Tensor) -> Tensor | float:
        steps = batch.get("steps_to_next_obs", None)
        if steps is None:
            return self.gamma
        return self.gamma ** spread(steps.reshape(batch.batch_size), like).to(like.dtype)

    def _summed_until(
        self, batch: TensorDictBase, outcome: Outcome, bootstraps: Tensor, gap: Tensor | float = 0.0
    ) -> Tensor:
        """Targets that sum discounted rewards up to a step that `bootstraps`, or a run's last."""
        target = self._discounted(batch, outcome)
        if bootstraps.all():
            return target
        goes_on = ~bootstraps & spread(continued(batch, self._steps.state_keys), bootstraps)
        discount = self._discount(batch, target)
        terms = torch.where(goes_on, outcome.reward.to(target.dtype) + discount * gap, target)
        carry = discount * goes_on.to(target.dtype)
        time = batch.ndim - 1
        return scan_backward(terms.movedim(time, 0), carry.movedim(time, 0)).movedim(0, time)

    def _value_loss(
        self, batch: TensorDictBase, values: list[Tensor], target: Tensor, counted: Tensor | None
    ) -> Tensor:
        """The summed losses of some estimates of `target`. It writes `"td_error"` into `batch`."""
        if counted is not None:
            # Before the distance, whose gradient would carry a NaN through a later `where`.
            target, *values = (torch.where(counted, value, 0) for value in (target, *values))
        error = reduce(torch.maximum, [(value.detach() - target).square() for value in values])
        error = error.reshape(*batch.batch_size, -1)
        if counted is None:
            batch.set("td_error", error.mean(-1, keepdim=True))
        else:
            acting = counted.reshape(error.shape).sum(-1, keepdim=True)
            batch.set("td_error", error.sum(-1, keepdim=True) / acting.clamp(min=1))
        first, *others = (distance_loss(value, target, self.loss_function) for value in values)
        return self._mean(batch, sum(others, first), counted)

    def _mean(self, batch: TensorDictBase, terms: Tensor, counted: Tensor | None) -> Tensor:
        """The mean of the terms that count, under a prioritised buffer's weights."""
        weights = batch.get("priority_weight", None)
        if weights is not None:
            weights = spread(weights.reshape(batch.batch_size), terms).to(terms.dtype)
        if counted is not None:
            terms = torch.where(counted, terms, 0)
            weights = counted.to(terms.dtype) if weights is None else weights * counted
        if weights is None:
            return terms.mean()
        return (terms * weights).sum() / weights.sum().clamp(min=torch.finfo(terms.dtype).tiny)
