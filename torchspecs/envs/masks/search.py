"""Searches one agent's first state for its mask. It calls only methods known to give one."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from torchspecs.actions.forms import MaskReader, tables_that_fit
from torchspecs.actions.layouts import Parts, branches_of, numbers
from torchspecs.envs.masks import names
from torchspecs.envs.masks.places import (
    Place,
    Seat,
    entry_places,
    member_names,
    member_place,
    renumbers_actions,
)
from torchspecs.envs.masks.request import SILENCE, Doubt, Found, MaskRequest, Suspect
from torchspecs.errors import MaskShapeError, MaskValueError, SetupError

# Whatever is in one of these is the mask, so what cannot be read there is an error.
STANDARD = {'obs["action_mask"]', 'info["action_mask"]', 'td["action_mask"]', "action_masks()"}


class Source(NamedTuple):
    """An adopted mask."""

    place: Place
    reader: MaskReader


@dataclass
class Search:
    """A search in a state that was just reset.

    Attributes:
        simulator: The raw env, or a `Seat` at it.
        observed: What messages call the observation: "obs" or "td".
        one_row: Takes one agent's share of a value that is for a whole batch.
    """

    request: MaskRequest
    parts: Parts
    observation: Any
    info: Any
    simulator: Any
    observed: str = "obs"
    one_row: Callable[[Any], Any] = lambda value: value

    def __post_init__(self) -> None:
        self._env = self.simulator.simulator if type(self.simulator) is Seat else self.simulator
        self._members = [] if self._env is None else member_names(self._env)
        observed, info = entry_places(self.observed, self.observation), self.info
        self._entries = sorted([*observed, *entry_places("info", info)], key=lambda p: len(p.path))
        self._suspects: dict[str, Suspect] = {}

    def run(self) -> tuple[Source | None, Found]:
        """The mask at the place that the user named, or else one that is certain."""
        if self.request.mask is False:
            return None, Found()
        if self.request.names_a_place and (place := self._named_place()):
            source = self._source(place)
            if (value := self._value(place)) is not None:
                source.reader.settle(value)
            return source, Found(str(place), as_asked=True)
        keys = [".".join(place.path) for place in self._entries]
        known = (*keys, *(name for name in self._members if name[0] != "_"))
        sources = filter(None, map(self._adopted, self._certain_places()))
        if first := next(sources, None):
            if doubt := self._disagreement(first, sources):
                return None, Found(suspects=(doubt,), known=known)
            return first, Found(str(first.place), known=known)
        self._look_for_suspects()
        suspects = sorted(self._suspects.values(), key=lambda suspect: -suspect.doubt)
        return None, Found(suspects=tuple(suspects), known=known)

    def _value(self, place: Place) -> Any:
        value = place.read(self.observation, self.info, self.simulator)
        return None if value is None else self.one_row(value)

    def _source(self, place: Place) -> Source:
        form, named_mask = self.request.mask_form, "mask" in place.name.lower()
        return Source(place, MaskReader(self.parts, form, str(place), named_mask=named_mask))

    def _named_place(self) -> Place | None:
        asked = self.request.mask
        if callable(asked):
            return None if self._env is None else self._function_place(asked)
        assert isinstance(asked, str)
        entries = [place for place in self._entries if place.goes_by(asked)]
        if entries := entries or [place for place in self._entries if place.name == asked]:
            return entries[0]
        name = asked.removeprefix("attribute ").removesuffix("()")
        found = self._env is not None and member_place(self.simulator, name)
        if found and found[1]:
            raise SetupError(
                f"mask={asked!r} names a method that needs arguments. Pass a function that gives"
                f" them: {_calling(name, found[1])}."
            )
        return found[0] if found else None

    def _function_place(self, function: Callable[[Any], Any]) -> Place:
        name = getattr(function, "__name__", type(function).__name__)
        place = Place("function", (name,), function)
        try:
            value = self._value(place)
        except AttributeError:  # Gymnasium's wrappers hide the env's own attributes.
            if getattr(self._env, "unwrapped", self._env) is self._env:
                raise
            value = self._value(place := replace(place, unwrapped=True))
        if value is None:
            raise MaskValueError(
                f"the mask function {name!r} returned None. Is a `return` missing?"
            )
        return place

    def _certain_places(self) -> list[Place]:
        entries = [place for place in self._entries if names.is_certain(place.name)]
        # Several nested ones may each be for another agent, or another part of the action.
        nested = [place for place in entries if len(place.path) > 1]
        entries = [place for place in entries if len(nested) < 2 or place not in nested]
        members = []
        # A wrapper that forwards attributes does not list them.
        candidates = dict.fromkeys(
            [*filter(names.is_certain, self._members), *sorted(names.CERTAIN)]
        )
        for name in candidates if self._env is not None else ():
            with suppress(Exception):  # A property may fail, and then offers nothing.
                place, needed = member_place(self.simulator, name) or (None, None)
                if place and (not needed or self._is_standard(place)):
                    members.append(place)
        members.sort(key=lambda place: place.kind != "method")
        return sorted(entries + members, key=lambda place: not self._is_standard(place))

    def _is_standard(self, place: Place) -> bool:
        own_method = self.observed == "obs" and type(self.simulator) is not Seat
        return str(place) in STANDARD and (place.is_entry or own_method)

    def _adopted(self, place: Place) -> Source | None:
        source = self._source(place)
        if self._is_standard(place):
            with suppress(Exception):  # It comes again at the first reset.
                if (value := self._value(place)) is not None:
                    source.reader.settle(value)
            return source
        if not place.is_entry and (wrapper := renumbers_actions(self._env, place.name)):
            doubt = f"{type(wrapper).__name__} changes the actions, so it may not fit them."
            self._suspect(place, Doubt.NAME, doubt)
            return None
        try:
            value = self._value(place)
        except NotImplementedError:
            return None
        except Exception as error:
            self._suspect(place, Doubt.NAME, f"Reading it raised {error!r:.120}.")
            return None
        if not _is_collection(value):
            return None
        try:
            source.reader.settle(value)
        except (MaskShapeError, MaskValueError) as error:
            if source.reader.readings(value):
                self._suspects[place.name] = Suspect(Doubt.AMBIGUOUS, str(error), SILENCE)
            elif not self._is_table_of_actions(place, value):
                fix = f"Pass a function that converts it: mask=lambda env: ... {SILENCE}"
                problem = f"The env offers a mask that cannot be read: {error}"
                self._suspects[place.name] = Suspect(Doubt.NAME, problem, fix)
            return None
        return source

    def _disagreement(self, first: Source, others: Iterator[Source]) -> Suspect | None:
        """Two masks that differ. With several agents, one may be for whoever is to move."""
        if self._is_standard(first.place) or type(self.simulator) is Seat:
            return None
        for other in others:
            one, two = (each.reader.read([self._value(each.place)]) for each in (first, other))
            if one.shape == two.shape and (one != two).any():
                lines = " or ".join(f"mask={self._text_of(each.place)}" for each in (first, other))
                problem = f"the env offers two masks that differ, {first.place} and {other.place}."
                return Suspect(Doubt.AMBIGUOUS, problem, f"Say which is right: pass {lines}.")
        return None

    def _is_table_of_actions(self, place: Place, value: Any) -> bool:
        """Whether it may be a fixed list of what each action does, such as ["up", "down"]."""
        branches = branches_of(self.parts)
        labels = numbers(value) is None and names.may_list_all_actions(place.name)
        return (labels or not place.is_entry) and len(value) in (sum(branches), len(branches))

    def _look_for_suspects(self) -> None:
        for place in self._entries:
            with suppress(MaskShapeError):
                self._judge(place)
        for name in self._members:
            sounds_right = names.suggests_mask(name) or names.suggests_actions(name)
            # An env does not offer what it keeps private, so that takes a name beyond doubt.
            if not ((sounds_right and name[0] != "_") or names.is_certain(name.lstrip("_"))):
                continue
            with suppress(Exception):
                if not (found := member_place(self.simulator, name)):
                    continue
                place, needed = found
                if place.kind == "attribute":
                    self._judge(place)
                elif name[0] != "_" and (needed or not names.is_certain(name)):
                    self._suspect(place, Doubt.NAME, needed=needed)

    def _judge(self, place: Place) -> None:
        value, name = self._value(place), place.name
        if not _is_collection(value):
            return
        fits = bool(tables_that_fit(value, self.parts))
        if fits and (names.could_be_mask(name) or names.is_certain(name)):
            self._suspect(place, Doubt.NAME)
        elif names.suggests_mask(name) and _is_added_to_logits(value, self.parts):
            problem = f"The env's {place} looks like a mask that is added to the logits."
            fix = f"Pass a function that compares it with 0: mask=lambda env: ... {SILENCE}"
            self._suspects.setdefault(name, Suspect(Doubt.NAME, problem, fix))
        elif names.suggests_actions(name):
            listed = bool(self._source(place).reader.readings(value))
            fixed = self._is_table_of_actions(place, value)
            if not (fixed and (not listed or names.may_list_all_actions(name))):
                self._suspect(place, Doubt.NAME)
        elif fits and place.is_entry and _looks_like_a_mask(place, value):
            self._suspect(place, Doubt.SHAPE)

    def _text_of(self, place: Place) -> str:
        """The shortest value of `mask` that names this place, in quotes."""
        alike = [other for other in self._entries if other != place and other.name == place.name]
        return _quoted(str(place) if alike else ".".join(place.path))

    def _suspect(
        self, place: Place, doubt: Doubt, remark: str = "", needed: Collection[str] = ()
    ) -> None:
        line = _calling(place.name, needed) if needed else f"mask={self._text_of(place)}"
        fix = f"To adopt it: ts.with_mask(env, {line})"
        if names.suggests_forbidden(place.name):
            fix += ', with mask_form="forbidden" if it marks what is not allowed'
        evidence = "is named like" if doubt is Doubt.NAME else "has the shape and values of"
        problem = f"The env's {place} {evidence} an action mask, and was not adopted. {remark}"
        self._suspects.setdefault(place.name, Suspect(doubt, problem.strip(), f"{fix}. {SILENCE}"))


def _quoted(text: str) -> str:
    return repr(text) if '"' in text else json.dumps(text, ensure_ascii=False)


def _calling(name: str, needed: Collection[str]) -> str:
    return f"mask=lambda env: env.{name}({', '.join(needed)})"


def _is_collection(value: Any) -> bool:
    """Whether it has items, unlike a flag, a count or a space."""
    if hasattr(value, "shape"):
        return hasattr(value, "dtype") and hasattr(value, "tolist") and len(value.shape) > 0
    return isinstance(value, Collection) and not isinstance(value, str | bytes)


def _looks_like_a_mask(place: Place, value: Any) -> bool:
    """For a value that fits the actions. Features that are 0 or 1 by chance do not count."""
    arrays = list(_arrays_in(value))
    flat = np.concatenate([array.ravel() for array in arrays]) if arrays else np.zeros(0)
    if not flat.any() or flat.max() > 1:
        return False
    if place.kind == "info" or "info" in place.path[:-1]:
        return flat.dtype.itemsize == 1 or (len(flat) > 2 and not flat.all())
    # A single 1 in an observation is a one-hot position.
    return flat.dtype.itemsize == 1 and flat.sum() > 1


def _is_added_to_logits(value: Any, parts: Parts) -> bool:
    array = numbers(value)
    return array is not None and array.shape == (sum(branches_of(parts)),) and array.max() == 0


def _arrays_in(value: Any) -> Iterator[np.ndarray]:
    if (array := numbers(value)) is not None:
        yield array
    elif value is not None:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays_in(item)


def hidden_mask(observation_spaces: list[Any]) -> tuple[Suspect, ...]:
    """A mask that is in an inner env's observation space, and not in the first, the outermost."""
    outer, *inner = [
        space.keys() if isinstance(space, Mapping) else () for space in observation_spaces
    ]
    for name in (name for keys in inner for name in keys if name not in outer):
        if names.is_certain(name):
            problem = f'a wrapper such as FlattenObservation hides the env\'s obs["{name}"].'
            fix = (
                "Remove it: the policy joins a dict's observations by itself. To go without that"
                " mask, pass mask=False."
            )
            return (Suspect(Doubt.HIDDEN if name == "action_mask" else Doubt.LOST, problem, fix),)
    return ()
