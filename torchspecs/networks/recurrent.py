"""The default recurrent network, around TorchRL's GRU and LSTM modules."""

from collections.abc import Iterable, Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, InitTracker, TensorDictPrimer
from torchrl.modules import GRUModule, LSTMModule, recurrent_mode

from torchspecs.errors import SetupError
from torchspecs.networks.mlp import default_encoder, mlp, output_size
from torchspecs.spec.batch import as_path
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.envs.wrapped import wrap

_CELLS = {
    "gru": (GRUModule, ("recurrent_state",)),
    "lstm": (LSTMModule, ("recurrent_state_h", "recurrent_state_c")),
}
CELLS = tuple(_CELLS)


class RecurrentNetwork(TensorDictModuleBase):
    """An encoder, a GRU or LSTM of `hidden[-1]` units, and a linear head; one state per agent.

    In TorchRL's recurrent mode, the last batch dimension is time, and wherever "is_init" is set the
    net starts again from the stored state.
    """

    # Whether it was built on an env from `with_memory`, as all were in the first release.
    _primed = True

    def __init__(
        self, spec: Spec, group: Group, cell: str, hidden: Sequence[int], output: str = "logits"
    ) -> None:
        super().__init__()
        module, self._state_names = _CELLS[cell]
        self.group, self.size = group, hidden[-1]
        self._observed, self.encoder, features = default_encoder(spec, group)
        self.body = nn.Sequential(*mlp(features, hidden[:-2], self.size, out_gain=1.0), nn.Tanh())
        self.cell = module(
            input_size=self.size,
            hidden_size=self.size,
            in_keys=["features", *self._state_names, "is_init"],
            out_keys=["features", *(("next", name) for name in self._state_names)],
        )
        self.head = mlp(self.size, (), output_size(group), out_gain=0.01)
        self.state_keys = [group.key(name) for name in self._state_names]
        self._primed = self.state_keys[0] in spec.observation_spec.keys(True, True)
        self.in_keys = [*self._observed, *self.state_keys, *["is_init"] * self._primed]
        self.out_keys = [group.key(output), *(("next", *as_path(key)) for key in self.state_keys)]
        self.to(spec.device)

    def rebuilt(self, spec: Spec, hidden: Sequence[int]) -> "RecurrentNetwork":
        """A new network with this one's kind of cell and its output."""
        cell = "lstm" if isinstance(self.cell, LSTMModule) else "gru"
        return RecurrentNetwork(spec, self.group, cell, hidden, as_path(self.out_keys[0])[-1])

    @property
    def needs_transforms(self) -> bool:
        """Whether the env must have TorchRL's `InitTracker` and a primer."""
        return self._primed

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        features = self.body(self.encoder(*(tensordict.get(key) for key in self._observed)))
        if self._primed and tensordict.get("is_init", None) is None:
            raise SetupError(
                "a recurrent policy needs an env that carries its state from step to step. Build"
                " that env with ts.load_env(run_folder)."
            )
        states = [tensordict.get(key) for key in self.state_keys]
        acts, time = tensordict.get(self.group.active_key, None), tensordict.ndim - 1
        leading = features.shape[:-1]
        starts = self._starts(tensordict).expand(*leading, 1)
        ended = self._ended(tensordict)
        if not recurrent_mode() or time < 0:
            features, states = self._step(
                features, states, starts if ended is None else starts | ended, acts
            )
        elif acts is None and (ended is None or not ended.any()):
            features, states = self._whole_sequences(features, states, starts, time)
        else:
            features, states = self._step_by_step(features, states, starts, ended, acts, time)
        tensordict.set(self.out_keys[0], self.head(features))
        for key, state in zip(self.out_keys[1:], states, strict=True):
            tensordict.set(key, state)
        return tensordict

    def _starts(self, td: TensorDictBase) -> Tensor:
        """Where a sequence starts, as `[*batch, n_agents or 1, 1]`."""
        if (flag := td.get("is_init", None)) is not None:
            return flag.reshape(*td.batch_size, *(1,) * len(self.group.agent_shape), 1)
        state, written = td.get(self.state_keys[0]), td.get(self.out_keys[1], None)
        if recurrent_mode() and td.ndim and written is not None:
            return (state != written.roll(1, td.ndim - 1)).any(-1)
        # After a reset the state is zero. Steps in no known order each start from their own.
        return torch.full_like(state[..., 0], bool(recurrent_mode() and td.ndim), dtype=torch.bool)

    def _ended(self, td: TensorDictBase) -> Tensor | None:
        """The agents whose own episode has ended. The env's last state keeps its memory."""
        own = td.get(self.group.key("done"), None) if self.group.prefix else None
        if own is None or (over := td.get("done", None)) is None:
            return own
        return own & ~over.reshape(*td.batch_size, *(1,) * (own.ndim - td.ndim))

    def _step(
        self, features: Tensor, states: list[Tensor], resets: Tensor | None, acts: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        """One step. An inactive agent keeps its state, as it does in a game engine."""
        if resets is not None:
            states = [torch.where(resets.unsqueeze(-1), 0, state) for state in states]
        inputs = features.reshape(-1, 1, self.size)
        before = [state.reshape(1, -1, self.size).contiguous() for state in states]
        if isinstance(self.cell, GRUModule):
            output, *after = self.cell.gru(inputs, before[0])
        else:
            output, after = self.cell.lstm(inputs, tuple(before))
        moved = [new.reshape(old.shape) for new, old in zip(after, states, strict=True)]
        if acts is not None:
            acts = acts.reshape(*features.shape[:-1], 1, 1)
            moved = [torch.where(acts, *pair) for pair in zip(moved, states, strict=True)]
        return output.reshape(features.shape), moved

    def _whole_sequences(
        self, features: Tensor, states: list[Tensor], starts: Tensor, time: int
    ) -> tuple[Tensor, list[Tensor]]:
        inputs = TensorDict(features=features, is_init=starts, batch_size=features.shape[:-1])
        inputs.update(dict(zip(self._state_names, states, strict=True)))
        # TorchRL's modules want time last, after the agents.
        result = self.cell(inputs.transpose(time, -1).copy()).transpose(time, -1)
        # They keep only a sequence's last states, but the first of those is also the output.
        output, others = result.get("features"), self._state_names[1:]
        return output, [output.unsqueeze(-2), *(result.get(("next", name)) for name in others)]

    def _step_by_step(
        self,
        features: Tensor,
        stored: list[Tensor],
        starts: Tensor,
        ended: Tensor | None,
        acts: Tensor | None,
        time: int,
    ) -> tuple[Tensor, list[Tensor]]:
        outputs, history = [], []
        states = [state.select(time, 0) for state in stored]
        for step, inputs in enumerate(features.unbind(time)):
            if (again := starts.select(time, step)).any():
                pairs = zip(stored, states, strict=True)
                states = [torch.where(again[..., None], a.select(time, step), b) for a, b in pairs]
            flags = (None if flag is None else flag.select(time, step) for flag in (ended, acts))
            output, states = self._step(inputs, states, *flags)
            outputs.append(output)
            history.append(states)
        columns = zip(*history, strict=True)
        return torch.stack(outputs, time), [torch.stack(column, time) for column in columns]


def with_memory(env: EnvBase, groups: Iterable[Group], cell: str, size: int) -> EnvBase:
    """Wrap `env` so that it carries each agent's recurrent state and marks episode starts."""
    states = Composite(shape=env.batch_size, device=env.device)
    for group in groups:
        for name in _CELLS[cell][1]:
            group.add_spec(states, group.key(name), Unbounded((1, size)))
    primer = TensorDictPrimer(states, expand_specs=False, reset_key="_reset")
    return wrap(wrap(env, InitTracker()), primer)
