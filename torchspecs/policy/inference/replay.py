"""One group's step, from a simulator's values to the `Batch` that training had, and back."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

import torch
from numpy import ndarray
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchspecs.envs.codecs import ActionCodec, Shape
from torchspecs.errors import SetupError, SpecError
from torchspecs.kernels.graph_cache import GraphCache
from torchspecs.masks.constraints import where_rows
from torchspecs.networks.modes import eval_mode
from torchspecs.observations.selection import dotted, is_under
from torchspecs.policy.actor import Actor
from torchspecs.policy.inference.masks import LimitReader
from torchspecs.policy.inference.memory import GroupMemory, Memory, group_memory
from torchspecs.policy.inference.observations import ObservationReader, Tensors
from torchspecs.policy.q_actor import QActor
from torchspecs.policy.recorded_net import is_static
from torchspecs.spec.actions import spec_of_parts
from torchspecs.spec.batch import Batch, Key, as_path, next_key
from torchspecs.spec.parts import ActionPart

# In a group up to this size, copying one row into every seat costs less than calling the modules.
_MOST_SEATS_FILLED = 32


class Arguments(NamedTuple):
    """What the caller of `act` or `value` passed."""

    observation: object
    mask: object = None
    mask_form: str | None = None
    bounds: object = None
    mission: object = None
    state: object = None
    memory: Memory | None = None


class Rows(NamedTuple):
    """Observations and limits, with one row for each agent that was given, in each env.

    Attributes:
        tensors: `[prod(leading), ...]`, by key.
        batch: The axes of `leading` that count envs. The others count `seats`.
        seats: The agents' places in the group; None for one agent that was not named.
    """

    tensors: Tensors
    leading: Shape
    batch: Shape
    seats: tuple[int, ...] | None


class _Seating(NamedTuple):
    """Where some rows go in a state of whole groups, whose slots are `[envs * agents]`.

    Attributes:
        slots: Each row's slot.
        fillers: The row in each slot. A spare slot holds a copy, and is not active.
    """

    slots: Tensor
    fillers: Tensor


@lru_cache(maxsize=16)
def _seating(rows: int, agents: int, seats: tuple[int, ...] | None) -> _Seating:
    """With no `seats`, any slot will do, so the rows fill as few groups as they can."""
    numbers = torch.arange(rows, device="cpu")
    if seats is None:
        return _Seating(numbers, torch.cat([numbers, numbers.new_zeros(-rows % agents)]))
    envs = numbers // len(seats)
    slots = envs * agents + numbers.new_tensor(seats)[numbers % len(seats)]
    fillers = numbers[:: len(seats)].repeat_interleave(agents)
    return _Seating(slots, fillers.index_copy(0, slots, numbers))


class Replay:
    """All that can be worked out once for an actor. Get it from `replay_of`.

    Attributes:
        actor: The policy's, with every check on and no critic.
        agents: How many the group has.
        actor_keys: The entries that acting needs.
        has_functions: Whether there are hooks or `Dependent` rules, which may read any entry.
        takes_rows: Whether an agent's row is all the state that the actor needs.
        is_bare: Whether, besides, it is cheap to put one row into every seat.
    """

    def __init__(self, actor: Actor) -> None:
        group = actor.group
        spec = actor.spec
        self.actor = actor.for_given_limits()
        if isinstance(self.actor, QActor):  # The cache of replays must not keep a policy alive.
            original = weakref.proxy(actor)
            self.actor.epsilon = lambda: original.epsilon()
        self.observations = ObservationReader(actor)
        self.limits = LimitReader(actor)
        parts = actor.native.parts or [_native_part(part) for part in group.parts]
        self.actions = ActionCodec(spec_of_parts(parts), group.action_keys)
        self.agents = math.prod(group.agent_shape)
        self.memory_keys = actor.memory_keys
        self.actor_keys = [*actor.net.in_keys, *self.memory_keys, group.mask_key, group.bounds_key]
        self.has_functions = bool(actor.hooks or actor.dependent)
        self._seats = tuple(range(self.agents))
        self._agent_axes = {group.prefix: group.agent_shape} if group.prefix else {}
        self._observed = set(spec.observation_spec.keys(True, True))
        net = actor.net
        is_shared = net.scores_rows or (net.is_built_in and not net.per_agent)
        self.takes_rows = is_shared and not self.has_functions and self.is_plain(net.in_keys)
        is_small = self.agents <= _MOST_SEATS_FILLED
        self.is_bare = self.takes_rows and is_small
        self._users_modules = [actor.narrowing.learned, *([] if net.is_built_in else [net])]
        self._recorded: Actor | None = None
        self._graphs: GraphCache | None = None
        self._flags = {
            key: (tuple(leaf.shape), leaf.dtype)
            for key, leaf in spec.done_spec.items(True, True)
            if as_path(key)[:-1] in ((), group.prefix)
        }

    @property
    def device(self) -> torch.device:
        """Where the policy is now."""
        net = self.actor.net
        for weights in (net.net.parameters, self.actor.narrowing.parameters, net.buffers):
            for weight in weights():
                return weight.device
        return self.actor.spec.device or torch.device("cpu")

    def recorded_actor(self) -> Actor | None:
        """The actor with its net replayed, which spares the calls of its modules, if it can be."""
        graphs = GraphCache.of(self.actor.net, is_static)
        if graphs is not self._graphs:
            self._graphs = graphs
            is_usable = graphs is not None and self.device.type == "cpu"
            self._recorded = self.actor.for_actions_alone() if is_usable else None
        return self._recorded

    def bare_action(self, actor: Actor, row: Rows, *, greedy: bool) -> Tensors:
        """The action of `recorded_actor` for one row, where that `is_bare`."""
        agent_shape = self.actor.group.agent_shape
        state = Batch(row.tensors, (1,), self._agent_axes)
        for key, value in row.tensors.items() if agent_shape else ():
            state[key] = value.expand(1, *agent_shape, *value.shape[1:])
        try:
            actions = self.decision(actor.act(state, greedy=greedy))
        except SetupError as error:
            if actor.net.is_built_in:
                self._refuse_infinity(state, error)
            raise
        for _ in agent_shape:
            actions = {key: value.select(1, 0) for key, value in actions.items()}
        return actions

    def read(self, given: Arguments, seat: int | None, needed: Collection[Key]) -> Rows:
        """One agent's rows; with no `seat`, the whole group's where the last axis fits that."""
        group = self.actor.group
        observation = given.observation
        if type(observation) is not ndarray and isinstance(observation, TensorDictBase):
            self._refuse_converted(observation)
        others = self.has_functions and group.mask_key in needed
        tensors, leading = self.observations.read(observation, given.mission, needed, others=others)
        if group.mask_key in needed:
            tensors.update(self.limits.masks(observation, given.mask, given.mask_form, leading))
        if group.bounds_key in needed:
            tensors.update(self.limits.bounds(given.bounds, leading))
        if seat is not None:
            return Rows(tensors, leading, leading, (seat,))
        envs = len(leading) - len(group.agent_shape)
        if envs >= 0 and leading[envs:] == group.agent_shape:
            return Rows(tensors, leading, leading[:envs], self._seats)
        return Rows(tensors, leading, leading, None)

    def _refuse_converted(self, td: TensorDictBase) -> None:
        native = self.actor.native
        if native.starts or native.form == "forbidden" or self.actor.group.name in td.keys():
            raise SetupError(
                "act takes an observation as the simulator gives it, and got a tensordict of the"
                " TorchRL env. Call policy(td) on that."
            )

    def is_plain(self, keys: Collection[Key]) -> bool:
        """Whether these entries are all an agent's own, of this step alone."""
        reader = self.observations
        return all(key in reader.own and key not in reader.stackings for key in keys)

    def as_batch(self, rows: Rows, *, on_cpu: bool = False) -> Batch:
        """The rows with no agent axis, for a network that takes them so."""
        batch = Batch(rows.tensors, (math.prod(rows.leading),), {})
        if on_cpu or (device := self.device).type == "cpu":
            return batch
        return batch.map(lambda value: value.to(device), batch.batch_size)

    def on_rows(
        self, module: nn.Module, name: str, function: Callable[[Batch], Tensor], keys: Sequence[Key]
    ) -> Callable[[Rows], Tensor]:
        """A `function` of these entries, which runs `module` alone, as a function of rows.

        It serves until a layer is changed or moved. For one row it is replayed under its `name`,
        and the next call overwrites its result.
        """
        graphs = GraphCache.of(module, is_static)

        def of_one_row(*entries: Tensor) -> Tensor:
            return function(Batch(zip(keys, entries, strict=True), (1,), {}))

        def output(rows: Rows) -> Tensor:
            if graphs is not None and not rows.leading:
                return graphs.run(name, of_one_row, [rows.tensors[key] for key in keys])
            with torch.no_grad():
                return function(self.as_batch(rows))

        return output

    def run(
        self,
        compute: Callable[[Batch], Tensors],
        rows: Rows,
        given: Arguments,
        needed: Collection[Key],
        *,
        teammates: Tensors | None = None,
        any_seat: bool,
        is_built_in: bool,
        advances: bool = False,
        on_cpu: bool = False,
    ) -> Tensors:
        """`compute` on the state of the whole group, and its results for `rows` as `[rows, ...]`.

        Args:
            teammates: The observations of agents in other groups, with their batch axes.
            any_seat: Whether a row's result is the same in every place of every env.
            is_built_in: Whether none of the user's code runs.
            advances: Whether the memory moves on. `compute` then gives the new recurrent states.
            on_cpu: True where the policy is known to be there, which spares looking.
        """
        own = self.as_batch(rows, on_cpu=on_cpu)
        shared: Tensors = {}
        if self.observations.shared:
            found = self.observations.read_shared(given.state, teammates or {}, needed, rows.batch)
            shared = {key: value.to(self.device) for key, value in found.items()}
        seats = rows.seats or (0,)
        memory = self._memory(given.memory, rows, needed)
        histories = {} if memory is None else self._recall(memory, seats, own, shared, needed)

        seating = None
        if rows.seats != self._seats:
            seating = _seating(own.numel(), self.agents, None if any_seat else seats)
        state = self._state(own, seating)
        if not (seating and any_seat):
            state.update(shared)
        try:
            results = compute(state) if is_built_in else self._run_users_code(compute, state)
        except SetupError as error:
            if is_built_in:
                self._refuse_infinity(own, error)
            raise

        group = self.actor.group
        outside = [key for key in self.memory_keys if not is_under(key, group.prefix)]
        after = {key: results.pop(key) for key in outside if advances}
        for key, value in results.items() if group.agent_shape else ():
            value = value.flatten(0, len(group.agent_shape))
            results[key] = value if seating is None else value[seating.slots]
        if memory is not None and advances:
            memory.shared.update(after)
            states = {key: results[key] for key in self.memory_keys if key not in outside}
            memory.keep(seats, histories | states)
        return results

    def _state(self, own: Batch, seating: _Seating | None) -> Batch:
        """The rows as `[envs, *agents, ...]`, with the entry that says who acts."""
        group = self.actor.group
        slots = own.numel() if seating is None else len(seating.fillers)
        leading = (slots // self.agents, *group.agent_shape)
        state = Batch(own, leading[:1], self._agent_axes)
        for key, value in own.items() if group.agent_shape else ():
            filled = value if seating is None else value[seating.fillers]
            state[key] = filled.reshape(leading + value.shape[1:])
        if seating is not None or group.active_key in self._observed:
            active = torch.zeros(slots, dtype=torch.bool, device=own.device)
            active[slice(None) if seating is None else seating.slots] = True
            active = active.view(leading)
            if group.active_key in state:  # The caller has said who waits or is out.
                active = active & state[group.active_key].reshape(leading).bool()
            state[group.active_key] = active
        return state

    def _run_users_code(self, compute: Callable[[Batch], Tensors], state: Batch) -> Tensors:
        """In eval mode, with the flags and as many batch axes as the code is written for."""
        actor = self.actor
        (envs,) = state.batch_size
        axes = actor.spec.hook_batch_dims
        device = state.device

        def with_flags(part: Batch) -> Batch:
            for key, (shape, dtype) in self._flags.items():
                part[key] = torch.zeros(part.batch_size + shape, dtype=dtype, device=device)
            return part

        try:
            with eval_mode(*self._users_modules):
                if axes == 0 and (self.has_functions or envs == 1):
                    parts = (state.map(itemgetter(env), ()) for env in range(envs))
                    each = [compute(with_flags(part)) for part in parts]
                    if envs == 1:
                        return {key: value.unsqueeze(0) for key, value in each[0].items()}
                    return {key: torch.stack([one[key] for one in each]) for key in each[0]}
                if axes < 2:
                    return compute(with_flags(state))
                results = compute(with_flags(state.reshape(*[1] * (axes - 1), envs)))
                return {key: value.flatten(0, axes - 1) for key, value in results.items()}
        except KeyError as error:
            entries = {**self.observations.own, **self.observations.shared}
            absent = [repr(key) for key in entries if key not in state]
            if not absent:
                raise
            raise SetupError(
                f"a hook, a rule or a net raised {error!r:.120}. Perhaps it reads"
                f" {' or '.join(absent)}, which was not given. Pass the observation as a dict that"
                " has it too; an entry from outside the agent's group goes into `state`."
            ) from error

    def _refuse_infinity(self, own: Batch, error: SetupError) -> None:
        """Name the likely cause, once one of our own nets has given broken scores."""
        for key in self.actor.net.in_keys:
            if key in own and own[key].isinf().any():
                raise SpecError(
                    f"the observation {dotted(key)!r} holds inf, and the net makes NaN of it. Give"
                    " finite numbers that fit the observation's dtype."
                ) from error

    def _memory(self, memory: object, rows: Rows, needed: Collection[Key]) -> GroupMemory | None:
        """The group's part of the caller's memory, if this call reads one."""
        if not (self.memory_keys or self.observations.stackings):
            return None
        is_recurrent = any(key in needed for key in self.memory_keys)
        if not (is_recurrent or any(key in rows.tensors for key in self.observations.stackings)):
            return None
        if not isinstance(memory, Memory):
            found = "" if memory is None else f" `memory` is a {type(memory).__name__}."
            raise SetupError(
                f"this policy {'is recurrent' if is_recurrent else 'stacks frames'}, so it needs a"
                f" memory of the episode.{found} Make one with `memory = policy.memory()`, pass"
                " `memory=memory` at every step, and call `memory.reset()` when an episode ends."
            )
        return group_memory(memory, self.actor.group.name, rows.batch, self.agents)

    def _recall(
        self,
        memory: GroupMemory,
        seats: Sequence[int],
        own: Batch,
        shared: Tensors,
        needed: Collection[Key],
    ) -> Tensors:
        """Put the stacks and recurrent states into `own` and `shared`. Gives the new histories."""
        group = self.actor.group
        device = own.device
        restarts = memory.restarts(seats).to(device)
        histories = {}
        for key, stacking in self.observations.stackings.items():
            if key in own:
                history = memory.recall(key, seats, (stacking.span, *own[key].shape[1:]))
                histories[key] = stacking.advance(history, own[key], restarts)
                own[key] = stacking.stacks(histories[key])
        new_envs = torch.from_numpy(~memory.started.any(1)).to(device)
        shared["is_init"] = new_envs.unsqueeze(-1)
        for key in self.memory_keys if any(key in needed for key in self.memory_keys) else ():
            is_own = is_under(key, group.prefix)
            forgets = restarts if is_own else new_envs
            leaf = None
            if key in self._observed:
                leaf = self.actor.spec.observation(key, group if is_own else None)
            shape = None if leaf is None else leaf.shape
            kept = memory.recall(key, seats, shape) if is_own else memory.shared.get(key)
            entries = own if is_own else shared
            if kept is not None:
                entries[key] = where_rows(forgets, torch.zeros_like(kept), kept)
            elif leaf is not None:
                entries[key] = leaf.zero(forgets.shape).to(device)
        return histories

    def decision(self, acted: Batch) -> Tensors:
        """The action, with no one-hot encoding, and the new recurrent states."""
        group = self.actor.group
        results = {key: acted[next_key(key)] for key in self.memory_keys}
        for key, part in zip(group.action_keys, group.parts, strict=True):
            action = acted[key]
            if "one_hot" in part.form:
                action = _as_indices(part, action)
            results[key] = action.float() if action.dtype == torch.bfloat16 else action
        return results


def _as_indices(part: ActionPart, one_hot: Tensor) -> Tensor:
    if part.form == "one_hot":
        return one_hot.byte().argmax(-1)
    pieces = one_hot.byte().split(list(part.branches[: part.shape[-1]]), -1)
    return torch.stack([piece.argmax(-1) for piece in pieces], -1)


def _native_part(part: ActionPart) -> ActionPart:
    """The likely native part of a TorchRL spec, which names a tuple's places "0", "1" and so on."""
    path = tuple(int(step) if str(step).isdecimal() else step for step in part.path)
    if part.is_continuous:
        dtype = "float32" if part.dtype == "bfloat16" else part.dtype
    else:
        dtype = "int64" if "one_hot" in part.form or "float" in part.dtype else part.dtype
    return dataclasses.replace(part, path=path, dtype=dtype)


# Kept apart from the policy, so that neither a copy of it nor a file holds them.
_replays: weakref.WeakKeyDictionary[Actor, Replay] = weakref.WeakKeyDictionary()


def replay_of(actor: Actor) -> Replay:
    """The actor's `Replay`, made on first use."""
    replay = _replays.get(actor)
    if replay is None:
        replay = Replay(actor)
        _replays[actor] = replay
    return replay
