"""Masks that show only on a TorchRL env: in its tensordicts, its action spec or its members."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.data import NonTensor
from torchrl.envs import ActionMask, EnvBase, Transform

from torchspecs.actions.forms import marginals
from torchspecs.actions.groups import Group, as_path, groups_of
from torchspecs.actions.limits import LIMITS, Limits, all_allowed, device_of
from torchspecs.actions.values import read_mask
from torchspecs.envs.masks import names
from torchspecs.envs.masks.places import entry_text
from torchspecs.envs.masks.request import Doubt, Found, MaskRequest, Suspect
from torchspecs.envs.masks.rows import first_row, rows_of
from torchspecs.envs.masks.search import Search, Source
from torchspecs.envs.registry import simulation_of
from torchspecs.envs.wrapped import layers, transforms_in
from torchspecs.errors import MaskShapeError, MaskValueError, listed


class Adopted:
    """Gives a group's own limits in each state. This base sets the env's mask aside.

    Attributes:
        in_state: Whether they follow from the tensordict alone.
    """

    in_state = True

    def __init__(self, *, is_joint: bool) -> None:
        self.is_joint = is_joint

    def limits(self, group: Group, td: TensorDictBase) -> Limits:
        mask = all_allowed(group, td)
        return Limits(
            mask, mask.new_ones(*mask.shape[:-1], *group.branches) if self.is_joint else None
        )


class _FromPlace(Adopted):
    def __init__(self, source: Source, simulator: Any) -> None:
        super().__init__(is_joint=source.reader.is_joint)
        self._source, self._simulator = source, simulator
        # Once it has been overwritten, an "action_mask" in another form cannot be read again.
        self.in_state = source.place.is_entry and source.place.path != ("action_mask",)

    def limits(self, group: Group, td: TensorDictBase) -> Limits:
        (place, reader), leading = self._source, group.leading_shape(td)
        value = place.read(td.get(group.prefix) if group.prefix else td, None, self._simulator)
        if value is None:
            raise MaskValueError(f"the env gave {place} on its first reset, and now gives none.")
        allowed = reader.read(rows_of(_share(group, value), leading, place))
        arrays = (marginals(allowed), allowed) if self.is_joint else (allowed,)
        tensors = (torch.from_numpy(one.reshape(leading + one.shape[1:])) for one in arrays)
        return Limits(*(tensor.to(device_of(td)) for tensor in tensors))


class _FromSpec(Adopted):
    in_state = False

    def __init__(self, env: EnvBase) -> None:
        super().__init__(is_joint=False)
        self._env = env

    def limits(self, group: Group, td: TensorDictBase) -> Limits:
        leading, masks = group.leading_shape(td), []
        for part, mask in zip(group.parts, _spec_masks(self._env, group), strict=True):
            size = sum(part.branches)
            mask = torch.ones(size, dtype=torch.bool) if mask is None else mask
            for_each = mask.numel() == math.prod(leading) * size
            mask = mask.reshape(*leading, size) if for_each else mask.expand(*leading, size)
            masks.append(mask.to(device_of(td)))
        return Limits(torch.cat(masks, -1))


def _spec_masks(env: EnvBase, group: Group) -> list[Any]:
    return [getattr(env.full_action_spec[key], "mask", None) for key in group.action_keys]


def _share(group: Group, value: Any) -> Any:
    """A function of the simulator may give the masks of all groups, by name."""
    return value[group.name] if isinstance(value, Mapping) and group.name in value.keys() else value


class OwnMasks(NamedTuple):
    """By group: what was found, and the masks that `with_mask` has to write itself."""

    found: dict[str, Found]
    adopted: dict[str, Adopted]


def own_masks(env: EnvBase, request: MaskRequest, below: Mapping[str, Found]) -> OwnMasks:
    """Search `env`, given what was found `below`, in the simulator."""
    own, state = OwnMasks({}, {}), _FirstState(env)
    for name, group in groups_of(env).items():
        if group.branches:
            adopted, own.found[name] = _search(env, group, request, below.get(name), state)
            own.adopted.update({name: adopted} if adopted else {})
    return own


class _FirstState:
    """The result of one reset, which is made only if it is needed."""

    def __init__(self, env: EnvBase) -> None:
        self._env, self._td = env, None
        *_, self.base = layers(env)
        self.groups = groups_of(self.base)
        # A mask that is on the spec already may be left over from an earlier state.
        self.old_masks = {name: _spec_masks(self.base, one) for name, one in self.groups.items()}

    def of(self, group: Group) -> TensorDictBase:
        if self._td is None:
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                self._td = self._env.reset()
        td: TensorDictBase = self._td
        others = [one.prefix for one in groups_of(self._env).values() if one.prefix]
        return td.get(group.prefix) if group.prefix else td.exclude(*others)


def _search(
    env: EnvBase, group: Group, request: MaskRequest, below: Found | None, state: _FirstState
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
            return None, Found(entry_text(group.mask_key, group.prefix))
        if below.as_asked:
            return None, Found(suspects=_lost_in_transforms(env, group, keys), as_asked=True)
        request = replace(request, mask=_key_of_action_mask(env, group))
    opaque, promising = simulation_of(env).is_opaque, _has_promising_key(env, group)
    adopted, found = None, below._replace(source=None)
    if request.names_a_place or request.mask_form or promising or opaque:
        try:
            observation = state.of(group)
        except Exception:
            if request.names_a_place or promising:
                raise
            return None, found  # It needs arguments to reset, or fails again for the caller.
        simulators = []
        if opaque or (request.names_a_place and not below.known):
            simulators = [state.base] * opaque + simulation_of(env).simulators[:1]
        adopted, found = _search_state(env, group, request, observation, simulators, found, state)
    lost = () if adopted else _lost_in_transforms(env, group, keys)
    return adopted, found._replace(suspects=lost + found.suspects)


def _search_state(
    env: EnvBase,
    group: Group,
    request: MaskRequest,
    observation: TensorDictBase,
    simulators: list[Any],
    below: Found,
    state: _FirstState,
) -> tuple[Adopted | None, Found]:
    leading = (*observation.batch_size[: len(env.batch_size)], *group.agent_shape)
    if isinstance(request.mask, str):
        request = replace(request, mask=request.mask.removeprefix(f"{group.name}."))
    if callable(request.mask):
        simulators = simulators[-1:]
    same_actions = group.name in state.groups and state.groups[group.name].spec == group.spec
    on_spec = _spec_masks(state.base, group) if same_actions and not request.names_a_place else []
    masked = [mask is not None for mask in on_spec]
    if any(masked) and any(map(_is_new, on_spec, state.old_masks[group.name])):
        return _FromSpec(state.base), Found("the action spec")
    suspects, known = {s.problem: s for s in below.suspects}, below.known
    one_row = partial(_first_row, group, leading)
    for simulator in {id(one): one for one in simulators or [None]}.values():
        source, found = Search(
            request, group.parts, observation, None, simulator, "td", one_row
        ).run()
        if source and (found.as_asked or not request.names_a_place):
            return _FromPlace(source, simulator), found
        known += found.known
        if not below.suspects:
            suspects |= {one.problem: one for one in found.suspects}
    if any(masked) and not any(one.doubt >= Doubt.NAME for one in suspects.values()):
        return _FromSpec(state.base), Found("the action spec")
    return None, Found(suspects=tuple(suspects.values()), known=known)


def _is_new(mask: Any, old: Any) -> bool:
    return mask is not old


def _first_row(group: Group, leading: tuple[int, ...], value: Any) -> Any:
    return first_row(_share(group, value), leading)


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
        if fits and name not in LIMITS and (names.could_be_mask(name) or spec.dtype.itemsize == 1):
            return True
    return False


def _lost_in_transforms(env: EnvBase, group: Group, keys: set[NestedKey]) -> tuple[Suspect, ...]:
    """A mask that a layer of `env` has, and that a transform above it drops or renames."""
    for outer, inner in pairwise(layers(env)):
        inside = inner.observation_spec.keys(True, True)
        own = (key for key in inside if as_path(key)[:-1] == group.prefix and key not in keys)
        if lost := next((key for key in own if names.is_certain(as_path(key)[-1])), None):
            parts = (one for one in outer.transform.modules() if isinstance(one, Transform))
            culprits = [type(one).__name__ for one in parts if not hasattr(one, "transforms")]
            problem = f"the env has the mask {lost!r}, and a transform drops or renames it:"
            fix = (
                f"Keep {lost!r} in that transform's keys, or give its new name as mask=. To go"
                " without it, pass mask=False."
            )
            return (Suspect(Doubt.LOST, f"{problem} {listed(culprits, 6)}.", fix),)
    return ()
