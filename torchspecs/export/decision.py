"""A policy's choice for one group, in operations whose trace holds for every state.

The policy's own distributions pick their method by looking at the data, so they cannot be traced.
"""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from torchspecs.actions.dependent import NextBranchMask
from torchspecs.actions.limits import Limits, bounds_dtype, narrow
from torchspecs.export.ports import Port, Ports, next_key
from torchspecs.export.sampling import gumbel_like, truncated_normal, uniform_like
from torchspecs.policies.action_distribution import location_and_scale
from torchspecs.policies.base import PolicyBase
from torchspecs.policies.q_policy import MaskedQPolicy

# Finite, for engines that subtract logits. An allowed score is raised to _LEAST_ALLOWED at least.
FORBIDDEN, _LEAST_ALLOWED = -2e38, -1e38


class Decision:
    """Runs the hooks and the net on a batch of rows, and chooses from the result.

    Args:
        agent_shape: The agent axis to give the net and the hooks. Where rows are single agents,
            each row fills every place on it, and the first place's result is the row's.
    """

    def __init__(
        self,
        policy: PolicyBase,
        ports: Ports,
        rows: Mapping[str, Tensor],
        agent_shape: tuple[int, ...],
    ) -> None:
        self._policy, self._ports = policy, ports
        self._group = group = copy.copy(ports.group)
        group.agent_shape = agent_shape
        self._dependent = policy._dependent[group.name]
        self._td = td = ports.tensordict(rows, agent_shape)
        limits = policy._narrowing.narrowed(group, td, policy._narrowing.given(group, td))
        net = copy.copy(policy._net(group))
        net.group = group
        self._output, mask = net.forward(td, limits.mask)
        if mask is not limits.mask:
            limits = narrow(group, td, limits._replace(mask=mask), (), "hook")
        self._limits = limits

    @property
    def is_dependent(self) -> bool:
        """Whether a branch's mask follows from the choices in other branches."""
        return bool(self._dependent) or self._limits.joint is not None

    def next_state(self, port: Port) -> Tensor:
        """The new value of a recurrent state."""
        value = self._td.get(next_key(port.key))
        return self._row(value) if port.per_agent else value

    def discrete(self, *, sample: bool) -> tuple[Tensor, Tensor]:
        """The `[rows, branches]` choices, and the scores under the masks that those met."""
        branches, limits = self._group.branches, self._settled
        assert limits.mask is not None
        scores = self._output[..., : sum(branches)] if self._group.spec.is_hybrid else self._output
        by_branch, masks = _split(scores, branches), _split(limits.mask, branches)
        is_q = isinstance(self._policy, MaskedQPolicy)
        explores = None
        if sample and is_q:
            explores = uniform_like(scores[..., :1]) < self._policy.epsilon
        searched = None
        if is_q and limits.joint is not None and not self._dependent:
            searched = _best_combination(by_branch, limits.joint, explores)
        next_mask = NextBranchMask(self._group, self._td, limits, self._dependent, validate=False)
        chosen: list[Tensor] = []
        masked = []
        for branch, own in enumerate(by_branch):
            mask = next_mask(chosen) if self.is_dependent else masks[branch]
            masked.append(_masked(own, mask))
            if searched is not None:
                chosen.append(searched[branch])
            elif explores is not None:
                chosen.append(_masked(_or_noise(own, explores), mask).argmax(-1))
            elif sample:
                # Without the shift, large logits would swallow the noise.
                shifted = masked[-1] - masked[-1].amax(-1, keepdim=True)
                chosen.append(_masked(shifted + gumbel_like(own), mask).argmax(-1))
            else:
                chosen.append(masked[-1].argmax(-1))
        choices = _joined([choice.unsqueeze(-1) for choice in chosen])
        return self._row(choices), self._row(_joined(masked))

    def continuous(self, *, sample: bool) -> Tensor:
        """The `[rows, continuous_size]` values."""
        group, dtype = self._group, bounds_dtype(self._group)
        low, high = (torch.tensor(end, dtype=dtype) for end in (group.spec.low, group.spec.high))
        if self._limits.bounds is not None:
            given_low, given_high = self._limits.bounds.unbind(-1)
            empty = given_low > given_high
            low, high = torch.where(empty, low, given_low), torch.where(empty, high, given_high)
        value, scale = location_and_scale(group, self._output)
        if sample:
            value = truncated_normal(value, scale, low.float(), high.float(), uniform_like(value))
        return self._row(torch.minimum(torch.maximum(value.to(dtype), low), high))

    @cached_property
    def _settled(self) -> Limits:
        """The limits with every empty row opened."""
        mask, joint, bounds = self._limits
        assert mask is not None
        masks = _split(mask, self._group.branches)
        empty = [_is_empty(own) for own in masks]
        if joint is not None:
            joint = joint | empty[0][(..., *[None] * (len(masks) - 1))]
        return Limits(_joined([m | e for m, e in zip(masks, empty, strict=True)]), joint, bounds)

    def _row(self, value: Tensor) -> Tensor:
        for _ in self._group.agent_shape if self._ports.by_agent else ():
            value = value.select(1, 0)
        return value


def _split(value: Tensor, branches: Sequence[int]) -> Sequence[Tensor]:
    return value.split(list(branches), dim=-1) if len(branches) > 1 else [value]


def _joined(values: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(values), dim=-1) if len(values) > 1 else values[0]


def _is_empty(mask: Tensor) -> Tensor:
    return mask.float().amax(-1, keepdim=True) < 0.5


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    """Scores whose argmax is allowed, even if the allowed ones are NaN or -inf."""
    return torch.where(
        mask, torch.where(scores > _LEAST_ALLOWED, scores, _LEAST_ALLOWED), FORBIDDEN
    )


def _or_noise(scores: Tensor, explores: Tensor | None) -> Tensor:
    return scores if explores is None else torch.where(explores, uniform_like(scores), scores)


def _best_combination(
    by_branch: Sequence[Tensor], joint: Tensor, explores: Tensor | None
) -> list[Tensor]:
    """Each branch's choice in the allowed combination with the highest sum of values."""
    table = by_branch[0]
    for values in by_branch[1:]:
        table = (table.unsqueeze(-1) + values.unsqueeze(-2)).flatten(-2)
    index = _masked(_or_noise(table, explores), joint.flatten(-len(by_branch))).argmax(-1)
    choices = []
    for values in reversed(by_branch):
        rest = index.div(int(values.shape[-1]), rounding_mode="floor")
        choices.append(index - rest * int(values.shape[-1]))
        index = rest
    return choices[::-1]
