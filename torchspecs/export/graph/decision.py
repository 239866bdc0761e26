"""The actor's choice for a batch of rows, as an exported model makes it.

The hooks, the net and the choice among the branches are the actor's own. Two things differ, since
ONNX can neither raise an error nor invert a normal's distribution function: an empty row falls back
on looser constraints, and a continuous action is drawn by `truncated_normal`.
"""

import torch
from torch import Tensor

from torchspecs.distributions.branch_order import Path
from torchspecs.distributions.dependent import DependentCategorical
from torchspecs.export.graph.fallbacks import Fallbacks
from torchspecs.export.graph.ports import Named, Port, Ports
from torchspecs.export.graph.sampling import truncated_normal, uniform_like
from torchspecs.policy.action_distribution import ActionDistribution, location_and_scale
from torchspecs.policy.choice import best_choices
from torchspecs.policy.q_actor import QActor
from torchspecs.spec.batch import next_key

# Finite, for engines that subtract logits. An allowed score is raised to _MIN_ALLOWED at least.
FORBIDDEN = -2e38
_MIN_ALLOWED = -1e38


class Decision:
    """Runs the hooks and the net on a batch of rows, and chooses from the result.

    Args:
        agent_shape: The agent axis to give the net and the hooks. Where rows are single agents,
            each row fills every place on it, and the first place's result is the row's.

    Attributes:
        is_dependent: Whether a branch's mask follows from the choices in other branches.
    """

    def __init__(self, ports: Ports, rows: Named, agent_shape: tuple[int, ...]) -> None:
        self._actor = ports.actor.for_export(agent_shape)
        self._agent_axes = len(agent_shape) if ports.by_agent else 0
        self._state = ports.state_of(rows, agent_shape)
        self._fallbacks = Fallbacks(self._actor, self._state)
        self._choices: Tensor | None = None
        self.is_dependent = bool(self._fallbacks.strictest)

    def next_memory(self, port: Port) -> Tensor:
        """The new value of a recurrent state."""
        value = self._state[next_key(port.key)]
        return self._row(value) if port.per_agent else value

    def discrete(self, *, sample: bool) -> tuple[Tensor, Tensor]:
        """The `[rows, branches]` choices, and the scores under the masks that those met."""
        scores = self._fallbacks.scores
        scores = torch.where(scores > _MIN_ALLOWED, scores, _MIN_ALLOWED)  # NaN too.
        choices, mask = self._choose(scores, sample=sample)
        self._choices = choices
        logits = torch.where(mask, scores[..., : self._actor.group.spec.mask_size], FORBIDDEN)
        return self._row(choices), self._row(logits)

    def _choose(self, scores: Tensor, *, sample: bool) -> Path:
        actor = self._actor
        masks = self._fallbacks.branch_masks()
        if isinstance(actor, QActor):
            explores = uniform_like(scores[..., :1]) < actor.epsilon() if sample else None
            return best_choices(scores, actor.group.branches, masks.constraints, masks, explores)
        both = ActionDistribution(actor.group, scores, masks.constraints, masks, validate=False)
        assert isinstance(both.discrete, DependentCategorical)  # These masks are always walked.
        return both.discrete.take(greedy=not sample)

    def continuous(self, *, sample: bool) -> Tensor:
        """The `[rows, continuous_size]` values."""
        low, high = self._fallbacks.bounds()
        value, scale = location_and_scale(self._actor.group, self._fallbacks.scores)
        if sample:
            value = truncated_normal(value, scale, low.float(), high.float(), uniform_like(value))
        return self._row(torch.minimum(torch.maximum(value.to(low.dtype), low), high))

    def no_legal_action(self) -> Tensor:
        """`[rows]`: where nothing was allowed, on the way to what `discrete` last chose."""
        return self._row(self._fallbacks.no_legal_action(self._choices))

    def _row(self, value: Tensor) -> Tensor:
        for _ in range(self._agent_axes):
            value = value.select(1, 0)
        return value
