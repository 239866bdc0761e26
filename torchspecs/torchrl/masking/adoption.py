"""Searches what shows only on a TorchRL env: its tensordicts, its action spec and its members."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.data import Composite, NonTensor
from torchrl.envs import ActionMask, EnvBase, Transform

from torchspecs._random import random_states_kept
from torchspecs.envs.registry import simulation_of
from torchspecs.errors import MaskShapeError, MaskValueError
from torchspecs.masks.constraints import CONSTRAINT_NAMES
from torchspecs.masks.discovery import names
from torchspecs.masks.discovery.order import doubt_of_order, may_be_sorted
from torchspecs.masks.discovery.places import entry_text
from torchspecs.masks.discovery.request import Doubt, Found, MaskRequest, Suspect
from torchspecs.masks.discovery.rows import first_row
from torchspecs.masks.discovery.search import Source, search
from torchspecs.masks.discovery.state import FirstState
from torchspecs.masks.discovery.suspects import below_a_transform
from torchspecs.masks.discovery.watch import Watch
from torchspecs.masks.values import read_mask
from torchspecs.spec.batch import as_path
from torchspecs.spec.groups import Group, groups_of
from torchspecs.torchrl.envs.wrapped import each_transform, layers, transforms_in
from torchspecs.torchrl.masking.adopted import Adopted, FromPlace, FromSpec, share, spec_masks


class OwnMasks(NamedTuple):
    """By group: what was found, and the masks that `with_mask` has to write itself.

    Attributes:
        doubted: What reads each suspect that shows only on the TorchRL env.
        members: An object whose attributes may yet give a mask, and the watch on it.
    """

    found: dict[str, Found]
    adopted: dict[str, Adopted]
    doubted: Mapping[str, dict[Suspect, FromPlace]] = {}
    members: Mapping[str, tuple[Watch, Any]] = {}


def own_masks(env: EnvBase, request: MaskRequest, below: Mapping[str, Found]) -> OwnMasks:
    """Search `env`, given what was found `below`, in the simulator."""
    own, state = OwnMasks({}, {}), _OneReset(env)
    for name, group in groups_of(env).items():
        if group.branches:
            adopted, own.found[name] = _search(env, group, request, below.get(name), state)
            own.adopted.update({name: adopted} if adopted else {})
    return own._replace(doubted=state.doubted, members=state.members)


class _OneReset:
    """The result of one reset, which is made only if it is needed, and what it leaves in doubt."""

    def __init__(self, env: EnvBase) -> None:
        self._env, self._td = env, None
        self.doubted: dict[str, dict[Suspect, FromPlace]] = defaultdict(dict)
        self.members: dict[str, tuple[Watch, Any]] = {}
        *_, self.base = layers(env)
        self.groups = groups_of(self.base)
        # A mask that is on the spec already may be left over from an earlier state.
        self.old_masks = {name: spec_masks(self.base, one) for name, one in self.groups.items()}

    def of(self, prefix: tuple[str, ...]) -> TensorDictBase:
        """The entries of the group at `prefix`, or those of the root that are in no group."""
        if self._td is None:
            with random_states_kept(self.base), torch.no_grad():
                self._td = self._env.reset()
        td: TensorDictBase = self._td
        others = [one.prefix for one in groups_of(self._env).values() if one.prefix]
        return td.get(prefix) if prefix else td.exclude(*others)


def _search(
    env: EnvBase, group: Group, request: MaskRequest, below: Found | None, state: _OneReset
) -> tuple[Adopted | None, Found]:
    keys = set(env.observation_spec.keys(True))
    blank = below is not None and not below.source and _keeps_base_mask(env, group)
    below = below or Found()
    if request.mask is False:
        offered = keys & {group.mask_key, group.joint_key}
        return Adopted(is_joint=group.joint_key in keys) if offered else None, Found()
    if below.as_asked or not request.names_a_place:
        was_read = below.known or below.as_asked or not request.mask_form
        if below.source and group.mask_key in keys and was_read:
            return None, below
        if blank:
            return None, below
        if not request.mask_form and _is_ready(env, group, keys):
            source = entry_text(group.mask_key, group.prefix)
            return None, Found(source, _order_doubts(env, group, source))
        if below.as_asked:
            return None, Found(suspects=_lost_in_transforms(env, group, keys), as_asked=True)
        request = replace(request, mask=_key_of_action_mask(env, group))
    simulation = simulation_of(env)
    opaque, holder = simulation.is_opaque, simulation.mask_holder()
    promising = _has_promising_key(env, group) or any(map(names.may_name_a_mask, dir(holder)))
    adopted, found = None, below._replace(source=None)
    if request.names_a_place or request.mask_form or promising or opaque:
        try:
            state.of(group.prefix)
        except Exception:
            if request.names_a_place or promising:
                raise
            return None, found  # It needs arguments to reset, or fails again for the caller.
        simulators = [] if holder is None else [holder]
        if opaque or (request.names_a_place and not below.known):
            simulators += [state.base] * opaque + simulation.simulators[:1]
        adopted, found = _search_state(env, group, request, simulators, found, state)
    lost = () if adopted else _lost_in_transforms(env, group, keys)
    return adopted, found._replace(suspects=lost + found.suspects)


def _search_state(
    env: EnvBase,
    group: Group,
    request: MaskRequest,
    simulators: list[Any],
    below: Found,
    state: _OneReset,
) -> tuple[Adopted | None, Found]:
    if isinstance(request.mask, str):
        request = replace(request, mask=request.mask.removeprefix(f"{group.name}."))
    simulators = simulators[-1:] if callable(request.mask) else simulators
    layer = _renumbering_transform(env, group)
    inner = state.groups.get(group.name, group)
    on_spec = spec_masks(state.base, inner) if _may_use_spec(group, request, state) else []
    masked = any(mask is not None for mask in on_spec)
    if masked and layer:
        return None, Found(suspects=(below_a_transform("its action spec", layer),))
    if masked and any(map(_is_new, on_spec, state.old_masks[group.name])):
        return FromSpec(state.base, inner), Found("the action spec")
    suspects, known = {s.problem: s for s in below.suspects}, below.known
    dormant = below.dormant
    agents = (simulation_of(env).group_map or {}).get(group.name, [])
    own = state.of(group.prefix)
    leading = (*own.batch_size[: len(env.batch_size)], *group.agent_shape)
    views = [(own, one, "td") for one in {id(one): one for one in simulators or [None]}.values()]
    if group.prefix and len(groups_of(env)) == 1:
        views.append((state.of(()), None, "root"))
    for observation, simulator, kind in views:
        one_row = partial(_first_row, group, agents, leading)
        first = FirstState(request, group.parts, observation, None, simulator, kind, one_row, layer)
        first.may_reset = isinstance(simulator, EnvBase)
        with random_states_kept(state.base), torch.no_grad():
            source, found = search(first)
        if source and (found.as_asked or not request.names_a_place):
            return FromPlace(source, simulator, agents), found
        known += found.known
        if not below.suspects:
            suspects |= {one.problem: one for one in found.suspects}
        for one in found.suspects:
            # The workers of a batch have found its entries too, and only the batch reads them.
            if one.place and (not below.suspects or one.place.kind in ("td", "root")):
                reader = FromPlace(Source(one.place, first.reader(one.place)), simulator, agents)
                state.doubted[group.name].setdefault(one, reader)
        if simulator is not None and request.mask is None and group.name not in state.members:
            watch = Watch(group.parts)
            watch.begin(first, [place for place in found.dormant if not place.is_entry])
            state.members[group.name] = watch, simulator
            dormant += tuple(place for place in found.dormant if not place.is_entry)
    if masked and not any(one.doubt >= Doubt.NAME for one in suspects.values()):
        return FromSpec(state.base, inner), Found("the action spec")
    return None, Found(suspects=tuple(suspects.values()), known=known, dormant=dormant)


def _order_doubts(env: EnvBase, group: Group, source: str) -> tuple[Suspect, ...]:
    """For a flat mask in the observation of a Gymnasium env that TorchRL wraps."""
    simulator = simulation_of(env).gym_env
    spec = env.observation_spec[group.mask_key]
    if simulator is None or isinstance(spec, Composite):
        return ()
    if not may_be_sorted(group.parts, getattr(simulator, "action_space", None)):
        return ()
    return doubt_of_order(source, spec.zero(), group.parts, None)


def _may_use_spec(group: Group, request: MaskRequest, state: _OneReset) -> bool:
    same_actions = group.name in state.groups and state.groups[group.name].spec == group.spec
    return same_actions and not request.names_a_place


def _renumbering_transform(env: EnvBase, group: Group) -> str | None:
    """The name of a transform, other than TorchRL's casts and renames, that rewrites an action."""
    for one in each_transform(env):
        is_torchrls = type(one).__module__.startswith("torchrl.")
        if not is_torchrls and {*(one.in_keys_inv or ())} & {*group.action_keys}:
            return type(one).__name__
    return None


def _is_new(mask: Any, old: Any) -> bool:
    return mask is not old


def _first_row(group: Group, agents: list[str], leading: tuple[int, ...], value: Any) -> Any:
    return first_row(share(group, agents, value), leading)


def _keeps_base_mask(env: EnvBase, group: Group) -> bool:
    """Whether "action_mask" is the innermost env's, which allows everything if none was found."""
    *_, base = layers(env)
    written = (key for one in transforms_in(env, Transform) for key in one.out_keys or ())
    return group.mask_key in base.observation_spec.keys(True) and group.mask_key not in written


def _is_ready(env: EnvBase, group: Group, keys: set[NestedKey]) -> bool:
    """Whether the env has an "action_mask" that can be read like a rule's result."""
    if group.mask_key not in keys:
        return False
    with suppress(MaskShapeError, MaskValueError):
        read_mask(env.observation_spec[group.mask_key].zero(), group.parts, group.axes(env), "")
        return True
    return False


def _key_of_action_mask(env: EnvBase, group: Group) -> str | None:
    """The key from which TorchRL's `ActionMask` takes the group's mask."""
    for transform in transforms_in(env, ActionMask):
        action, mask = map(as_path, transform.in_keys)
        if [action] == list(map(as_path, group.action_keys)) and mask[:-1] == group.prefix:
            return mask[-1]
    return None


def _has_promising_key(env: EnvBase, group: Group) -> bool:
    """Whether the spec has an entry with a mask's name, or bools in a mask's shape."""
    depth, shape = len(group.prefix), group.mask_shape(env)
    for key, spec in env.observation_spec.items(True, True):
        *path, name = as_path(key)
        if tuple(path[:depth]) != group.prefix or isinstance(spec, NonTensor):
            continue
        fits = tuple(spec.shape) == shape
        if names.is_certain(name) or names.suggests_actions(name):
            return True
        if len(group.branches) > 1 and name not in CONSTRAINT_NAMES and names.could_be_mask(name):
            return True  # It may be for one part of the action.
        if (
            fits
            and name not in CONSTRAINT_NAMES
            and (names.could_be_mask(name) or spec.dtype.itemsize == 1)
        ):
            return True
    return False


def _is_shown(key: NestedKey, env: EnvBase) -> bool:
    return key in env.observation_spec.keys(True, True)


def _lost_in_transforms(env: EnvBase, group: Group, keys: set[NestedKey]) -> tuple[Suspect, ...]:
    """A mask that a layer of `env` has, and that a transform above it drops or renames."""
    for outer, inner in pairwise(layers(env)):
        inside = inner.observation_spec.keys(True, True)
        own = (key for key in inside if as_path(key)[:-1] == group.prefix and key not in keys)
        doubts = {key: _doubt_of_loss(inner, group, key) for key in own}
        if lost := next((key for key, doubt in doubts.items() if doubt), None):
            culprit = next(one for one in each_transform(outer) if _is_shown(lost, one.parent))
            problem = (
                f"the env has the mask {lost!r}, and {type(culprit).__name__} drops or renames it."
            )
            fix = (
                f"Keep {lost!r} in that transform's keys, or give its new name as mask=. To go"
                " without it, pass mask=False."
            )
            return (Suspect(doubts[lost], problem, fix),)
    return ()


def _doubt_of_loss(env: EnvBase, group: Group, key: NestedKey) -> Any:
    if names.is_certain(name := as_path(key)[-1]):
        return Doubt.LOST
    fits = tuple(env.observation_spec[key].shape) == group.mask_shape(env)
    return Doubt.NAME if fits and names.suggests_mask(name) else None
