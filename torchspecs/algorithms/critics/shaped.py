"""A critic on the summary of a `CandidateNet` or a `GridNet`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from torchspecs.masks.history import Stage, rewound
from torchspecs.networks.encoder import orthogonal
from torchspecs.networks.inputs import VectorFeatures
from torchspecs.networks.mlp import mlp
from torchspecs.networks.per_agent import PerAgentNetwork
from torchspecs.networks.shaped.base import ShapedNet, require_inputs, shaped_net, summary_of
from torchspecs.policy.actor import Actor


class _Value(nn.Module):
    def __init__(self, trunk: ShapedNet, head: nn.Module | None = None) -> None:
        super().__init__()
        self.trunk, self.in_keys = trunk, trunk.in_keys
        self.head = head or orthogonal(nn.Linear(trunk.hidden[-1], 1), 1.0)

    def forward(self, *inputs: Tensor, **seen: Any) -> Tensor:
        return self.head(summary_of(self.trunk, *inputs, **seen))


class ShapedCritic(TensorDictModuleBase):
    """Like the actor's net, or around the user's `own`. With a `state`, even empty, it is central.

    It reads the env's own mask: the stored one may depend on the action, and "next" has no hook's.
    """

    def __init__(
        self,
        actor: Actor,
        own: ShapedNet | None = None,
        state: Mapping[NestedKey, Any] | None = None,
    ) -> None:
        super().__init__()
        spec, like, self._group = actor.spec, own or actor.net.shaped, actor.group
        assert like is not None
        require_inputs(like, spec, actor.group)
        group, self.normalizer = actor.group, actor.net.normalizer

        def trunk() -> ShapedNet:
            return own or shaped_net(type(like), spec, group, like.layout, like.hidden, acts=False)

        self.team: nn.Module | None = None
        self.state, self._state_keys = VectorFeatures(state or {}), list(state or ())
        if state is not None:
            agents = torch.Size(group.agent_shape).numel()
            self.net: nn.Module = _Value(trunk(), nn.Identity())
            self.team = mlp(agents * like.hidden[-1] + self.state.size, like.hidden[-1:], agents, 1)
        elif actor.net.per_agent and own is None:
            self.net = PerAgentNetwork(spec, group, lambda: _Value(trunk()))
        else:
            self.net = _Value(trunk())
        has_mask = group.mask_key in actor.narrowing.env_keys and not actor.unmasked
        self._observed, self._reads_mask = like.in_keys, like.reads_mask and has_mask
        self.in_keys = [*like.in_keys, *self._state_keys, *[group.mask_key] * self._reads_mask]
        self.out_keys = [group.key("state_value")]
        self.to(next(like.parameters()))

    @property
    def scores_rows(self) -> bool:
        """Whether `on_rows` works: an agent's value follows from its own observations alone."""
        return self.team is None and isinstance(self.net, _Value) and not self._reads_mask

    def on_rows(self, inputs: Sequence[Tensor]) -> Tensor:
        """The values of some agents alone, from one `[rows, ...]` tensor per key of `in_keys`."""
        seen = self.normalizer.each(self._observed, inputs) if self.normalizer else inputs
        return self.net(*seen, _raw=inputs)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        group, mask = self._group, None
        seen = self.normalizer(tensordict) if self.normalizer else tensordict
        if self._reads_mask:
            stored = tensordict.get(group.mask_key).bool()
            mask = rewound(group, tensordict, group.mask_key, stored, Stage.STATE)[0]
        raw = [tensordict.get(key) for key in self._observed]
        value = self.net(*map(seen.get, self._observed), mask=mask, _raw=raw)
        if self.team is not None:
            parts = [value.flatten(tensordict.ndim)]
            parts += [self.state(*map(seen.get, self._state_keys))] if self._state_keys else []
            value = self.team(torch.cat(parts, -1)).reshape(*group.leading_shape(tensordict), 1)
        return tensordict.set(self.out_keys[0], value)
