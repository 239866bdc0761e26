"""Critics that write each agent's `"state_value"`: the default ones, and a user's own."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn

from torchspecs.algorithms.critics.shaped import ShapedCritic
from torchspecs.errors import SetupError
from torchspecs.kernels.dense import DenseNet
from torchspecs.networks.inputs import VectorFeatures
from torchspecs.networks.mlp import DefaultNetwork, default_encoder, mlp
from torchspecs.networks.normalization import state_specs
from torchspecs.networks.per_agent import PerAgentNetwork
from torchspecs.policy.actor import Actor
from torchspecs.policy.group_net import GroupNet
from torchspecs.policy.teams import teammate_specs
from torchspecs.spec.batch import as_path


class DefaultCritic(TensorDictModule):
    """Runs a network on the actor's normalised inputs."""

    def __init__(self, actor: Actor, net: Any) -> None:
        super().__init__(net, in_keys=net.in_keys, out_keys=[actor.group.key("state_value")])
        self.normalizer = actor.net.normalizer
        self.is_central = isinstance(net, _WideCritic)

    def on_arrays(self) -> DenseNet | None:
        """The network as one that takes an array per key of `in_keys`, if it is an MLP."""
        net = self.module
        if isinstance(net, PerAgentNetwork):
            return None
        has_state = self.is_central and net.state is not None
        dense = DenseNet.of(net.features if has_state else net.encoder, net.head, net, self)
        return dense and dense.normalizing(self.normalizer, self.in_keys)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self.normalizer is None:
            return super().forward(tensordict)
        (key,) = self.out_keys
        return tensordict.set(key, super().forward(self.normalizer(tensordict)).get(key))


def default_critic(
    actor: Actor, hidden: Sequence[int], *, central: bool | str
) -> TensorDictModuleBase:
    """A central one sees the whole team, and the global state unless `central` is "agents".

    It reads the actor's recurrent states in place of a memory of its own.
    """
    spec, group = actor.spec, actor.group
    memory_keys = [
        key for key in spec.observation_spec.keys(True, True) if key in actor.memory_keys
    ]
    state = state_specs(spec) if central and central != "agents" else {}
    state = {
        key: leaf for key, leaf in state.items() if key not in actor.net.in_keys or group.prefix
    }
    if central:
        state |= teammate_specs(spec, group)
    if actor.net.shaped:
        return ShapedCritic(
            actor, None, state if state or (central and group.agent_shape) else None
        )
    net: nn.Module
    if state or memory_keys or (central and group.agent_shape):
        net = _WideCritic(actor, hidden, bool(central), memory_keys, state).to(spec.device)
    elif actor.net.per_agent:
        net = PerAgentNetwork(spec, group, lambda: DefaultNetwork(spec, group, 1, hidden, 1.0))
    else:
        net = DefaultNetwork(spec, group, 1, hidden, out_gain=1.0)
    return DefaultCritic(actor, net)


class _WideCritic(nn.Module):
    state: VectorFeatures | None

    def __init__(
        self,
        actor: Actor,
        hidden: Sequence[int],
        central: bool,
        memory_keys: Sequence[NestedKey],
        state: dict[NestedKey, Any],
    ) -> None:
        super().__init__()
        spec, group = actor.spec, actor.group
        keys, self.encoder, size = default_encoder(spec, group)
        self.in_keys, self._observed = [*keys, *memory_keys, *state], len(keys)
        leading = len(group.agent_shape)
        size += sum(spec.observation_spec[key].shape[leading:].numel() for key in memory_keys)
        self._pooled = group.agent_shape if central else ()
        self.state = VectorFeatures(state) if state else None
        agents = torch.Size(self._pooled).numel()
        size = size * agents + (self.state.size if self.state else 0)
        self.head = mlp(size, hidden, agents, out_gain=1.0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "state" not in state["_modules"]:  # As in the first release's pickles.
            self.state = None

    def features(self, *inputs: Tensor) -> Tensor:
        """The input of `head`: one row per frame if it is central, and else one per agent."""
        end = len(inputs) - (len(self.state.widths) if self.state else 0)
        encoded = self.encoder(*inputs[: self._observed])
        memories = (state.flatten(encoded.ndim - 1) for state in inputs[self._observed : end])
        features = torch.cat([encoded, *memories], dim=-1).flatten(-1 - len(self._pooled))
        return torch.cat([features, self.state(*inputs[end:])], -1) if self.state else features

    def forward(self, *inputs: Tensor) -> Tensor:
        values: Tensor = self.head(self.features(*inputs))
        return values.reshape(*values.shape[:-1], *self._pooled, 1)


class OwnCritic(TensorDictModuleBase):
    """A user's critic, which gets what a policy's net would."""

    def __init__(self, actor: Actor, critic: nn.Module, *, normalize: bool) -> None:
        super().__init__()
        group = actor.group
        if not isinstance(critic, nn.Module):
            raise SetupError(f"critic is a {type(critic).__name__}; expected a torch.nn.Module.")
        self.net = GroupNet(actor.spec, group, critic, "state_value")
        if any(as_path(key)[0] == "next" for key in self.net.extra_keys):
            raise SetupError(
                "the critic writes a recurrent state, and a critic does not run while steps are"
                " collected. Let it read the policy's recurrent state as an input."
            )
        if "state_value" in getattr(critic, "out_keys", ()):  # One value for the whole team.
            self.net.output_key = "state_value"
        self.net.normalizer = actor.net.normalizer if normalize else None
        self.in_keys, self.out_keys = self.net.in_keys, [group.key("state_value")]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        value, leading = self.net.unchecked(tensordict), self.net.group.leading_shape(tensordict)
        shapes = (*leading, 1), leading, (*tensordict.batch_size, 1)
        if not isinstance(value, Tensor) or value.shape not in shapes:
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else "no tensor"
            raise SetupError(
                f"the critic gave {found}; expected shape {[*leading, 1]}: one value per agent."
            )
        value = value.reshape(value.shape + (1,) * (len(leading) + 1 - value.ndim))
        return tensordict.set(self.out_keys[0], value.expand(*leading, 1))
