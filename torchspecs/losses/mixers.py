"""QMIX mixers: from `[*batch, n_agents, 1]` agent values to the team's `[*batch, 1]` value."""

import math

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase
from torchrl.modules import QMixer

from torchspecs.actions.groups import Group
from torchspecs.errors import SetupError
from torchspecs.networks.mlp import default_encoder

_EMBEDDING = 32


class DefaultMixing(nn.Module):
    """TorchRL's QMIX mixer, on the env's root "state" or else on what the acting agents observe."""

    def __init__(self, env: EnvBase, group: Group) -> None:
        super().__init__()
        (agents,) = group.agent_shape
        self.encoder: nn.Module | None = None
        if "state" in env.observation_spec.keys(True, True):
            size = math.prod(env.observation_spec["state"].shape[len(env.batch_size) :])
        else:
            self._keys, self.encoder, each = default_encoder(env, group)
            size = agents * each
        self.mixer = QMixer((size,), _EMBEDDING, agents, env.device)

    def forward(self, td: TensorDictBase, values: Tensor, acting: Tensor) -> Tensor:
        if self.encoder is None:
            state = td.get("state").to(values.dtype)
        else:
            features = self.encoder(*(td.get(key) for key in self._keys))
            state = torch.where(acting.unsqueeze(-1), features, 0)
        return self.mixer(values.contiguous(), state.reshape(*td.batch_size, -1).contiguous())


class GivenMixing(nn.Module):
    """A user's mixer: a tensordict module, or a module of the values and the raw state."""

    def __init__(self, env: EnvBase, group: Group, mixer: nn.Module) -> None:
        super().__init__()
        if not isinstance(mixer, nn.Module):
            raise SetupError(f"mixer is a {type(mixer).__name__}; expected a torch.nn.Module.")
        self.mixer, self._value_key = mixer, group.key("chosen_action_value")
        self._state_keys: list[NestedKey] = []
        if isinstance(mixer, TensorDictModuleBase):
            if self._value_key not in mixer.in_keys or "chosen_action_value" not in mixer.out_keys:
                raise SetupError(
                    f"the mixer reads {mixer.in_keys} and writes {mixer.out_keys}; expected it to"
                    f" read {self._value_key!r} and write 'chosen_action_value'."
                )
        elif getattr(mixer, "needs_state", True):
            leaves = set(env.observation_spec.keys(True, True))
            self._state_keys = [k for k in ("state", group.key("observation")) if k in leaves][:1]
            if not self._state_keys:
                raise SetupError(
                    f"the env has neither 'state' nor {group.key('observation')!r} for the mixer."
                    " Wrap it in a TensorDictModule, which names the keys it reads."
                )

    def forward(self, td: TensorDictBase, values: Tensor, acting: Tensor) -> Tensor:
        if isinstance(self.mixer, TensorDictModuleBase):
            td = td.copy().set(self._value_key, values.contiguous())
            mixed = self.mixer(td).get("chosen_action_value")
        else:
            states = (td.get(key).contiguous() for key in self._state_keys)
            mixed = self.mixer(values.contiguous(), *states)
        if mixed.shape != (*td.batch_size, 1):
            raise SetupError(
                f"the mixer gave shape {list(mixed.shape)}; expected {[*td.batch_size, 1]}: one"
                " value per team."
            )
        return mixed
