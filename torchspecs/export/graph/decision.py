"""A policy's choice for one group, in operations whose trace holds for every state.

The policy's own distributions pick their method by looking at the data, so they cannot be traced.
"""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchspecs.distributions.branch_order import choose_branches
from torchspecs.distributions.joint import choices_of, combination_log_probs, combination_values
from torchspecs.export.graph.ports import Named, Port, Ports, next_key
from torchspecs.export.graph.sampling import gumbel_like, truncated_normal, uniform_like
from torchspecs.masks.constraints import Constraints, narrow
from torchspecs.masks.dependent import NextBranchMask
from torchspecs.policy.action_distribution import location_and_scale
from torchspecs.policy.actor import Actor
from torchspecs.policy.q_policy import MaskedQPolicy
from torchspecs.spec.actions import bounds_of
from torchspecs.spec.groups import Group

# Finite, for engines that subtract logits. An allowed score is raised to _MIN_ALLOWED at least.
FORBIDDEN, _MIN_ALLOWED = -2e38, -1e38


class Decision:
    """Runs the hooks and the net on a batch of rows, and chooses from the result.

    Args:
        agent_shape: The agent axis to give the net and the hooks. Where rows are single agents,
            each row fills every place on it, and the first place's result is the row's.
    """

    def __init__(self, ports: Ports, rows: Named, agent_shape: tuple[int, ...]) -> None:
        actor, self._ports = ports.actor.for_export(agent_shape), ports
        self._group, self._td = actor.group, ports.tensordict(rows, agent_shape)
        self._limits = Fallbacks(actor, self._td)
        self._output, self.is_dependent = self._limits.output, self._limits.is_dependent
        self._choices: Tensor | None = None

    def next_state(self, port: Port) -> Tensor:
        """The new value of a recurrent state."""
        value = self._td.get(next_key(port.key))
        return self._row(value) if port.per_agent else value

    def discrete(self, *, sample: bool) -> tuple[Tensor, Tensor]:
        """The `[rows, branches]` choices, and the scores under the masks that those met."""
        branches, constraints = self._group.branches, self._limits
        scores = self._output[..., : sum(branches)] if self._group.spec.is_hybrid else self._output
        by_branch = split(scores, branches)
        explores, best = None, []
        if isinstance(policy := self._ports.policy, MaskedQPolicy):
            explores = uniform_like(scores[..., :1]) < policy.epsilon if sample else None
            if constraints.is_dependent and not self._ports.actor.dependent:
                joint = constraints.combinations()
                best = choices_of(_argmax(combination_values(by_branch), joint, explores), branches)
        elif not sample and constraints.is_dependent and not self._ports.actor.dependent:
            joint = constraints.combinations()
            best = choices_of(_argmax(combination_log_probs(by_branch, joint), joint), branches)
        masked: list[Tensor] = []

        def pick(branch: int, mask: Tensor) -> Tensor:
            masked.append(_masked(by_branch[branch], mask))
            if best:
                return best[branch]
            if explores is not None:
                return _argmax(by_branch[branch], mask, explores)
            if not sample:
                return masked[-1].argmax(-1)
            # Without the shift, large logits would swallow the noise.
            shifted = masked[-1] - masked[-1].amax(-1, keepdim=True)
            return _argmax(shifted + gumbel_like(shifted), mask)

        choices = choose_branches(branches, constraints.mask, pick).choices
        self._choices = choices
        return self._row(choices), self._row(torch.cat(masked, -1))

    def continuous(self, *, sample: bool) -> Tensor:
        """The `[rows, continuous_size]` values."""
        low, high = self._limits.bounds()
        value, scale = location_and_scale(self._group, self._output)
        if sample:
            value = truncated_normal(value, scale, low.float(), high.float(), uniform_like(value))
        return self._row(torch.minimum(torch.maximum(value.to(low.dtype), low), high))

    def no_legal_action(self) -> Tensor:
        """`[rows]`: where the limits left nothing, on the way to what `discrete` last chose."""
        return self._row(self._limits.no_legal_action(self._choices))

    def _row(self, value: Tensor) -> Tensor:
        for _ in self._group.agent_shape if self._ports.by_agent else ():
            value = value.select(1, 0)
        return value


def may_leave_nothing(actor: Actor) -> bool:
    """Whether the model holds limits of its own, so that the game cannot tell when none is left."""
    return bool(actor.hooks or actor.dependent or actor.net.takes_tensordict)


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    """Scores whose argmax is allowed, even if the allowed ones are NaN or -inf."""
    return torch.where(mask, torch.where(scores > _MIN_ALLOWED, scores, _MIN_ALLOWED), FORBIDDEN)


def _argmax(scores: Tensor, mask: Tensor, explores: Tensor | None = None) -> Tensor:
    if explores is not None:
        scores = torch.where(explores, uniform_like(scores), scores)
    return _masked(scores, mask).argmax(-1)


class Fallbacks:
    """Runs the hooks and the net on `td`, and keeps their limits from strictest to loosest.

    A graph cannot raise an error where its limits leave nothing. So the policy's hooks are dropped
    first, then the env's Joint, Dependent and Bounds rules, and last an empty game mask.

    Attributes:
        output: The net's output.
        is_dependent: Whether a branch's mask follows from the choices in other branches.
    """

    def __init__(self, actor: Actor, td: TensorDictBase) -> None:
        group, given = actor.group, actor.constraints_from_env(td)
        self._empty_as_given: list[Tensor] = []
        if given.mask is not None:
            by_branch = split(given.mask, group.branches)
            self._empty_as_given = [] if actor.idle else [_is_empty(own) for own in by_branch]
            opened = [_opened(own, actor.idle) for own in by_branch]
            given = given._replace(mask=torch.cat(opened, -1))
        self.output, self.strictest = actor.scores_and_constraints(td, given)
        self.is_dependent = bool(actor.dependent) or self.strictest.joint is not None
        first = _idled(group, self.strictest, given) if actor.idle else self.strictest
        levels = [(first, actor.dependent)]
        if actor.hooks or actor.net.takes_tensordict:
            of_env = [rule for rule in actor.dependent if rule not in actor.hooks]
            levels.append((narrow(group, td, given, (), "hook"), of_env))
        if levels[-1][1] or given.joint is not None:
            levels.append((given._replace(joint=None), []))
        self._group, self._td, self._levels = group, td, levels

    def mask(self, chosen: Sequence[Tensor]) -> Tensor:
        """The mask of branch `len(chosen)`, which is never empty."""
        each = (NextBranchMask(self._group, self._td, *level) for level in self._levels)
        return _first_not_empty([masks(chosen, strict=False) for masks in each])

    def no_legal_action(self, choices: Tensor | None) -> Tensor:
        """`[envs, n_agents]`: where the policy would raise, on its way to `choices`."""
        constraints, dependent = self._levels[0]
        empty = list(self._empty_as_given)
        if choices is not None:
            masks = NextBranchMask(self._group, self._td, constraints, dependent)
            chosen = choices.unbind(-1)
            empty += [_is_empty(masks(chosen[:k], strict=False)) for k in range(len(chosen))]
        if constraints.bounds is not None:
            low, high = constraints.bounds.unbind(-1)
            empty.append(~_is_empty(low > high))
        active = self._td.get(self._group.active_key)
        if not empty:
            return active & ~active
        return active & reduce(torch.logical_or, empty).squeeze(-1)

    def combinations(self) -> Tensor:
        """The joint mask, flattened, which is never empty."""
        full, axes = self.strictest.joint, len(self._group.branches)
        assert full is not None
        joints = [
            narrow(
                self._group, self._td, constraints._replace(joint=full | ~full), (), "hook"
            ).joint
            if constraints.joint is None
            else constraints.joint
            for constraints, _ in self._levels
        ]
        return _first_not_empty([own.flatten(-axes) for own in joints if own is not None])

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The low and the high end of each continuous dimension, which are never crossed."""
        low, high = bounds_of(self._group.spec).unbind(-1)
        for constraints, _ in reversed(self._levels):
            if constraints.bounds is not None:
                own_low, own_high = constraints.bounds.unbind(-1)
                empty = own_low > own_high
                low, high = torch.where(empty, low, own_low), torch.where(empty, high, own_high)
        return low, high


def _opened(mask: Tensor, idle: bool) -> Tensor:
    """An empty branch allows everything, or if it is `idle` action 0 alone."""
    empty = _is_empty(mask)
    return mask | (empty & (torch.arange(mask.shape[-1]) == 0) if idle else empty)


def _idled(group: Group, constraints: Constraints, given: Constraints) -> Constraints:
    """`actions.limits.idled`, whose writes in place cannot be traced."""
    mask, joint, bounds = constraints
    if mask is None or given.mask is None:
        return constraints
    by_branch = split(mask, group.branches)
    offered = split(given.mask, group.branches)
    rests = [_is_empty(own) & other[..., :1] for own, other in zip(by_branch, offered, strict=True)]
    if joint is not None:  # It leaves all branches empty, or none.
        rests = [reduce(torch.logical_and, rests)] * len(rests)
        zeros = torch.arange(math.prod(group.branches)) == 0
        joint = joint | (rests[0] & zeros).reshape(joint.shape)
    opened = [
        own | (rest & (torch.arange(size) == 0))
        for own, rest, size in zip(by_branch, rests, group.branches, strict=True)
    ]
    return Constraints(torch.cat(opened, -1), joint, bounds)


def _first_not_empty(masks: Sequence[Tensor]) -> Tensor:
    return reduce(lambda looser, own: own | (looser & _is_empty(own)), reversed(masks))


def split(value: Tensor, branches: Sequence[int]) -> Sequence[Tensor]:
    """One view per branch, with no operator where there is one branch."""
    return value.split(list(branches), dim=-1) if len(branches) > 1 else [value]


def _is_empty(mask: Tensor) -> Tensor:
    return mask.float().amax(-1, keepdim=True) < 0.5
