"""Default state-value networks."""

from collections.abc import Sequence

import torch
from tensordict import NestedKey
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.envs import EnvBase

from torchspecs.actions.groups import Group
from torchspecs.networks.mlp import DefaultNetwork, default_encoder, mlp
from torchspecs.policies.actor import Actor


def state_critic(actor: Actor, hidden: Sequence[int], *, central: bool) -> TensorDictModule:
    """A module that writes each agent's `"state_value"`.

    A central one sees the whole group. It reads the actor's recurrent states in place of a memory
    of its own.
    """
    env, group = actor.env, actor.group
    memory_keys = [key for key in env.observation_spec.keys(True, True) if key in actor.memory_keys]
    net: DefaultNetwork | _WideCritic
    if memory_keys or (central and group.agent_shape):
        net = _WideCritic(env, group, hidden, central, memory_keys).to(env.device)
    else:
        net = DefaultNetwork(env, group, 1, hidden, out_gain=1.0)
    return TensorDictModule(net, in_keys=net.in_keys, out_keys=[group.key("state_value")])


class _WideCritic(nn.Module):
    def __init__(
        self,
        env: EnvBase,
        group: Group,
        hidden: Sequence[int],
        central: bool,
        memory_keys: Sequence[NestedKey],
    ) -> None:
        super().__init__()
        keys, self.encoder, size = default_encoder(env, group)
        self.in_keys, self._observed = [*keys, *memory_keys], len(keys)
        leading = len(env.batch_size) + len(group.agent_shape)
        size += sum(env.observation_spec[key].shape[leading:].numel() for key in memory_keys)
        self._pooled = group.agent_shape if central else ()
        agents = torch.Size(self._pooled).numel()
        self.head = mlp(size * agents, hidden, agents, out_gain=1.0)

    def forward(self, *inputs: Tensor) -> Tensor:
        encoded = self.encoder(*inputs[: self._observed])
        memories = (state.flatten(encoded.ndim - 1) for state in inputs[self._observed :])
        features = torch.cat([encoded, *memories], dim=-1)
        values: Tensor = self.head(features.flatten(-1 - len(self._pooled)))
        return values.reshape(*encoded.shape[:-1], 1)
