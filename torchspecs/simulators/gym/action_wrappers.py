"""Maps a mask through the `ActionWrapper`s above it, or refuses it where that cannot be done.

Only a wrapper's `action` is tried out, never its `step`, which may do more than convert. What a
wrapper does in `step`, or in later states, is left to `WrapperGuard`.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from typing import Any, NamedTuple

import numpy as np
from gymnasium import ActionWrapper, spaces
from gymnasium.vector import VectorActionWrapper, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from torchspecs.envs.choices import action_with, choices_in, parts_in
from torchspecs.envs.taps import Listener, is_users_own, listening
from torchspecs.errors import MaskShapeError, MaskValueError
from torchspecs.masks.discovery.native import NativeMask
from torchspecs.masks.discovery.places import ABSENT, Place, member, wrappers_of
from torchspecs.masks.discovery.request import Doubt, Found, MaskRequest, Suspect
from torchspecs.masks.discovery.search import Source
from torchspecs.masks.forms import MaskReader, RawMasks, marginals
from torchspecs.masks.layouts import Parts, branches_of
from torchspecs.simulators.gym.layers import class_names, repeats_actions

OWN_MASK = (
    "Give the mask in the wrapper's own numbers: add a method action_masks() to it, and pass"
    ' mask="action_masks".'
)


class RenumberedReader(MaskReader):
    """Reads a mask over the simulator's choices, and gives one over a wrapper's.

    Attributes:
        inner: Reads the mask as the simulator means it.
        renumbering: The simulator's choice for each of the wrapper's.
        simulator_choices: The size and the start of the simulator's `Discrete`.
    """

    def __init__(
        self,
        renumbering: Sequence[int],
        simulator_choices: tuple[int, int],
        form: str | None,
        source: str,
    ) -> None:
        size, start = simulator_choices
        parts = parts_in(spaces.Discrete(size, start=start))
        named_mask = "mask" in source.lower()
        super().__init__(parts, form, source, named_mask=named_mask)
        self.inner = MaskReader(parts, form, source, named_mask=named_mask)
        self.renumbering = tuple(renumbering)
        self.simulator_choices = simulator_choices
        self._columns = np.array(renumbering)

    def read(self, masks: RawMasks) -> np.ndarray:
        allowed = self.inner.read(masks)
        self.layout = self.inner.layout
        return allowed[:, self._columns]


class _Change(NamedTuple):
    """What a wrapper does to actions. `table` is None unless it is a fixed map of one choice."""

    wrapper: ActionWrapper
    depth: int
    table: list[int] | None


class _Seen(Listener):
    """The mask at one depth: the very object, and its value before a wrapper could edit it."""

    def __init__(self, wrapper: object, place: Place) -> None:
        super().__init__(wrapper)
        self._place = place
        self.mask: object = None
        self.value: object = None

    def saw(self, observation: object, info: object) -> None:
        with suppress(AttributeError):  # Here the observation is no dict.
            self.keep(self._place.read(observation, info, None))

    def keep(self, mask: object) -> None:
        self.mask = mask
        self.value = deepcopy(mask)


def converts_actions(layer: object) -> bool:
    """Whether this is an `ActionWrapper`, Gymnasium's or the old gym's, and not a sticky one."""
    return "ActionWrapper" in class_names(layer) and not repeats_actions(layer)


def follow_action_wrappers(native: NativeMask, env: object) -> None:
    """Have `native` read its mask in the numbers of `env`'s outermost wrapper. May reset `env`."""
    source = native.source_of(0)
    if source is None or source.place.kind == "function":
        return
    outcome = renumbering_in(env, source)
    if isinstance(outcome, Suspect):
        set_aside(native, outcome)
    elif outcome:
        native.replace_source(0, Source(source.place, outcome))


def refuse_vector_action_wrappers(native: NativeMask, vector: VectorEnv) -> None:
    """Set the mask aside if a wrapper of the whole batch changes the choices."""
    source = native.source_of(0)
    if source is None or source.place.kind == "function":
        return
    layers = list(wrappers_of(vector))
    for depth, layer in enumerate(_above(layers, source.place)):
        if isinstance(layer, VectorActionWrapper) and _changes_a_batch(layer):
            masks = _masks_by_depth(layers, source.place) if source.place.is_entry else None
            if masks is None or _is_passed_on(masks, depth, layers):
                problem = (
                    f"{type(layer).__name__} changes the actions, and {source.place} is below it."
                )
                fix = "Wrap each env of the batch in a gymnasium.ActionWrapper in its place."
                set_aside(native, Suspect(Doubt.HIDDEN, problem, f"{fix} Or: {OWN_MASK}"))
                return


def set_aside(native: NativeMask, suspect: Suspect) -> None:
    """Forget the mask that was found. `with_mask` raises, unless it is told of another."""
    native.ask(MaskRequest(mask=False))
    native.found = Found(suspects=(suspect,))


def renumbering_in(env: object, source: Source) -> RenumberedReader | Suspect | None:
    """The reader that follows `env`'s wrappers, or why there is none. None if none is needed."""
    place, reader = source
    layers = list(wrappers_of(env))
    depths = [depth for depth, layer in enumerate(_above(layers, place)) if converts_actions(layer)]
    if not depths:
        return None
    masks = _masks_by_depth(layers, place)
    # A mask that is written above a wrapper, or by it, is in that wrapper's numbers already.
    depths = [depth for depth in depths if _equal(masks[depth + 1].value, masks[0].value)]
    allowed = _read(reader, masks[0].value)
    tried = [_change(layers[depth], depth, allowed) for depth in depths]
    changes = [change for change in tried if change]
    if not changes:
        return None
    mapped = _composed(changes, place, reader.form)
    outer = _read(mapped, masks[0].value) if mapped else None
    is_rewritten = place.is_entry and not _is_passed_on(masks, changes[-1].depth, layers)
    # An equal mask in a new array is a mere copy only if a translation would have changed it.
    if is_rewritten and (outer is None or _equal(outer, allowed)):
        return None
    if mapped and outer is None:
        return None if allowed is not None else mapped  # It fits the wrapper's actions alone.
    below = [seen.value for seen in masks[changes[-1].depth + 1 :] if seen.value is not None]
    if mapped and all(_equal(value, below[0]) for value in below):
        return mapped
    name = type(changes[0].wrapper).__name__
    problem = f"{name} changes the actions in a way that {place}, which is below it, cannot follow."
    return Suspect(Doubt.HIDDEN, problem, OWN_MASK)


def _above(layers: Sequence[object], place: Place) -> Iterator[object]:
    """The wrappers through which the mask at `place` may have come."""
    for layer in layers[:-1]:
        if not place.is_entry and place.name in dir(layer):
            return
        yield layer


def _masks_by_depth(layers: list[Any], place: Place) -> list[_Seen]:
    """The mask that each layer gives after one reset, outermost first."""
    masks = [_Seen(wrapper, place) for wrapper in (None, *layers[:-1])]
    with listening(masks[1:]):
        masks[0].saw(*layers[0].reset())
    for seen, layer in zip(masks, layers, strict=True):
        if not place.is_entry and member(layer, place.name) is not ABSENT:
            seen.keep(place.read(None, None, layer))
    return masks


def _is_passed_on(masks: list[_Seen], depth: int, layers: Sequence[object]) -> bool:
    """Whether the outermost mask is for sure the one from below the wrapper at `depth`."""
    top = masks[0]
    below = masks[depth + 1]
    untouched = top.mask is below.mask or not any(map(is_users_own, map(type, layers[: depth + 1])))
    return untouched and _equal(top.value, below.value)


def _equal(first: Any, second: Any) -> bool:
    if first is None or second is None:
        return False
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_equal(first[k], second[k]) for k in first)
    if isinstance(first, tuple | list) and isinstance(second, tuple | list):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(a is b or _equal(a, b) for a, b in pairs)
    return np.array_equal(first, second)


def _read(reader: MaskReader, value: object) -> np.ndarray | None:
    """One flat mask; None if `value` does not fit the reader's actions."""
    try:
        allowed = reader.read([value])
    except (MaskShapeError, MaskValueError):
        return None
    return (marginals(allowed) if allowed.ndim > 2 else allowed)[0]


def _change(wrapper: ActionWrapper, depth: int, allowed: np.ndarray | None) -> _Change | None:
    """None if the wrapper keeps the choices, or if a mask for its env cannot pass for its own."""
    outer = parts_in(wrapper.action_space)
    inner = parts_in(wrapper.env.action_space)
    sizes = branches_of(outer)
    if allowed is not None and len(allowed) != sum(sizes):
        allowed = None
    if not (_is_one_choice(outer) and _is_one_choice(inner)):
        if allowed is None or sum(branches_of(inner)) != sum(sizes):
            return None
        probes = list(_probes(sizes, allowed))
        keeps = branches_of(inner) == sizes and _sent(wrapper, outer, inner, probes) == probes
        return None if keeps else _Change(wrapper, depth, None)
    probes = [[choice] for choice in range(sizes[0])]
    sent = _sent(wrapper, outer, inner, probes)
    table = [choices[0] for choices in sent]
    if outer == inner and sent == probes:
        return None
    if outer == inner and allowed is not None and _only_replaces_forbidden(table, allowed):
        return None
    is_fixed = sent == _sent(wrapper, outer, inner, probes)
    in_range = all(0 <= choice < inner[0].branches[0] for choice in table)
    return _Change(wrapper, depth, table if is_fixed and in_range else None)


def _only_replaces_forbidden(table: list[int], allowed: np.ndarray) -> bool:
    merges = len(set(table)) < len(table)
    return merges and all(table[choice] == choice for choice in np.flatnonzero(allowed))


def _is_one_choice(parts: Parts) -> bool:
    return len(parts) == 1 and len(parts[0].branches) == 1


def _probes(sizes: Sequence[int], allowed: np.ndarray) -> Iterator[list[int]]:
    """Actions that between them make each allowed choice, with unlike choices side by side."""
    masks = np.split(allowed, np.cumsum(sizes)[:-1])
    options = [np.flatnonzero(mask).tolist() or [0] for mask in masks]
    for turn in range(max(map(len, options))):
        yield [own[(turn + branch) % len(own)] for branch, own in enumerate(options)]


def _sent(wrapper: object, outer: Parts, inner: Parts, probes: list[list[int]]) -> list[list[int]]:
    """The choices that a wrapper passes on for each probe. One that it rejects counts as kept."""
    trial = _stand_alone(wrapper)
    sent = list(probes)
    for index, probe in enumerate(probes):
        with suppress(Exception):
            sent[index] = choices_in(inner, trial.action(action_with(outer, probe)))
    return sent


def _stand_alone(wrapper: object) -> Any:
    """A copy around the same env, so that the wrapper's own counts and logs stay as they are."""
    trial = object.__new__(type(wrapper))
    for name, value in vars(wrapper).items():
        vars(trial)[name] = copy(value) if isinstance(value, list | dict | set) else value
    return trial


def _composed(changes: list[_Change], place: Place, form: str | None) -> RenumberedReader | None:
    tables = [change.table for change in changes if change.table is not None]
    if len(tables) < len(changes):
        return None
    renumbering = tables[0]
    for table in tables[1:]:
        renumbering = [table[choice] for choice in renumbering]
    (part,) = parts_in(changes[-1].wrapper.env.action_space)
    choices = part.branches[0], part.start[0] if part.start else 0
    return RenumberedReader(renumbering, choices, form, str(place))


def _changes_a_batch(wrapper: VectorActionWrapper) -> bool:
    space = wrapper.single_action_space
    outer = parts_in(space)
    inner = parts_in(wrapper.env.single_action_space)
    sizes = branches_of(outer)
    if sizes != branches_of(inner):
        return bool(branches_of(inner))
    trial = _stand_alone(wrapper)
    for probe in _probes(sizes, np.ones(sum(sizes), bool)):
        actions = [action_with(outer, probe)] * wrapper.num_envs
        empty: Any = create_empty_array(space, wrapper.num_envs)
        batch = concatenate(space, actions, empty)
        sent = iterate(wrapper.env.action_space, trial.actions(batch))
        if any(choices_in(inner, action) != probe for action in sent):
            return True
    return False
