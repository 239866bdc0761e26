"""The default recurrent network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchspecs.kernels.layers import run_layers
from torchspecs.networks.mlp import default_encoder, mlp, output_size
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec

# One `[..., 1, size]` tensor per key of `state_keys`.
Memory = list[Tensor]

_CELLS = {
    "gru": (nn.GRU, ("recurrent_state",)),
    "lstm": (nn.LSTM, ("recurrent_state_h", "recurrent_state_c")),
}
CELLS = tuple(_CELLS)


class RecurrentNetwork(nn.Module):
    """An encoder, a GRU or LSTM of `hidden[-1]` units, and a linear head; one memory per agent."""

    def __init__(self, spec: Spec, group: Group, cell: str, hidden: Sequence[int]) -> None:
        super().__init__()
        layer, names = _CELLS[cell]
        self.kind = cell
        self.size = hidden[-1]
        self.state_keys = [group.key(name) for name in names]
        self.in_keys, self.encoder, features = default_encoder(spec, group)
        self.body = nn.Sequential(*mlp(features, hidden[:-2], self.size, out_gain=1.0), nn.Tanh())
        self.cell = nn.ModuleDict({cell: layer(self.size, self.size, batch_first=True)})
        self.head = mlp(self.size, (), output_size(group), out_gain=0.01)
        self.to(spec.device)

    def forward(
        self,
        observations: Sequence[Tensor],
        memory: Memory,
        active: Tensor | None = None,
        starts: Tensor | None = None,
        time_axis: int = 0,
    ) -> tuple[Tensor, Memory]:
        """The `[..., outputs]`, and the memory after each step.

        Args:
            observations: One tensor per key of `in_keys`.
            memory: As it was before each step.
            active: `[...]`. An agent that is not keeps its memory, as it does in a game engine.
            starts: `[...]`, for sequences along `time_axis`. A sequence reads `memory` only at
                its first step and where this is set. On the CPU and without `active`, an LSTM runs
                each in one call, which gives only the first part of its memory.
            time_axis: Among the leading axes.
        """
        features = run_layers(self.body, self.encoder(*observations))
        if starts is None:
            output, memory = self._step(features, memory, active)
        elif active is None and features.is_cpu:  # The host would wait to find the pieces.
            output = self._whole_sequences(features, memory, starts, time_axis)
            memory = [output.unsqueeze(-2)]
        else:
            output, memory = self._step_by_step(features, memory, active, starts, time_axis)
        return self.head(output), memory

    def _run_cell(self, sequences: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        """On `[rows, time, size]` features. The memory that it gives is `[1, rows, size]`."""
        before = [part.reshape(1, -1, self.size).contiguous() for part in memory]
        if self.kind == "gru":
            output, after = self.cell["gru"](sequences, before[0])
            return output, [after]
        output, after = self.cell["lstm"](sequences, tuple(before))
        return output, list(after)

    def _step(
        self, features: Tensor, memory: Memory, active: Tensor | None
    ) -> tuple[Tensor, Memory]:
        output, after = self._run_cell(features.reshape(-1, 1, self.size), memory)
        after = [new.reshape(old.shape) for new, old in zip(after, memory, strict=True)]
        if active is not None:
            moves = active[..., None, None]
            after = [torch.where(moves, new, old) for new, old in zip(after, memory, strict=True)]
        return output.reshape(features.shape), after

    def _whole_sequences(
        self, features: Tensor, memory: Memory, starts: Tensor, time_axis: int
    ) -> Tensor:
        """Cuts the steps at each start, and runs the pieces side by side, padded at their ends."""
        starts = starts.movedim(time_axis, -1).clone()
        starts[..., 0] = True
        firsts = starts.flatten().nonzero().squeeze(-1)
        piece = starts.flatten().cumsum(0) - 1
        position = torch.arange(len(piece), device=piece.device) - firsts[piece]

        def in_order(values: Tensor) -> Tensor:
            return values.movedim(time_axis, starts.ndim - 1).reshape(-1, self.size)

        padded = features.new_zeros(len(firsts), int(position.max()) + 1, self.size)
        padded = padded.index_put((piece, position), in_order(features))
        output, _ = self._run_cell(padded, [in_order(part)[firsts] for part in memory])
        return output[piece, position].reshape(*starts.shape, -1).movedim(-2, time_axis)

    def _step_by_step(
        self,
        features: Tensor,
        stored: Memory,
        active: Tensor | None,
        starts: Tensor,
        time_axis: int,
    ) -> tuple[Tensor, Memory]:
        outputs = []
        memories = []
        memory = [part.select(time_axis, 0) for part in stored]
        for step, inputs in enumerate(features.unbind(time_axis)):
            restarts = starts.select(time_axis, step)[..., None, None]
            if not restarts.is_cpu or restarts.any():
                memory = [
                    torch.where(restarts, part.select(time_axis, step), carried)
                    for part, carried in zip(stored, memory, strict=True)
                ]
            acts = None if active is None else active.select(time_axis, step)
            output, memory = self._step(inputs, memory, acts)
            outputs.append(output)
            memories.append(memory)
        parts = [torch.stack(part, time_axis) for part in zip(*memories, strict=True)]
        return torch.stack(outputs, time_axis), parts
