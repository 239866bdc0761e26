"""The default recurrent network, around TorchRL's GRU and LSTM modules."""

from collections.abc import Iterable, Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, InitTracker, TensorDictPrimer
from torchrl.modules import GRUModule, LSTMModule, recurrent_mode, set_recurrent_mode

from torchspecs.actions.groups import Group, as_path
from torchspecs.envs.wrapped import wrap
from torchspecs.errors import SetupError
from torchspecs.networks.mlp import default_encoder, mlp, output_size

_CELLS = {
    "gru": (GRUModule, ("recurrent_state",)),
    "lstm": (LSTMModule, ("recurrent_state_h", "recurrent_state_c")),
}
CELLS = tuple(_CELLS)


class RecurrentNetwork(TensorDictModuleBase):
    """An encoder, a GRU or LSTM of `hidden[-1]` units, and a linear head; one state per agent.

    In TorchRL's recurrent mode, the last batch dimension is time.
    """

    def __init__(
        self, env: EnvBase, group: Group, cell: str, hidden: Sequence[int], output: str = "logits"
    ) -> None:
        super().__init__()
        module, self._state_names = _CELLS[cell]
        self.group, self.size = group, hidden[-1]
        self._observed, self.encoder, features = default_encoder(env, group)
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
        inputs = TensorDict(features=features, batch_size=features.shape[:-1])
        inputs.set("is_init", self._starts(tensordict).expand(*inputs.batch_size, 1))
        for name, key in zip(self._state_names, self.state_keys, strict=True):
            inputs.set(name, tensordict.get(key))
        acts, time = tensordict.get(self.group.active_key, None), tensordict.ndim - 1
        if not recurrent_mode():
            result = self._step(inputs, acts)
        elif acts is None:
            # TorchRL's modules want time last, after the agents.
            result = self.cell(inputs.transpose(time, -1).copy()).transpose(time, -1)
        else:
            result = self._step_by_step(inputs, acts, time)
        tensordict.set(self.out_keys[0], self.head(result.get("features")))
        for name, key in zip(self._state_names, self.out_keys[1:], strict=True):
            tensordict.set(key, result.get(("next", name)))
        return tensordict

    def _starts(self, td: TensorDictBase) -> Tensor:
        """The agents whose state resets: the env was reset, or their own episode just ended."""
        starts = td.get("is_init").reshape(*td.batch_size, *(1,) * len(self.group.agent_shape), 1)
        ended = td.get(self.group.key("done"), None) if self.group.prefix else None
        return starts if ended is None else starts | ended

    def _step(self, inputs: TensorDictBase, acts: Tensor | None) -> TensorDictBase:
        """One step. An inactive agent keeps its state, as it does in a game engine."""
        result = self.cell(inputs.copy())
        if acts is not None:
            for name in self._state_names:
                kept = inputs.get(name).masked_fill(inputs.get("is_init").unsqueeze(-1), 0)
                moved = result.get(("next", name))
                result.set(("next", name), torch.where(acts[..., None, None], moved, kept))
        return result

    def _step_by_step(self, inputs: TensorDictBase, acts: Tensor, time: int) -> TensorDictBase:
        results: list[TensorDictBase] = []
        with set_recurrent_mode(False):
            for step, acting in zip(inputs.unbind(time), acts.unbind(time), strict=True):
                carried = step.copy().update(results[-1].get("next")) if results else step
                results.append(self._step(carried, acting))
        return torch.stack(results, dim=time)


def with_memory(env: EnvBase, groups: Iterable[Group], cell: str, size: int) -> EnvBase:
    """Wrap `env` so that it carries each agent's recurrent state and marks episode starts."""
    states = Composite(shape=env.batch_size, device=env.device)
    for group in groups:
        for name in _CELLS[cell][1]:
            group.add_spec(states, group.key(name), Unbounded((1, size)))
    primer = TensorDictPrimer(states, expand_specs=False, reset_key="_reset")
    return wrap(wrap(env, InitTracker()), primer)
