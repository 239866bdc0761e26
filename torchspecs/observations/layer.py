"""The layer that renames, resizes and stacks the selected observations."""

import copy
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Self, TypeVar

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite, TensorSpec
from torchrl.envs import EnvBase

from torchspecs.envs.base import Layer
from torchspecs.errors import SetupError
from torchspecs.masks.rules import Dependent, Rule
from torchspecs.observations.feed import Feed
from torchspecs.observations.history import with_new_rows
from torchspecs.observations.names import Route
from torchspecs.observations.renderer import Renderer
from torchspecs.observations.selection import SelectedObservations, Selection, raw_key
from torchspecs.spec.batch import Batch, Key
from torchspecs.spec.groups import Group
from torchspecs.torchrl.masking.action_spec import MaskedActionSpec

State = TypeVar("State", Batch, TensorDictBase)
Value = TypeVar("Value", Tensor, TensorSpec)


class History(NamedTuple):
    """One feed's past, with a row for each env, or for each agent of each env.

    Attributes:
        frames: `[rows, span, *frame]`, as `Stacking` keeps them.
        ended: `[rows]` bools: whose next frame begins an episode. None if nobody's does.
    """

    frames: Tensor
    ended: Tensor | None = None


class _Events(NamedTuple):
    """`[rows]` bools about one state. None stands for the usual: all see, none begin or end."""

    sees: Tensor | None = None
    begins: Tensor | None = None
    ends: Tensor | None = None


class SelectionLayer(Layer):
    """Writes each selected observation under its name, and marks the selection on the spec.

    Args:
        routes: Where each selected observation comes from.
        specs: By `Route.key`, the spec of one stack, for the routes that are resized or stacked.
        env_state: The entries that the env below reads back at each step, which stay.
        keeps_raw: Whether what is resized or stacked also stays as it was, under its `raw_key`.
        renderer: For the route that has no source.

    Attributes:
        histories: All of its state, by `Route.key`. No tensor in it is ever changed in place.
    """

    def __init__(
        self,
        selection: Selection,
        routes: Sequence[Route],
        specs: Mapping[Key, TensorSpec],
        *,
        env_state: Collection[Key] = (),
        keeps_raw: bool = False,
        renderer: Renderer | None = None,
    ) -> None:
        self.selection = selection
        self.histories: dict[Key, History] = {}
        self._renderer = renderer
        self._feeds = {key: Feed.of(selection, key, spec) for key, spec in specs.items()}
        self._fed = [route for route in routes if route.key in specs]
        self._renamed = [
            route
            for route in routes
            if route.key not in specs and route.source not in route.targets
        ]
        self._dropped: list[Key] = []
        self._raw: dict[Key, Key] = {}
        self._new_names: dict[Key, Key] = {}
        for route in (*self._renamed, *self._fed):
            if route.owner is None or route.source is None or route.source in env_state:
                continue
            self._dropped.append(route.source)
            if route.key not in specs:
                self._new_names[route.source] = route.key
            elif keeps_raw:
                self._raw[route.source] = raw_key(route.source)
        self._new_names |= self._raw

    def copy(self) -> Self:
        copied = copy.copy(self)
        copied.histories = {}
        return copied

    def attach(self, env: EnvBase) -> None:
        if self._renderer:
            self._renderer = self._renderer.for_env(env)

    def transform_observation_spec(self, spec: Composite) -> Composite:
        leaves = self._copies(lambda key: spec[key].clone(), spec.ndim)
        for key in self._dropped:
            del spec[key]
        for route in self._fed:
            for key, group in route.targets.items():
                group.add_spec(spec, key, self._feeds[route.key].spec.clone())
        for route in self._renamed:
            for group in route.targets.values():
                if group.prefix and group.key() not in spec.keys(True):
                    spec[group.prefix] = Composite(shape=(*spec.shape, *group.agent_shape))
        for key, leaf in leaves.items():
            spec[key] = leaf
        return SelectedObservations.of(spec, self.selection)

    def transform_action_spec(self, spec: Composite) -> Composite:
        if not isinstance(spec, MaskedActionSpec) or not self._new_names:
            return spec
        dependent: dict[str, list[Rule]] = {
            name: [Dependent(UnderOldNames(rule, self._new_names)) for rule in rules]
            for name, rules in spec.extra.dependent.items()
        }
        return MaskedActionSpec.of(spec, spec.extra._replace(dependent=dependent))

    def before_step(self, actions: Batch) -> Batch:
        if not self._fed and not self._new_names:
            return actions
        # The env below must not take a resized image or a stack for its own.
        restored = actions.copy()
        for route in self._fed:
            for key in route.targets:
                restored.pop(key, None)
        restored.update(_old_entries(actions, self._new_names))
        return restored

    def after_reset(self, state: Batch, which: Tensor | None) -> Batch:
        return self._selected(state, which, is_reset=True)

    def after_step(self, state: Batch, which: Tensor | None) -> Batch:
        return self._selected(state, which, is_reset=False)

    def with_old_vectors(self, state: State) -> State:
        """A shallow copy that has each vector under its old name, and of a stack the newest."""
        restored = state.copy()
        restored.update(_old_entries(state, self._new_names))
        for route in self._fed:
            if route.owner and route.source and route.key in self.selection.stackings:
                stack_axis = len(state.batch_size) + len(route.owner.agent_shape)
                restored[route.source] = state[route.key].select(stack_axis, -1)
        return restored

    def _selected(self, state: Batch, which: Tensor | None, *, is_reset: bool) -> Batch:
        entries = self._copies(state.__getitem__, len(state.batch_size))
        for route in self._fed:
            feed = self._feeds[route.key]
            history = self._advanced(route, state, which, is_reset=is_reset)
            self.histories[route.key] = history
            stacks = feed.stacking.stacks(history.frames)
            stacks = stacks.view(*state.batch_size, *route.agent_shape, *feed.spec.shape)
            entries |= _by_target(route, stacks, len(state.batch_size))
        for key in self._dropped:
            del state[key]
        state.update(entries)
        return state

    def _copies(self, read: Callable[[Key], Value], batch_dims: int) -> dict[Key, Value]:
        """The raw frames and the renamed vectors under their new keys, as tensors or as specs."""
        copies = {kept: read(source) for source, kept in self._raw.items()}
        for route in self._renamed:
            assert route.source is not None
            copies |= _by_target(route, read(route.source), batch_dims)
        return copies

    def _advanced(
        self, route: Route, state: Batch, which: Tensor | None, *, is_reset: bool
    ) -> History:
        """A route's history after this state. The rows that have no new frame keep theirs."""
        stacking = self._feeds[route.key].stacking
        history = self._history(route, state, is_reset=is_reset)
        events = _Events() if stacking.size == 1 else _events(route.owner, state, is_reset=is_reset)
        moved = None if is_reset else events.sees
        if which is not None:
            in_moved_env = _for_each_agent(which.reshape(-1), route.owner)
            moved = in_moved_env if moved is None else moved & in_moved_env
        restart = _either(history.ended, events.begins)
        if moved is None or moved.all():
            before = None if is_reset else history.frames
            frames = stacking.advance(before, self._new_frames(route, state, None), restart)
            return History(frames, events.ends)
        rows = moved.nonzero().squeeze(1)
        before = None if is_reset else history.frames.index_select(0, rows)
        restart = None if restart is None else restart[rows]
        frames = stacking.advance(before, self._new_frames(route, state, rows), restart)
        ended = _either(_among(events.ends, moved), _among(history.ended, ~moved))
        return History(with_new_rows(history.frames, rows, frames), ended)

    def _history(self, route: Route, state: Batch, *, is_reset: bool) -> History:
        """A route's history so far, or a blank one for a batch of another size."""
        count = state.numel() * _agents(route.owner)
        history = self.histories.get(route.key)
        if history is not None and history.frames.shape[0] == count:
            return history
        feed = self._feeds[route.key]
        if not is_reset and feed.stacking.size > 1:
            option = "frame_stack" if feed.image_format else "vector_stack"
            raise SetupError(
                f"{option} needs the batch that is stepped to be the one that was reset."
                " Call reset() first, and keep the batch size."
            )
        shape = (count, feed.stacking.span, *feed.frame_shape)
        return History(torch.zeros(shape, dtype=feed.spec.dtype, device=state.device))

    def _new_frames(self, route: Route, state: Batch, rows: Tensor | None) -> Tensor:
        """The frames of these rows of a history, by default of all."""
        feed = self._feeds[route.key]
        count = state.numel() * _agents(route.owner)
        if route.source is not None:
            values = state[route.source].reshape(count, *feed.source_shape)
            return feed.frames(values if rows is None else values.index_select(0, rows))
        assert self._renderer is not None
        assert feed.image_format is not None
        images = self._renderer(list(range(count)) if rows is None else rows.tolist())
        return torch.from_numpy(feed.image_format.frames(images)).to(state.device)


def _events(group: Group | None, state: Batch, *, is_reset: bool) -> _Events:
    """Agents can wait, and end while their env goes on; the next in that row starts a new stack."""
    if group is None or not group.prefix:
        # A vector env that spends a step on its reset shows the first observation after that.
        active = _flags(state, "active") if is_reset else None
        if active is None or len(active) != state.numel() * _agents(group):
            return _Events()
        return _Events(ends=~active)
    active = _flags(state, group.active_key)
    done = _flags(state, group.key("done"))
    if active is None:
        return _Events(ends=None if done is None else done.clone())
    if done is None:
        return _Events(sees=active, ends=~active)
    # An agent that is done and acts, in an env that goes on, was restarted within the step.
    begins = done & active
    env_done = _flags(state, "done")
    if env_done is not None:
        begins &= ~_for_each_agent(env_done, group)
    return _Events(sees=active | done, begins=begins, ends=(done & ~begins) | ~active)


def _agents(group: Group | None) -> int:
    return math.prod(group.agent_shape) if group else 1


def _for_each_agent(by_env: Tensor, group: Group | None) -> Tensor:
    """`[envs]` flags as `[rows]`."""
    agents = _agents(group)
    return by_env if agents == 1 else by_env.unsqueeze(1).expand(-1, agents).reshape(-1)


def _flags(state: Batch, key: Key) -> Tensor | None:
    flags = state.get(key)
    return None if flags is None else flags.reshape(-1).bool()


def _either(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first | second


def _among(flags: Tensor | None, rows: Tensor) -> Tensor | None:
    return None if flags is None else flags & rows


def _by_target(route: Route, value: Value, batch_dims: int) -> dict[Key, Value]:
    """A tensor or a spec under each of the route's keys. A shared one is repeated per agent."""
    if route.owner:
        return {route.key: value}
    entries = {}
    for key, group in route.targets.items():
        agent_shape: tuple[int, ...] = group.agent_shape
        spread = value
        for _ in agent_shape:
            spread = spread.unsqueeze(batch_dims)
        shape = (*value.shape[:batch_dims], *agent_shape, *value.shape[batch_dims:])
        entries[key] = spread.expand(shape).clone()
    return entries


def _old_entries(state: Batch | TensorDictBase, new_names: Mapping[Key, Key]) -> dict[Key, Tensor]:
    """What a selection has moved, by the key that it had below."""
    moved = {old: state.get(new, None) for old, new in new_names.items()}
    return {old: value for old, value in moved.items() if value is not None}


class UnderOldNames:
    """A `Dependent` rule from below the selection, which the policy calls from above it."""

    def __init__(self, rule: Rule, new_names: Mapping[Key, Key]) -> None:
        self.rule = rule
        self.new_names = new_names
        self.__name__ = rule.name

    def __call__(self, td: TensorDictBase, chosen: Sequence[Tensor]) -> object:
        return self.rule.fn(td.copy().update(_old_entries(td, self.new_names)), chosen)
