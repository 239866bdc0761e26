"""Masks that are each for one part of the action, such as `info["move_mask"]`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torchspecs.masks.discovery import names
from torchspecs.masks.discovery.places import Place, is_collection, member_place
from torchspecs.masks.discovery.state import FirstState
from torchspecs.masks.forms import readings, tables_that_fit
from torchspecs.masks.layouts import Parts
from torchspecs.spec.parts import ActionPart, Path
from torchspecs.spec.write_spaces import nest


@dataclass(frozen=True)
class PartPlaces(Place):
    """Several places, read as one mask that is nested like the action space.

    Attributes:
        by_part: Each part's path in the action, and its place. None leaves a part unrestricted.
    """

    by_part: tuple[tuple[Path, Place | None], ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "is_entry", all(place.is_entry for place in self.places))

    def __str__(self) -> str:
        return f"mask by part ({', '.join(map(str, self.places))})"

    @property
    def places(self) -> list[Place]:
        return [place for _, place in self.by_part if place]

    @property
    def is_certain(self) -> bool:
        """Whether each is named for its part, and can be read without calling anything."""
        return all(
            place.kind != "method" and names.is_mask_of(place.name, path[-1])
            for path, place in self.by_part
            if place
        )

    def has_one_form(self, state: FirstState) -> bool:
        """Whether one `mask_form` can describe them all, as far as that shows without a call."""
        if len({names.suggests_forbidden(place.name) for place in self.places}) > 1:
            return False
        if any(place.kind == "method" for place in self.places):
            return True
        return bool(state.reader(self).readings(state.value(self)))

    def goes_by(self, text: str) -> bool:
        return text == str(self) or any(place.goes_by(text) for place in self.places)

    def read(
        self, observation: object, info: object, simulator: object, arguments: object = ()
    ) -> Any:
        values = {place: place.read(observation, info, simulator) for place in self.places}
        if any(value is None for value in values.values()):
            return None
        return nest([(path, values[place] if place else None) for path, place in self.by_part])


def part_places(state: FirstState) -> tuple[PartPlaces | None, list[Place]]:
    """The masks whose part is known, as one place, and those that may be for several parts."""
    slots = _slots(state.parts)
    chosen: dict[Path, Place] = {}
    unplaced = []
    for place in _candidates(state) if len(slots) > 1 else ():
        paths: list[Path] = []
        with suppress(Exception):  # A property may fail, and then offers nothing.
            paths = _paths_that_fit(state, place, slots)
        if len(paths) == 1:
            chosen.setdefault(paths[0], place)
        elif paths:
            unplaced.append(place)
    if not chosen:
        return None, unplaced
    first = next(iter(chosen.values()))
    by_part = tuple((path, chosen.get(path)) for path in slots)
    return PartPlaces(first.kind, first.path, by_part=by_part), unplaced


def fits_a_part(value: object, parts: Parts) -> bool:
    """Whether `value` has the form of a mask for one part, or one branch, of the action."""
    return any(part.branches and tables_that_fit(value, [part]) for part in _slots(parts).values())


def _slots(parts: Parts) -> dict[Path, ActionPart]:
    """What may have a mask of its own, each as an action by itself."""
    first = parts[0]
    if first.path or first.form != "multi_discrete" or len(first.shape) != 1:
        return {part.path: replace(part, path=()) for part in parts}
    return {
        (index,): ActionPart((), "discrete", (), first.dtype, (size,), first.start[index:][:1])
        for index, size in enumerate(first.branches)
    }


def _candidates(state: FirstState) -> Iterator[Place]:
    yield from (place for place in state.entries if names.could_be_mask(place.name))
    for name in state.members:
        if name[0] != "_" and names.could_be_mask(name):
            with suppress(Exception):
                found = member_place(state.simulator, name)
                if found and not found[1]:
                    yield found[0]


def _paths_that_fit(state: FirstState, place: Place, slots: dict[Path, ActionPart]) -> list[Path]:
    discrete = {path: part for path, part in slots.items() if part.branches}
    named = [path for path in discrete if names.offers_part(place.name, path[-1])]
    if place.kind == "method":
        return named
    value = state.value(place)
    if not is_collection(value):
        return []
    named_mask = "mask" in place.name.lower()
    if named:
        return [p for p in named if readings(value, [slots[p]], None, named_mask=named_mask)]
    if not named_mask or (len(discrete) > 1 and tables_that_fit(value, state.parts)):
        return []
    return [path for path, part in discrete.items() if tables_that_fit(value, [part])]
