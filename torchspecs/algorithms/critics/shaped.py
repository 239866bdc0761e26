"""A critic on the summary of a `CandidateNet` or a `GridNet`."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torchrl.data import TensorSpec

from torchspecs.algorithms.critics.base import ValueNet
from torchspecs.masks.history import Stage, mask_at
from torchspecs.networks.encoder import orthogonal
from torchspecs.networks.inputs import VectorFeatures
from torchspecs.networks.mlp import mlp
from torchspecs.networks.per_agent import PerAgentNetwork
from torchspecs.networks.shaped.base import ShapedNet, require_inputs, shaped_net, summary_of
from torchspecs.policy.actor import Actor
from torchspecs.spec.batch import Batch, Key


class _Value(nn.Module):
    def __init__(self, trunk: ShapedNet, head: nn.Module | None = None) -> None:
        super().__init__()
        self.trunk = trunk
        self.in_keys = trunk.in_keys
        self.head = head or orthogonal(nn.Linear(trunk.hidden[-1], 1), 1.0)

    def forward(
        self, *inputs: Tensor, mask: Tensor | None = None, _raw: Sequence[Tensor] | None = None
    ) -> Tensor:
        return self.head(summary_of(self.trunk, *inputs, mask=mask, _raw=_raw))


class ShapedCritic(ValueNet):
    """Like the actor's net, or around the user's `own`. With a `state`, even empty, it is central.

    It reads the env's own mask: the stored one may depend on the action, and "next" has no hook's.
    """

    def __init__(
        self,
        actor: Actor,
        own: ShapedNet | None = None,
        state: Mapping[Key, TensorSpec] | None = None,
    ) -> None:
        spec = actor.spec
        group = actor.group
        like = own or actor.net.shaped
        assert like is not None
        require_inputs(like, spec, group)
        has_mask = group.mask_key in actor.narrowing.env_keys and not actor.unmasked
        mask_keys = [group.mask_key] if like.reads_mask and has_mask else []
        super().__init__([*like.in_keys, *(state or ()), *mask_keys])
        self._group = group
        self._observed = like.in_keys
        self._state_keys = list(state or ())
        self._reads_mask = bool(mask_keys)
        self.normalizer = actor.net.normalizer

        def trunk() -> ShapedNet:
            return own or shaped_net(type(like), spec, group, like.layout, like.hidden, acts=False)

        self.team: nn.Module | None = None
        self.state = VectorFeatures(state or {})
        self.net: nn.Module
        if state is not None:
            agents = math.prod(group.agent_shape)
            self.net = _Value(trunk(), nn.Identity())
            self.team = mlp(agents * like.hidden[-1] + self.state.size, like.hidden[-1:], agents, 1)
        elif actor.net.per_agent and own is None:
            self.net = PerAgentNetwork(spec, group, lambda: _Value(trunk()))
        else:
            self.net = _Value(trunk())
        self.to(next(like.parameters()))

    @property
    def scores_rows(self) -> bool:
        return self.team is None and isinstance(self.net, _Value) and not self._reads_mask

    @property
    def is_central(self) -> bool:
        return self.team is not None

    def forward(self, states: Batch) -> Tensor:
        group = self._group
        mask = mask_at(group, states, Stage.GIVEN) if self._reads_mask else None
        raw = [states[key] for key in self._observed]
        output: Tensor = self.net(*self._normalised(states, self._observed), mask=mask, _raw=raw)
        if self.team is None:
            return output.squeeze(-1)
        features = [output.flatten(len(states.batch_size))]
        if self._state_keys:
            features.append(self.state(*self._normalised(states, self._state_keys)))
        value: Tensor = self.team(torch.cat(features, -1))
        return value.reshape(group.leading_shape(states))

    def _normalised(self, states: Batch, keys: Sequence[Key]) -> list[Tensor]:
        values = [states[key] for key in keys]
        return values if self.normalizer is None else self.normalizer.each(keys, values)
