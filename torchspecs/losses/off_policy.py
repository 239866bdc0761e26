"""What the off-policy losses share: reading a batch, targets, and the mean over acting agents."""

from functools import reduce
from typing import Any, TypeVar

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule, ValueEstimators, distance_loss

from torchspecs._arguments import real_number
from torchspecs._compat.torch import is_eager
from torchspecs.actions.groups import as_path
from torchspecs.actions.limits import LIMITS, Limits, all_allowed
from torchspecs.errors import SetupError, unknown_name
from torchspecs.losses.advantage import active_agents, agent_flags, agent_rewards, by_agent
from torchspecs.losses.sequences import Outcome, after_waiting, continued, spread
from torchspecs.masking.legality import check_stored_actions
from torchspecs.policies.actor import Actor
from torchspecs.policies.base import PolicyBase, actor_of

Module = TypeVar("Module", bound=nn.Module)

_DISTANCES = ("l1", "l2", "smooth_l1")


def materialise(actor: Actor, module: nn.Module, *arguments: Any) -> None:
    """Give lazy layers their shapes, without which they cannot be copied for a target."""
    if any(nn.parameter.is_lazy(weight) for weight in module.parameters()):
        with torch.no_grad():
            module(actor.env.observation_spec.zero(), *arguments)


def moved_to_policy(actor: Actor, module: Module) -> Module:
    """Move a default critic or mixer to the device and dtype of the policy's net."""
    weight = next(actor.net.parameters(), None)
    return module.to(actor.env.device) if weight is None else module.to(weight)


class OffPolicyLoss(LossModule):
    """A one-step temporal-difference loss for one group.

    TorchRL's own losses rerun the whole policy on stored steps, multiply forbidden values by zero
    and know nothing of waiting agents. These keep their interface: parameter names, target
    updaters, `"td_error"` out, and `"priority_weight"` and `"steps_to_next_obs"` in.

    Attributes:
        checks_order: Whether a batch in which many moves lack the agent's next turn is an error.
    """

    checks_order = True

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
        observed = list(actor.env.observation_spec.keys(True, True))
        # A hook narrows the limits after "next" was written, so those may differ between steps.
        keys, varying = observed + actor.memory_keys, {"is_init", *LIMITS}
        self._state_keys = [key for key in keys if as_path(key)[-1] not in varying]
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

    def _states(self, batch: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """Copies of the states acted on and of those reached, for nets and hooks to write into."""
        if not isinstance(batch, TensorDictBase) or batch.get("next", None) is None:
            raise SetupError(
                'the batch has no "next" entry. Pass steps as a rollout or a collector gives them.'
            )
        if not batch.ndim:
            raise SetupError("the batch is a single step; give it an axis: batch.unsqueeze(0).")
        now, following = batch.copy(), batch.get("next").copy()
        if self._actor.memory_keys:
            # Recurrent modules start again from the stored state wherever "is_init" is set.
            starts = ~continued(batch, self._state_keys).roll(1, -1).unsqueeze(-1)
            now.set("is_init", starts)
            following.set("is_init", starts)
        return now, following

    def _live(self, batch: TensorDictBase) -> Tensor | None:
        """The agents still in the episode, as `[*batch, n_agents]`; None if agents end together."""
        group = self._group
        if not group.prefix:
            return None
        before, after = (td.get(group.key("done"), None) for td in (batch, batch.get("next")))
        if before is None or after is None:
            return None
        # Game engines raise the flag for one step, on which the agent starts its next episode.
        return ~by_agent(group, batch, before & after)

    def _acting(self, batch: TensorDictBase) -> Tensor | None:
        """The agents that acted, as `[*batch, n_agents]`; None if everyone did."""
        group, unpadded = self._group, batch.get(("collector", "mask"), None)
        flags = [active_agents(group, batch), self._live(batch)]
        flags.append(None if unpadded is None else by_agent(group, batch, unpadded))
        given = [flag for flag in flags if flag is not None]
        return reduce(torch.logical_and, given) if given else None

    def _stored(self, batch: TensorDictBase, acting: Tensor | None) -> tuple[Tensor, Limits]:
        """The stored choices and limits. An agent that did not act gets the first choice."""
        group = self._group
        limits, choices = self._actor.stored_limits(batch), group.read_actions(batch).discrete
        if self._actor.validate and is_eager():
            mask = all_allowed(group, batch) if limits.mask is None else limits.mask
            check_stored_actions(group, mask, choices, acting)
        return (choices if acting is None else choices * acting.unsqueeze(-1)), limits

    def _step_outcome(
        self, following: TensorDictBase, next_value: Tensor, acting: Tensor | None
    ) -> Outcome:
        group = self._group
        for name in ("reward", "terminated"):
            if following.get(group.key(name), None) is None and following.get(name, None) is None:
                raise SetupError(
                    f'the batch has no {name!r} under "next". Keep that entry in transforms and'
                    " buffers that select keys."
                )
        terminated = agent_flags(group, following, "terminated")
        known = torch.ones_like(terminated) if acting is None else acting
        return Outcome(agent_rewards(group, following), terminated, next_value, known)

    def _target(
        self, batch: TensorDictBase, next_value: Tensor, acting: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Each agent's target, and whether it counts (None if all do), as `[*batch, n_agents]`."""
        group, following = self._group, batch.get("next")
        outcome = self._step_outcome(following, next_value, acting)
        acts_next = active_agents(group, following)
        if acts_next is None:
            return self._discounted(batch, outcome), acting
        done = agent_flags(group, following, "done")
        outcome = after_waiting(
            batch, self._state_keys, outcome, acts_next, done, checks=self.checks_order
        )
        return self._discounted(batch, outcome), outcome.known

    def _discounted(self, batch: TensorDictBase, outcome: Outcome) -> Tensor:
        future = outcome.next_value.masked_fill(outcome.terminated, 0)
        steps = batch.get("steps_to_next_obs", None)
        if steps is None:
            return outcome.reward.to(future.dtype) + self.gamma * future
        steps = spread(steps.reshape(batch.batch_size), future).to(future.dtype)
        return outcome.reward.to(future.dtype) + self.gamma**steps * future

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
