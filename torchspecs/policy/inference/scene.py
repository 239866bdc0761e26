"""The tensordict of a whole group, built around the agents that were given."""

import math
from collections.abc import Collection
from itertools import chain

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl import data as specs

from torchspecs.errors import SetupError
from torchspecs.networks.inputs import category_sizes
from torchspecs.observations.selection import is_under
from torchspecs.policy.actor import Actor
from torchspecs.policy.inference.memory import Memory, Past, past_of
from torchspecs.policy.inference.observations import ObservationReader
from torchspecs.policy.inference.rows import Given, Rows
from torchspecs.spec.actions import bounds_of
from torchspecs.spec.batch import as_path


class Scene:
    """Hooks and nets get the axes that they had in training: one of envs, then all the agents.

    An agent that was not given is a copy of the first that was.

    Args:
        needed: The entries that will be read.

    Attributes:
        seats: The agents that were given. One that was not named is the first.
        is_partial: Whether the group has others.
    """

    def __init__(
        self,
        actor: Actor,
        reader: ObservationReader,
        rows: Rows,
        given: Given,
        needed: Collection[NestedKey],
    ) -> None:
        self._actor, self._reader, self._rows, group = actor, reader, rows, actor.group
        self.envs, self._agents = math.prod(rows.batch), math.prod(group.agent_shape)
        self.seats = rows.seats or [0]
        self.is_partial = len(self.seats) < self._agents
        held = chain(actor.net.parameters(), actor.narrowing.parameters(), actor.net.buffers())
        self._device = next((each.device for each in held), actor.spec.device or "cpu")
        self._own = {
            key: self._tensor(key, array).unflatten(0, (self.envs, len(self.seats)))
            for key, array in rows.arrays.items()
        }
        shared = reader.read_shared(given.state, needed, rows.batch)
        self._shared = {key: self._tensor(key, array) for key, array in shared.items()}
        self._past: Past | None = None
        self._frames: dict[NestedKey, Tensor] = {}
        self._states = actor.memory_keys if {*actor.memory_keys} & {*needed} else []
        stacked = [k for k in self._own if k in reader.own and reader.own[k].stacking.size > 1]
        if self._states or stacked:
            self._recall(given.memory, stacked)

    def _tensor(self, key: NestedKey, array: object) -> Tensor:
        group, entry = self._actor.group, self._reader.own.get(key) or self._reader.shared.get(key)
        dtype = bounds_of(group.spec).dtype if key == group.bounds_key else None
        return torch.as_tensor(array).to(self._device, entry.spec.dtype if entry else dtype)

    def _recall(self, memory: Memory | None, stacked: list[NestedKey]) -> None:
        actor, group = self._actor, self._actor.group
        if not isinstance(memory, Memory):
            found = "" if memory is None else f" `memory` is a {type(memory).__name__}."
            raise SetupError(
                f"this policy {'is recurrent' if self._states else 'stacks frames'}, so it needs a"
                f" memory of the episode.{found} Make one with `memory = policy.memory()`, pass"
                " `memory=memory` at every step, and call `memory.reset()` when an episode ends."
            )
        self._past = past = past_of(memory, group.name, self._rows.batch, self._agents)
        for key in stacked:
            stacking, frame = self._reader.own[key].stacking, self._own[key].unsqueeze(2)
            before = past.recall(key, self.seats, frame.repeat_interleave(stacking.span, 2))
            assert before is not None
            self._frames[key] = torch.cat([before[:, :, 1:], frame], 2)
            self._own[key] = self._frames[key][:, :, :: stacking.dilation]
        starts = torch.from_numpy(~past.started.any(1, keepdims=True)).to(self._device)
        self._shared["is_init"], known = starts, set(actor.spec.observation_spec.keys(True, True))
        for key in self._states:
            is_own = is_under(key, group.prefix)
            blank = None
            if key in known:
                zero = (
                    actor.spec.observation(key, group if is_own else None).zero().to(self._device)
                )
                blank = zero.expand(self.envs, *[len(self.seats)] * is_own, *zero.shape)
            state = past.recall(key, self.seats, blank) if is_own else past.shared.get(key, blank)
            if state is not None and is_own:
                self._own[key] = state
            elif state is not None:
                self._shared[key] = state.masked_fill(starts.view(-1, *[1] * (state.ndim - 1)), 0)

    def tensordict(self, *, other_company: bool = False) -> TensorDictBase:
        """A new tensordict. With `other_company`, the agents not given observe something else."""
        actor, group = self._actor, self._actor.group
        td = TensorDict(batch_size=[self.envs], device=self._device)
        leading = (self.envs, *group.agent_shape)
        if group.prefix:
            td.set(group.prefix, TensorDict(batch_size=leading, device=self._device))
        for key, value in self._own.items():
            whole = value[:, :1].repeat_interleave(self._agents, 1)
            if other_company and key in self._reader.own:
                whole = _something_else(whole, self._reader.own[key].spec)
            whole[:, self.seats] = value
            td.set(key, whole.reshape(*leading, *value.shape[2:]))
        for key, value in self._shared.items():
            td.set(key, value.clone())
        if self.is_partial or group.active_key in actor.spec.observation_spec.keys(True, True):
            active = torch.zeros(self.envs, self._agents, dtype=torch.bool)
            active[:, self._rows.seats or slice(None)] = True
            td.set(group.active_key, active.reshape(leading))
        for key, spec in actor.spec.done_spec.items(True, True):
            if as_path(key)[:-1] in ((), group.prefix):
                shape = spec.shape
                td.set(key, torch.zeros(self.envs, *shape, dtype=spec.dtype))
        return td

    def by_agent(self, value: Tensor) -> Tensor:
        """`[envs, *agent_shape, ...]` as `[envs, agents, ...]`."""
        rest = value.shape[1 + len(self._actor.group.agent_shape) :]
        return value.reshape(self.envs, self._agents, *rest)

    def given_rows(self, value: Tensor) -> Tensor:
        """Of `[envs, *agent_shape, ...]`, the rows of the agents that were given."""
        return self.by_agent(value)[:, self.seats]

    def remember(self, td: TensorDictBase) -> None:
        """Advance the memory past the step that `td` was acted in."""
        if self._past is None:
            return
        entries = dict(self._frames)
        for key in self._states:
            state = td.get(("next", *as_path(key)))
            if is_under(key, self._actor.group.prefix):
                entries[key] = self.given_rows(state)
            else:
                self._past.shared[key] = state
        self._past.keep(self.seats, entries)


def _something_else(value: Tensor, spec: specs.TensorSpec) -> Tensor:
    """Values that differ from these in every place, and that the spec allows."""
    low, high = value.new_zeros(()), value.new_ones(())
    if sizes := category_sizes(spec):
        high = value.new_tensor(sizes).reshape(spec.shape) - 1
    elif isinstance(spec, specs.Bounded) and max(spec.high.max(), -spec.low.double().min()) < 1e9:
        low, high = spec.low.to(value), spec.high.to(value)
    return torch.where(value == low, high, low)
