"""A policy's choice for one group, in operations whose trace holds for every state.

The policy's own distributions pick their method by looking at the data, so they cannot be traced.
"""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torchspecs.export.graph.fallbacks import joined, run_net, split
from torchspecs.export.graph.ports import Port, Ports, next_key
from torchspecs.export.graph.sampling import gumbel_like, truncated_normal, uniform_like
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
        self._td = ports.tensordict(rows, agent_shape)
        net = copy.copy(policy._net(group))
        net.group = group
        self._output, self._limits = run_net(policy, net, self._td)
        self.is_dependent = self._limits.is_dependent

    def next_state(self, port: Port) -> Tensor:
        """The new value of a recurrent state."""
        value = self._td.get(next_key(port.key))
        return self._row(value) if port.per_agent else value

    def discrete(self, *, sample: bool) -> tuple[Tensor, Tensor]:
        """The `[rows, branches]` choices, and the scores under the masks that those met."""
        branches, limits = self._group.branches, self._limits
        scores = self._output[..., : sum(branches)] if self._group.spec.is_hybrid else self._output
        by_branch = split(scores, branches)
        is_q = isinstance(self._policy, MaskedQPolicy)
        explores = None
        if sample and is_q:
            explores = uniform_like(scores[..., :1]) < self._policy.epsilon
        searched = None
        if is_q and limits.is_dependent and not limits.functions:
            searched = _best_combination(by_branch, limits.combinations(), explores)
        chosen: list[Tensor] = []
        masked = []
        for branch, own in enumerate(by_branch):
            mask = limits.mask(chosen)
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
        choices = joined([choice.unsqueeze(-1) for choice in chosen])
        return self._row(choices), self._row(joined(masked))

    def continuous(self, *, sample: bool) -> Tensor:
        """The `[rows, continuous_size]` values."""
        low, high = self._limits.bounds()
        value, scale = location_and_scale(self._group, self._output)
        if sample:
            value = truncated_normal(value, scale, low.float(), high.float(), uniform_like(value))
        return self._row(torch.minimum(torch.maximum(value.to(low.dtype), low), high))

    def _row(self, value: Tensor) -> Tensor:
        for _ in self._group.agent_shape if self._ports.by_agent else ():
            value = value.select(1, 0)
        return value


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
    index = _masked(_or_noise(table, explores), joint).argmax(-1)
    choices = []
    for values in reversed(by_branch):
        rest = index.div(int(values.shape[-1]), rounding_mode="floor")
        choices.append(index - rest * int(values.shape[-1]))
        index = rest
    return choices[::-1]
