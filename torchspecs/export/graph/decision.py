"""A policy's choice for one group, in operations whose trace holds for every state.

The policy's own distributions pick their method by looking at the data, so they cannot be traced.
"""

import torch
from torch import Tensor

from torchspecs.actions.walk import best_combination, walk
from torchspecs.export.graph.fallbacks import Fallbacks, split
from torchspecs.export.graph.ports import Named, Port, Ports, next_key
from torchspecs.export.graph.sampling import gumbel_like, truncated_normal, uniform_like
from torchspecs.policies.action_distribution import location_and_scale
from torchspecs.policies.q_policy import MaskedQPolicy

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

    def next_state(self, port: Port) -> Tensor:
        """The new value of a recurrent state."""
        value = self._td.get(next_key(port.key))
        return self._row(value) if port.per_agent else value

    def discrete(self, *, sample: bool) -> tuple[Tensor, Tensor]:
        """The `[rows, branches]` choices, and the scores under the masks that those met."""
        branches, limits = self._group.branches, self._limits
        scores = self._output[..., : sum(branches)] if self._group.spec.is_hybrid else self._output
        by_branch = split(scores, branches)
        explores, best = None, []
        if isinstance(policy := self._ports.policy, MaskedQPolicy):
            explores = uniform_like(scores[..., :1]) < policy.epsilon if sample else None
            if limits.is_dependent and not self._ports.actor.dependent:
                joint = limits.combinations()
                best = best_combination(by_branch, lambda table: _argmax(table, joint, explores))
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

        choices = walk(branches, limits.mask, pick).choices
        return self._row(choices), self._row(torch.cat(masked, -1))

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
    return torch.where(mask, torch.where(scores > _MIN_ALLOWED, scores, _MIN_ALLOWED), FORBIDDEN)


def _argmax(scores: Tensor, mask: Tensor, explores: Tensor | None = None) -> Tensor:
    if explores is not None:
        scores = torch.where(explores, uniform_like(scores), scores)
    return _masked(scores, mask).argmax(-1)
