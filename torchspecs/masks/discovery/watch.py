"""Follows an env after its first state, for limits that the search could not adopt or see."""

from collections.abc import Hashable, Iterable, Mapping, Sized
from contextlib import suppress
from copy import copy
from typing import Any

import numpy as np
from gymnasium import Env, spaces
from torch import Tensor

from torchspecs.errors import SetupError, SpecError
from torchspecs.masks.discovery import names
from torchspecs.masks.discovery.by_part import fits_a_part
from torchspecs.masks.discovery.places import Place, Seat, is_collection
from torchspecs.masks.discovery.request import SILENCE, Doubt, Suspect
from torchspecs.masks.discovery.state import FirstState
from torchspecs.masks.discovery.suspects import is_table_of_actions, suspect_at
from torchspecs.masks.forms import tables_that_fit
from torchspecs.masks.layouts import Parts, branches_of
from torchspecs.spec.read_spaces import read_parts

_MOST_INFO_KEYS = 1024
_MOST_LEVELS = 4
_ACTION_SPACE = Place("attribute", ("action_space",))


class Watch:
    """Collects what may limit one group's actions. It judges no action itself.

    Attributes:
        followed: For each suspect that is followed, the newest value by row. One that shows after
            the first state joins by itself.
        seeks_masks: Whether to look for a mask, and not only at the action space.
        may_raise: False in a worker, which an error would end.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self.followed: dict[Suspect, dict[int, object]] = {}
        self.seeks_masks = True
        self.may_raise = True
        self._first: FirstState | None = None
        self._known: set[str] = set()
        self._tables: set[Place] = set()
        self._lengths: dict[Place, int | None] = {}
        self._info_keys: dict[tuple[str, ...], set[Hashable]] = {}
        self._nested: set[tuple[str, ...]] = set()
        # By row: the simulator, the attributes of its innermost env, and how many they were.
        self._attributes: dict[int, tuple[object, Mapping[str, object], int]] = {}
        self._top_keys = self._info_keys[()] = set()
        self._discrete: tuple[int, int] | None = None
        self._space_sizes: Hashable = None
        self._changed_space: Suspect | None = None

    def __getstate__(self) -> dict[str, object]:
        """A copy looks its simulators' attributes up anew. They may hold what cannot be pickled."""
        return {**vars(self), "_attributes": {}}

    def begin(self, state: FirstState, dormant: Iterable[Place]) -> None:
        """Note what a first state has. The `dormant` places count once their length changes."""
        self._first = FirstState(state.request, state.parts, None, None, None)
        self._known.update(map(str, state.entries))
        self._known.update(f"attribute {name}" for name in state.members)
        for place in dormant:
            value = _read(place, state.observation, state.info, state.simulator)
            self._lengths[place] = _length(value)
            if value is not None:
                self._tables.add(place)

    def add(self, suspect: Suspect) -> None:
        """Keep the values of a suspect from now on."""
        self.followed.setdefault(suspect, {})

    def follow(self, suspects: Iterable[Suspect]) -> None:
        """`add` those that are more than a warning."""
        for suspect in suspects:
            if suspect.stops_the_program:
                self.add(suspect)

    def look_for_masks(
        self, row: int, observation: object, info: Any, simulator: object, done: bool
    ) -> None:
        """Look at a state of a row that has no mask."""
        if not self.seeks_masks:
            return
        # This runs on each step of each env, so the usual case calls as little as it can.
        if info and (self._nested or not self._top_keys.issuperset(info)):
            self._note_new_keys(info, ())
        if simulator is not None:
            seen = self._attributes.get(row)
            if done or not seen or seen[0] is not simulator or len(seen[1]) != seen[2]:
                self._note_new_attributes(row, simulator)
        if self._lengths or self.followed:
            self._read_places(row, observation, info, simulator, done)

    def member_places(self) -> list[Place]:
        """The attributes and methods that are read in each state."""
        places = [*self._lengths, *(suspect.place for suspect in self.followed)]
        return [place for place in places if place and not place.is_entry]

    def new_members(self, members: Iterable[str]) -> list[Place]:
        """The attributes among these that are named like a mask and were not there at first."""
        likely = (name for name in members if name[0] != "_" and names.may_name_a_mask(name))
        places = [Place("attribute", (name,), is_stored=True) for name in likely]
        return [place for place in places if str(place) not in self._known]

    def _read_places(
        self, row: int, observation: object, info: object, simulator: object, done: bool
    ) -> None:
        for place, length in self._lengths.items():
            value = _read(place, observation, info, simulator)
            if _length(value) != length:
                self._lengths[place] = _length(value)
                self._judge(place, value)
        for suspect, values in self.followed.items():
            if suspect.place and suspect is not self._changed_space:
                value = None if done else _read(suspect.place, observation, info, simulator)
                values[row] = snapshot(value)

    def look_at_space(self, row: int, simulator: Any) -> None:
        """Compare the action space that a row's simulator has with the group's."""
        if type(simulator) is Seat:
            is_pettingzoo = hasattr(simulator.simulator, "possible_agents")
            space = simulator.simulator.action_space(simulator.agent) if is_pettingzoo else None
        else:
            try:
                space = simulator.action_space
            except AttributeError:
                space = None
        if type(space) is spaces.Discrete:
            if (space.n, space.start) == self._discrete and self._changed_space is None:
                return
            self._discrete = space.n, space.start
        sizes = _sizes(space)
        if self._changed_space is None and sizes is not None and sizes != self._space_sizes:
            self._space_sizes = sizes
            allowed = _allowed_in(space, self._parts)
            if allowed is None or not allowed.all():
                self._changed_space = _changed_space(space, simulator, self._parts)
                self.add(self._changed_space)
        if self._changed_space:
            allowed = None if space is None else _allowed_in(space, self._parts)
            self.followed[self._changed_space][row] = space if allowed is None else allowed

    def _note_new_keys(self, info: Mapping[Any, Any], path: tuple[str, ...]) -> None:
        keys = self._info_keys.setdefault(path, set())
        for name in () if keys.issuperset(info) else info.keys() - keys:
            if not isinstance(name, str):
                continue
            place = Place("info", (*path, name))
            if self.may_raise and place.path == ("action_mask",) and is_collection(info[name]):
                raise SetupError(f"the env {_on_step_only(place)} Return it from reset() too.")
            if isinstance(info[name], Mapping) and len(place.path) < _MOST_LEVELS:
                self._nested.add(place.path)
            self._note_new(place)
        if len(keys) < _MOST_INFO_KEYS:
            keys.update(info)
        for inner in [one for one in self._nested if one[:-1] == path] if self._nested else ():
            value = info.get(inner[-1])
            if isinstance(value, Mapping):
                self._note_new_keys(value, inner)

    def _note_new_attributes(self, row: int, simulator: Any) -> None:
        env = simulator.simulator if type(simulator) is Seat else simulator
        attributes = getattr(getattr(env, "unwrapped", env), "__dict__", {})
        seen = self._attributes.get(row)
        self._attributes[row] = simulator, attributes, len(attributes)
        if not seen or len(attributes) != seen[2]:
            for place in self.new_members(attributes):
                self._note_new(place)

    def _note_new(self, place: Place) -> None:
        likely = names.may_name_a_mask(place.name) or names.could_be_mask(place.name)
        if likely and str(place) not in self._known:
            self._lengths.setdefault(place, None)

    def _judge(self, place: Place, value: object) -> None:
        state = self._first
        if state is None or not is_collection(value) or is_table_of_actions(state, place, value):
            return
        listed = names.is_certain(place.name) or names.suggests_actions(place.name)
        for_a_part = "mask" in place.name.lower() and fits_a_part(value, self._parts)
        if not (listed or for_a_part or tables_that_fit(value, self._parts)):
            return
        if place in self._tables:
            self.add(suspect_at(state, place, Doubt.NAME, "It changed after the reset."))
            return
        line = state.argument_for(place)
        fix = f"Give it after reset() too, and adopt it: ts.with_mask(env, {line}). {SILENCE}"
        self.add(Suspect(Doubt.NAME, f"The env {_on_step_only(place)}", fix, place, place.name))


def snapshot(value: object) -> object:
    """A copy of a mask in any form, which shares no buffer with the simulator."""
    if isinstance(value, np.ndarray):
        return snapshot(value.tolist()) if value.dtype.hasobject else value.copy()
    if isinstance(value, list | tuple):
        if value and isinstance(value[0], int | float | np.generic):
            return copy(value)
        items = map(snapshot, value)
        return list(items) if isinstance(value, list) else tuple(items)
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, Mapping):
        return {name: snapshot(item) for name, item in value.items()}
    return list(value) if isinstance(value, type({}.keys())) else copy(value)


def _read(place: Place, observation: object, info: object, simulator: object) -> Any:
    """None where there is nothing to read, as after a reset or at the end of a game."""
    try:
        value = place.read(observation, info, simulator)
    except Exception:
        return None
    return value if is_collection(value) else None


def _length(value: Sized | None) -> int | None:
    return None if value is None else len(value)


def _on_step_only(place: Place) -> str:
    return (
        f"gives {place} on step but not on reset, so the first action of each episode would be"
        " unmasked."
    )


def _sizes(space: object) -> Hashable:
    """A value that changes with the space's choices, and is cheap enough for every step."""
    if isinstance(space, spaces.Discrete):
        return space.n, space.start
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.tobytes(), space.start.tobytes()
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return tuple(map(_sizes, space.values() if isinstance(space, spaces.Dict) else space))
    return space.shape if isinstance(space, spaces.MultiBinary) else None


def _ranges(parts: Parts) -> list[range]:
    starts = (start for part in parts for start in part.start or [0] * len(part.branches))
    return [range(at, at + size) for at, size in zip(starts, branches_of(parts), strict=True)]


def _allowed_in(space: object, parts: Parts) -> np.ndarray | None:
    """The choices of `parts` that `space` has too; None if its branches are others."""
    with suppress(SpecError, ValueError):
        pairs = zip(_ranges(parts), _ranges(list(read_parts(space))), strict=True)
        return np.array([choice in now for first, now in pairs for choice in first])
    return None


def _changed_space(space: object, simulator: object, parts: Parts) -> Suspect:
    problem = (
        f"The env's action_space has become {space!r:.80}, and the policy's branches keep the sizes"
        f" {list(branches_of(parts))!r:.80}."
    )
    fix = "Keep action_space fixed, and give the allowed actions as a mask"
    is_in_reach = isinstance(simulator, Env | Seat)
    if (
        is_in_reach
        and isinstance(space, spaces.Discrete)
        and not space.start
        and len(branches_of(parts)) == 1
    ):
        function = "lambda env: range(env.action_space.n)"
        if type(simulator) is Seat:
            function = "lambda env, agent: range(env.action_space(agent).n)"
        fix += f', or adopt it: ts.with_mask(env, mask={function}, mask_form="indices")'
    fix += ". If the env takes every action all the same, pass mask=False."
    return Suspect(Doubt.NAME, problem, fix, _ACTION_SPACE)
