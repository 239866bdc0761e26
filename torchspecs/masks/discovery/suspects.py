"""What looks like a mask, by its name or its values, and is not certain enough to be adopted."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from torchspecs.errors import MaskShapeError
from torchspecs.masks.discovery import names
from torchspecs.masks.discovery.places import (
    Place,
    is_collection,
    member_place,
    renumbering_wrapper,
)
from torchspecs.masks.discovery.request import SILENCE, Doubt, Suspect
from torchspecs.masks.discovery.state import FirstState
from torchspecs.masks.forms import tables_that_fit
from torchspecs.masks.layouts import Parts, branches_of, numbers

_MOST_LEVELS = 4


def suspect_at(
    state: FirstState, place: Place, doubt: Doubt, remark: str = "", line: str = ""
) -> Suspect:
    """A suspect with the line that adopts it. With a `line` of its own, it cannot be read as is."""
    renumbered = state.renumbered_by or renumbering_wrapper(state.env, place)
    has_effects = place.kind == "method" and names.makes_something(place.name)
    readable = None if line or renumbered or has_effects else place
    line = line or state.argument_for(place)
    if names.suggests_forbidden(place.name):
        line += ', mask_form="forbidden"'
    evidence = "is named like" if doubt is Doubt.NAME or remark else "has the shape and values of"
    problem = f"The env's {place} {evidence} an action mask, and was not adopted. {remark}"
    fix = f"To adopt it: ts.with_mask(env, {line}). {SILENCE}"
    return Suspect(doubt, problem.strip(), fix, readable, place.name)


def unreadable(place: Place, problem: str) -> Suspect:
    """A suspect that no `mask_form` describes."""
    fix = f"Or pass a function that converts it: mask=lambda env: ... {SILENCE}"
    problem = f"The env offers a mask that cannot be read: {problem}"
    return Suspect(Doubt.NAME, problem, fix, name=place.name)


def below_a_transform(source: str, transform: str) -> Suspect:
    """A mask whose numbers may not be those of the actions that a TorchRL transform takes."""
    problem = f"The env has a mask in {source}, and {transform} changes the actions."
    fix = (
        "Apply that transform above with_mask, and have it renumber the mask too, with"
        f' "action_mask" among its in_keys and out_keys. {SILENCE}'
    )
    return Suspect(Doubt.NAME, problem, fix)


def suspects_in(state: FirstState) -> Iterator[tuple[str, Suspect]]:
    """Each suspect, with its name. No method is called."""
    for place in state.entries:
        with suppress(MaskShapeError):
            if suspect := _by_value(state, place):
                yield place.name, suspect
    for name in state.members:
        # An env does not offer what it keeps private, so that takes a name beyond doubt.
        likely = name[0] != "_" and (names.suggests_mask(name) or names.suggests_actions(name))
        if likely or names.is_certain(name.lstrip("_")):
            with suppress(Exception):  # A property may fail, and then offers nothing.
                if suspect := _member(state, name):
                    yield name, suspect


def dormant_in(state: FirstState) -> Iterator[Place]:
    """The entries and attributes that are named like a mask, and hold None or a table."""
    places = [place for place in state.entries if names.may_name_a_mask(place.name)]
    for name in state.members:
        if name[0] != "_" and names.may_name_a_mask(name):
            with suppress(Exception):  # A property may fail, and then offers nothing.
                found = member_place(state.simulator, name)
                places += [found[0]] if found and found[0].is_stored else []
    for place in places:
        with suppress(MaskShapeError):
            value = state.value(place)
            if value is None or (is_collection(value) and is_table_of_actions(state, place, value)):
                yield place
            elif names.is_certain(place.name) and is_collection(value):
                yield place  # A class's list of all actions, which an episode may replace.


def _member(state: FirstState, name: str) -> Suspect | None:
    found = member_place(state.simulator, name)
    if not found:
        return None
    place, needed = found
    if place.kind == "attribute":
        return _by_value(state, place)
    if not needed:
        return None if names.is_certain(name) else suspect_at(state, place, Doubt.NAME)
    if name[0] == "_" or not (names.is_about_actions(name) or (state.seat and len(needed) == 1)):
        return None  # A helper, such as make_mask(width, height).
    return suspect_at(state, place, Doubt.NAME, line=state.function_for(name, needed))


def _by_value(state: FirstState, place: Place) -> Suspect | None:
    value = state.value(place)
    name = place.name
    if value is None and names.is_certain(name):  # It is refused once it shows.
        return suspect_at(state, place, Doubt.SHAPE, "It is None after a reset; set it there.")
    if not is_collection(value):
        return None
    fits = bool(tables_that_fit(value, state.parts))
    if is_table_of_actions(state, place, value):
        return None
    if fits and (names.could_be_mask(name) or names.is_certain(name)):
        return suspect_at(state, place, Doubt.NAME)
    if names.suggests_mask(name) and _is_added_to_logits(value, state.parts):
        return unreadable(place, f"the values of {place} look as if they are added to the logits.")
    if names.suggests_actions(name):
        return suspect_at(state, place, Doubt.NAME)
    if fits and place.is_entry and _looks_like_a_mask(place, value):
        return suspect_at(state, place, Doubt.SHAPE)
    return None


def is_table_of_actions(state: FirstState, place: Place, value: Any) -> bool:
    """Whether it may be a fixed list of what each action does, such as ["up", "down"]."""
    branches = branches_of(state.parts)
    array = numbers(value)
    lengths = (sum(branches), len(branches)) if len(branches) > 1 else branches
    if "mask" in place.name.lower() or len(value) not in lengths:
        return False
    if place.is_entry:
        return array is None and names.may_list_all_actions(place.name)
    repeats = array is not None and array.ndim == 1 and len(np.unique(array)) < len(array)
    if not place.is_stored or repeats or (array is not None and array.dtype == bool):
        return False
    return names.may_list_all_actions(place.name) or not state.reader(place).readings(value)


def _looks_like_a_mask(place: Place, value: object) -> bool:
    """For a value that fits the actions. Features that are 0 or 1 by chance do not count."""
    arrays = list(_arrays_in(value))
    flat = np.concatenate([array.ravel() for array in arrays]) if arrays else np.zeros(0)
    if not flat.any() or flat.max() > 1:
        return False
    if place.kind == "info" or "info" in place.path[:-1]:
        return flat.dtype.itemsize == 1 or (len(flat) > 2 and not flat.all())
    # A single 1 in an observation is a one-hot position.
    return flat.dtype.itemsize == 1 and flat.sum() > 1


def _is_added_to_logits(value: object, parts: Parts) -> bool:
    array = numbers(value)
    return array is not None and array.shape == (sum(branches_of(parts)),) and array.max() == 0


def _arrays_in(value: Any) -> Iterator[np.ndarray]:
    array = numbers(value)
    if array is not None:
        yield array
    elif value is not None:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays_in(item)


def doubt_of_loss(name: str, *, fits: bool) -> Doubt | None:
    """How sure it is that an observation which a wrapper drops was the mask, if it may have been.

    `fits` says whether it has the mask's shape.
    """
    if names.is_certain(name):
        return Doubt.LOST
    return Doubt.NAME if fits and names.suggests_mask(name) else None


def hidden_mask(observation_spaces: Sequence[object], parts: Parts) -> tuple[Suspect, ...]:
    """A mask that is in an inner env's observation space, and not in the first, the outermost."""
    outer, *inner = observation_spaces
    shown = {path[-1] for path, _ in _subspaces(outer)}
    for path, space in chain.from_iterable(map(_subspaces, inner)):
        fits = getattr(space, "shape", None) == (sum(branches_of(parts)),)
        doubt = None if path[-1] in shown else doubt_of_loss(path[-1], fits=fits)
        if doubt is not None:
            problem = f"a wrapper such as FlattenObservation hides the env's {Place('obs', path)}."
            fix = (
                "Remove it: the policy joins a dict's observations by itself. To go without that"
                " mask, pass mask=False."
            )
            return (Suspect(Doubt.HIDDEN if path == ("action_mask",) else doubt, problem, fix),)
    return ()


def _subspaces(
    space: object, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], object]]:
    if isinstance(space, Mapping) and len(path) < _MOST_LEVELS:
        for name, inner in space.items():
            yield (*path, name), inner
            yield from _subspaces(inner, (*path, name))
