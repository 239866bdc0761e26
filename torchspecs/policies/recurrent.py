"""The default recurrent network, around TorchRL's GRU and LSTM modules."""

from collections.abc import Iterable, Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, InitTracker, TensorDictPrimer
from torchrl.modules import GRUModule, LSTMModule, recurrent_mode

from torchspecs.actions.groups import Group, as_path
from torchspecs.errors import SetupError
from torchspecs.policies.group_net import output_size
from torchspecs.policies.networks import default_encoder, mlp
from torchspecs.wrappers.stack import wrap

_CELLS = {
    "gru": (GRUModule, ("recurrent_state",)),
    "lstm": (LSTMModule, ("recurrent_state_h", "recurrent_state_c")),
}
CELLS = tuple(_CELLS)


class RecurrentNetwork(TensorDictModuleBase):
    """An encoder, a GRU or LSTM of `hidden[-1]` units, and a linear head; a state for each agent.

    In TorchRL's recurrent mode, the last batch dimension is time.
    """

    def __init__(
        self, env: EnvBase, group: Group, cell: str, hidden: Sequence[int], output: str = "logits"
    ) -> None:
        super().__init__()
        module, self._state_names = _CELLS[cell]
        self.group, self.size = group, hidden[-1]
        self._observed, encoder, features = default_encoder(env, group)
        self.encoder = encoder
        self.body = nn.Sequential(*mlp(features, hidden[:-2], self.size, out_gain=1.0), nn.Tanh())
        self.cell = module(
            input_size=self.size,
            hidden_size=self.size,
            in_keys=["features", *self._state_names, "is_init"],
            out_keys=["features", *(("next", name) for name in self._state_names)],
        )
        self.head = mlp(self.size, (), output_size(group), out_gain=0.01)
        self.state_keys = [group.key(name) for name in self._state_names]
        self.in_keys = [*self._observed, *self.state_keys, "is_init"]
        self.out_keys = [group.key(output), *(("next", *as_path(key)) for key in self.state_keys)]
        self.to(env.device)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if tensordict.get("is_init", None) is None:
            raise SetupError(
                "a recurrent policy needs an env that carries its state from step to step. Build"
                " that env with ts.load_env(run_folder)."
            )
        features = self.body(self.encoder(*(tensordict.get(key) for key in self._observed)))
        leading = features.shape[:-1]
        is_init = tensordict.get("is_init").reshape(
            *tensordict.batch_size, *(1,) * len(self.group.agent_shape), 1
        )
        entries = {"features": features, "is_init": is_init.expand(*leading, 1)}
        for name, key in zip(self._state_names, self.state_keys, strict=True):
            entries[name] = tensordict.get(key)
        # TorchRL's modules want time last, after the agents.
        time, last = tensordict.ndim - 1, len(leading) - 1
        swapped = recurrent_mode() and time != last

        def swap(value: Tensor) -> Tensor:
            return value.transpose(time, last) if swapped else value

        entries = {name: swap(value) for name, value in entries.items()}
        result = self.cell(TensorDict(entries, batch_size=entries["features"].shape[:-1]))
        tensordict.set(self.out_keys[0], self.head(swap(result.get("features"))))
        for name, key in zip(self._state_names, self.out_keys[1:], strict=True):
            tensordict.set(key, swap(result.get(("next", name))))
        return tensordict


def with_memory(env: EnvBase, groups: Iterable[Group], cell: str, size: int) -> EnvBase:
    """`env`, carrying each agent's recurrent state and marking the start of episodes."""
    states = Composite(device=env.device)
    for group in groups:
        if group.prefix:
            states[group.prefix] = Composite(shape=group.agent_shape, device=env.device)
        for name in _CELLS[cell][1]:
            shape = torch.Size([*group.agent_shape, 1, size])
            states[group.key(name)] = Unbounded(shape, device=env.device)
    primer = TensorDictPrimer(states.expand(env.batch_size), expand_specs=False, reset_key="_reset")
    return wrap(wrap(env, InitTracker()), primer)
