"""PPO's critics: the default ones, and a user's own."""

import math
from collections.abc import Mapping, Sequence

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import TensorSpec

from torchspecs.algorithms.critics.base import ValueNet
from torchspecs.algorithms.critics.shaped import ShapedCritic
from torchspecs.errors import SetupError
from torchspecs.kernels.layers import run_layers
from torchspecs.networks.inputs import VectorFeatures
from torchspecs.networks.mlp import DefaultNetwork, default_encoder, mlp
from torchspecs.networks.normalization import state_specs
from torchspecs.networks.per_agent import PerAgentNetwork
from torchspecs.networks.shaped.base import ShapedNet
from torchspecs.policy.actor import Actor
from torchspecs.policy.group_net import group_net
from torchspecs.policy.teams import teammate_specs
from torchspecs.spec.batch import Batch, Key, as_path


def default_critic(actor: Actor, hidden: Sequence[int], *, central: bool | str) -> ValueNet:
    """A central one sees the whole team, and the global state unless `central` is "agents".

    It reads the actor's recurrent states in place of a memory of its own.
    """
    spec = actor.spec
    group = actor.group
    observed = spec.observation_spec.keys(True, True)
    memory_keys = [key for key in observed if key in actor.memory_keys]
    state: dict[Key, TensorSpec] = {}
    if central and central != "agents":
        state = state_specs(spec)
    if not group.prefix:  # A lone agent may already observe the state.
        state = {key: leaf for key, leaf in state.items() if key not in actor.net.in_keys}
    if central:
        state |= teammate_specs(spec, group)
    sees_others = bool(state or (central and group.agent_shape))
    if actor.net.shaped:
        return ShapedCritic(actor, None, state if sees_others else None)
    net: DefaultNetwork | PerAgentNetwork | _WideCritic
    if sees_others or memory_keys:
        net = _WideCritic(actor, hidden, bool(central), memory_keys, state).to(spec.device)
    elif actor.net.per_agent:
        net = PerAgentNetwork(spec, group, lambda: DefaultNetwork(spec, group, 1, hidden, 1.0))
    else:
        net = DefaultNetwork(spec, group, 1, hidden, out_gain=1.0)
    return DefaultCritic(actor, net)


def own_critic(actor: Actor, own: nn.Module, *, central: bool | str, normalize: bool) -> ValueNet:
    """The critic around a module that the user has passed to `train`."""
    if central and not isinstance(own, TensorDictModuleBase):
        raise SetupError(
            "`central_critic` picks the default critic, and `critic` replaces it. Name your"
            " critic's inputs, as in TensorDictModule(critic, ['state'], ['state_value'])."
        )
    if isinstance(own, ShapedNet):
        return ShapedCritic(actor, own)
    return OwnCritic(actor, own, normalize=normalize)


class DefaultCritic(ValueNet):
    """Runs one of our networks, which takes one tensor per key, on normalised inputs."""

    def __init__(self, actor: Actor, net: "DefaultNetwork | PerAgentNetwork | _WideCritic") -> None:
        super().__init__(net.in_keys)
        self.module = net
        self.normalizer = actor.net.normalizer

    @property
    def scores_rows(self) -> bool:
        return isinstance(self.module, DefaultNetwork)

    @property
    def is_central(self) -> bool:
        return isinstance(self.module, _WideCritic) and self.module.is_central

    def forward(self, states: Batch) -> Tensor:
        inputs = [states[key] for key in self.in_keys]
        if self.normalizer is not None:
            inputs = self.normalizer.each(self.in_keys, inputs)
        value: Tensor = self.module(*inputs)
        return value.squeeze(-1)


class _WideCritic(nn.Module):
    """An MLP on more than an agent observes: its memory, or its team and the global state."""

    state: VectorFeatures | None

    def __init__(
        self,
        actor: Actor,
        hidden: Sequence[int],
        central: bool,
        memory_keys: Sequence[Key],
        state: Mapping[Key, TensorSpec],
    ) -> None:
        super().__init__()
        spec = actor.spec
        group = actor.group
        keys, self.encoder, size = default_encoder(spec, group)
        self.in_keys = [*keys, *memory_keys, *state]
        self._observed = len(keys)
        for key in memory_keys:
            size += math.prod(spec.observation_spec[key].shape[len(group.agent_shape) :])
        # The agent axes whose features are laid side by side.
        self._pooled = group.agent_shape if central else ()
        self.state = VectorFeatures(state) if state else None
        agents = math.prod(self._pooled)
        size = size * agents + (self.state.size if self.state else 0)
        self.head = mlp(size, hidden, agents, out_gain=1.0)

    @property
    def is_central(self) -> bool:
        return bool(self._pooled)

    def forward(self, *inputs: Tensor) -> Tensor:
        """`[*batch, *agents, 1]`, from one tensor per key of `in_keys`."""
        end = len(inputs) - (len(self.state.widths) if self.state else 0)
        encoded = self.encoder(*inputs[: self._observed])
        memories = [memory.flatten(encoded.ndim - 1) for memory in inputs[self._observed : end]]
        features = torch.cat([encoded, *memories], -1).flatten(-1 - len(self._pooled))
        if self.state:
            features = torch.cat([features, self.state(*inputs[end:])], -1)
        values = run_layers(self.head, features)
        return values.reshape(*values.shape[:-1], *self._pooled, 1)


class OwnCritic(ValueNet):
    """A user's critic, which gets what a policy's net would."""

    def __init__(self, actor: Actor, critic: nn.Module, *, normalize: bool) -> None:
        if not isinstance(critic, nn.Module):
            raise SetupError(f"critic is a {type(critic).__name__}; expected a torch.nn.Module.")
        net = group_net(actor.spec, actor.group, critic, "state_value")
        if any(as_path(key)[0] == "next" for key in net.extra_keys):
            raise SetupError(
                "the critic writes a recurrent state, and a critic does not run while steps are"
                " collected. Let it read the policy's recurrent state as an input."
            )
        if "state_value" in getattr(critic, "out_keys", ()):  # One value for the whole team.
            net.output_key = "state_value"
        net.normalizer = actor.net.normalizer if normalize else None
        super().__init__(net.in_keys)
        self.net = net

    def forward(self, states: Batch) -> Tensor:
        value = self.net.unchecked(states.copy())
        leading = self.net.group.leading_shape(states)
        shapes = [(*leading, 1), leading, (*states.batch_size, 1)]
        if not isinstance(value, Tensor) or value.shape not in shapes:
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else "no tensor"
            raise SetupError(
                f"the critic gave {found}; expected shape {[*leading, 1]}: one value per agent."
            )
        value = value.reshape(value.shape + (1,) * (len(leading) + 1 - value.ndim))
        return value.squeeze(-1).expand(leading)
