"""Shows the search for a mask what only a TorchRL env has: its tensordict, spec and members.

A reset of such an env may be slow, or start processes. So it is made only if its specs leave room
for a mask that has not been found in the simulator.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite, NonTensor
from torchrl.envs import ActionMask, EnvBase

from torchspecs._random import random_states_kept
from torchspecs.envs.registry import simulation_of
from torchspecs.errors import MaskShapeError, MaskValueError
from torchspecs.masks.constraints import CONSTRAINT_NAMES
from torchspecs.masks.discovery import names
from torchspecs.masks.discovery.guard import Lookout
from torchspecs.masks.discovery.order import doubt_of_order, may_be_sorted
from torchspecs.masks.discovery.places import Kind, Place
from torchspecs.masks.discovery.request import Doubt, Found, MaskRequest, Suspect
from torchspecs.masks.discovery.rows import first_row
from torchspecs.masks.discovery.search import Source, search
from torchspecs.masks.discovery.state import FirstState
from torchspecs.masks.discovery.suspects import below_a_transform, doubt_of_loss
from torchspecs.masks.discovery.watch import Watch
from torchspecs.masks.values import read_mask
from torchspecs.spec.batch import Key, as_path
from torchspecs.spec.groups import Group, groups_of
from torchspecs.torchrl.envs.wrapped import each_transform, innermost, layers, transforms_in
from torchspecs.torchrl.masking.adopted import (
    Adopted,
    FromPlace,
    FromSpec,
    SetAside,
    share,
    spec_masks,
)
from torchspecs.torchrl.masking.lookouts import among_members, at_place


@dataclass
class Searched:
    """The result for one group of a TorchRL env.

    Attributes:
        found: What the search of the simulator and this one have found together.
        adopted: Reads a mask that `with_mask` has to put beside the actions itself.
        doubted: What follows each suspect that shows only on the TorchRL env.
        members: What follows the attributes that may yet give a mask.
    """

    found: Found
    adopted: Adopted | None = None
    doubted: dict[Suspect, Lookout] = field(default_factory=dict)
    members: Lookout | None = None


def own_masks(
    env: EnvBase, request: MaskRequest, below: Mapping[str, Found]
) -> dict[str, Searched]:
    """Search each group with discrete actions, given what was found `below`, in the simulator."""
    searcher = _Searcher(env)
    return {
        name: searcher.search(group, request, below.get(name))
        for name, group in groups_of(env).items()
        if group.branches
    }


class _Searcher:
    def __init__(self, env: EnvBase) -> None:
        self._env = env
        self._keys = set(env.observation_spec.keys(True))
        self._simulation = simulation_of(env)
        self._base = innermost(env)
        self._base_groups = groups_of(self._base)
        # A mask that is on the spec already may be left over from an earlier state.
        self._old_spec_masks = {
            name: spec_masks(self._base, group) for name, group in self._base_groups.items()
        }

    @cached_property
    def _first_state(self) -> TensorDictBase:
        with random_states_kept(self._base), torch.no_grad():
            return self._env.reset()

    def search(self, group: Group, request: MaskRequest, below: Found | None) -> Searched:
        if request.mask is False:
            is_joint = group.joint_key in self._keys
            is_offered = is_joint or group.mask_key in self._keys
            return Searched(Found(), SetAside(is_joint=is_joint) if is_offered else None)
        found = below or Found()
        if found.as_asked or not request.names_a_place:
            settled = self._from_specs(group, request, below)
            if settled is not None:
                return Searched(settled)
            request = replace(request, mask=self._key_of_action_mask(group))
        searched = self._after_reset(group, request, found._replace(source=None))
        if searched is None:
            return Searched(found._replace(source=None))
        if searched.adopted is None:
            suspects = self._lost_in_transforms(group) + searched.found.suspects
            searched.found = searched.found._replace(suspects=suspects)
        return searched

    def _from_specs(self, group: Group, request: MaskRequest, below: Found | None) -> Found | None:
        """The result, if the simulator's search and the specs settle it."""
        if below and below.source:
            was_read = bool(below.known) or below.as_asked or not request.mask_form
            if was_read and group.mask_key in self._keys:
                return below
        elif below and self._keeps_base_mask(group):
            return below
        if not request.mask_form and self._has_plain_mask(group):
            source = str(Place("td", ("action_mask",)))
            return Found(source, self._order_doubts(group, source))
        if below and below.as_asked:
            return Found(suspects=self._lost_in_transforms(group), as_asked=True)
        return None

    def _after_reset(self, group: Group, request: MaskRequest, below: Found) -> Searched | None:
        """Search a first state if that may show a mask. None if the env cannot be reset."""
        simulation = self._simulation
        holder = simulation.mask_holder()
        has_member = any(map(names.may_name_a_mask, dir(holder)))
        is_expected = request.names_a_place or has_member or self._has_promising_entry(group)
        if not (is_expected or request.mask_form or simulation.is_opaque):
            return Searched(below)
        try:
            self._entries_of(group.prefix)
        except Exception:
            if is_expected:
                raise
            return None  # It needs arguments to reset, or fails again for the caller.

        holders = [] if holder is None else [holder]
        if simulation.is_opaque:
            holders.append(self._base)
        if simulation.is_opaque or (request.names_a_place and not below.known):
            holders += simulation.simulators[:1]
        if callable(request.mask):
            holders = holders[-1:]
        elif isinstance(request.mask, str):
            request = replace(request, mask=request.mask.removeprefix(f"{group.name}."))
        return self._in_first_state(group, request, holders, below)

    def _in_first_state(
        self, group: Group, request: MaskRequest, holders: list[object], below: Found
    ) -> Searched:
        renumbered_by = self._renumbering_transform(group)
        on_spec, is_new = self._on_spec(group, request)
        if on_spec and renumbered_by:
            return Searched(Found(suspects=(below_a_transform("its action spec", renumbered_by),)))
        if on_spec and is_new:
            return on_spec

        agents = (self._simulation.group_map or {}).get(group.name, [])
        result = Searched(below)
        suspects = {suspect.problem: suspect for suspect in below.suspects}
        known = below.known
        dormant = below.dormant
        for state in self._views(group, request, holders, agents, renumbered_by):
            with random_states_kept(self._base), torch.no_grad():
                source, found = search(state)
            if source and (found.as_asked or not request.names_a_place):
                return Searched(found, FromPlace(source, state.simulator, agents))
            known += found.known
            if not below.suspects:
                suspects |= {suspect.problem: suspect for suspect in found.suspects}
            for suspect in found.suspects:
                place = suspect.place
                # The workers of a batch have found its entries too, and only the batch reads them.
                if place and (not below.suspects or place.kind in ("td", "root")):
                    reader = FromPlace(Source(place, state.reader(place)), state.simulator, agents)
                    result.doubted.setdefault(suspect, partial(at_place, suspect, reader, group))
            if state.simulator is not None and request.mask is None and result.members is None:
                members = tuple(place for place in found.dormant if not place.is_entry)
                watch = Watch(group.parts)
                watch.begin(state, members)
                result.members = partial(among_members, watch, state.simulator, group)
                dormant += members

        if on_spec and not any(suspect.stops_the_program for suspect in suspects.values()):
            return on_spec
        result.found = Found(suspects=tuple(suspects.values()), known=known, dormant=dormant)
        return result

    def _views(
        self,
        group: Group,
        request: MaskRequest,
        holders: list[object],
        agents: list[str],
        renumbered_by: str | None,
    ) -> Iterator[FirstState]:
        """The group's entries beside each holder's members, and then those of the root."""
        own = self._entries_of(group.prefix)
        leading = (*own.batch_size[: self._env.ndim], *group.agent_shape)

        def one_row(value: object) -> object:
            return first_row(share(group, agents, value), leading)

        def view(entries: TensorDictBase, holder: object, kind: Kind) -> FirstState:
            state = FirstState(request, group.parts, entries, None, holder, kind, one_row)
            state.renumbered_by = renumbered_by
            state.may_reset = isinstance(holder, EnvBase)
            return state

        for holder in {id(one): one for one in holders or [None]}.values():
            yield view(own, holder, "td")
        if group.prefix and len(groups_of(self._env)) == 1:
            yield view(self._entries_of(()), None, "root")

    def _entries_of(self, prefix: tuple[str, ...]) -> TensorDictBase:
        """The first entries of the group at `prefix`, or those of the root that are in no group."""
        if prefix:
            return self._first_state.get(prefix)
        others = [group.prefix for group in groups_of(self._env).values() if group.prefix]
        return self._first_state.exclude(*others)

    def _on_spec(self, group: Group, request: MaskRequest) -> tuple[Searched | None, bool]:
        """The mask on the innermost action spec, and whether the reset has put it there."""
        inner = self._base_groups.get(group.name)
        if request.names_a_place or inner is None or inner.spec != group.spec:
            return None, False
        masks = spec_masks(self._base, inner)
        if all(mask is None for mask in masks):
            return None, False
        pairs = zip(masks, self._old_spec_masks[group.name], strict=True)
        is_new = any(mask is not old for mask, old in pairs)
        return Searched(Found("the action spec"), FromSpec(self._base, inner)), is_new

    def _renumbering_transform(self, group: Group) -> str | None:
        """The name of a transform that rewrites an action. TorchRL's own only cast and rename."""
        for transform in each_transform(self._env):
            is_torchrls = type(transform).__module__.startswith("torchrl.")
            if not is_torchrls and set(transform.in_keys_inv or ()) & set(group.action_keys):
                return type(transform).__name__
        return None

    def _keeps_base_mask(self, group: Group) -> bool:
        """Whether "action_mask" is the innermost env's, which allows all if none was found."""
        written = [key for one in each_transform(self._env) for key in one.out_keys or ()]
        is_offered = group.mask_key in self._base.observation_spec.keys(True)
        return is_offered and group.mask_key not in written

    def _has_plain_mask(self, group: Group) -> bool:
        """Whether the env has an "action_mask" that can be read like a rule's result."""
        if group.mask_key not in self._keys:
            return False
        blank = self._env.observation_spec[group.mask_key].zero()
        try:
            read_mask(blank, group.parts, group.axes(self._env), "")
        except (MaskShapeError, MaskValueError):
            return False
        return True

    def _order_doubts(self, group: Group, source: str) -> tuple[Suspect, ...]:
        """For a flat mask in the observation of a Gymnasium env that TorchRL wraps."""
        simulator = self._simulation.gym_env
        spec = self._env.observation_spec[group.mask_key]
        if simulator is None or isinstance(spec, Composite):
            return ()
        if not may_be_sorted(group.parts, getattr(simulator, "action_space", None)):
            return ()
        return doubt_of_order(source, spec.zero(), group.parts, None)

    def _key_of_action_mask(self, group: Group) -> str | None:
        """The key from which TorchRL's `ActionMask` takes the group's mask."""
        for transform in transforms_in(self._env, ActionMask):
            action, mask = map(as_path, transform.in_keys)
            if [action] == list(map(as_path, group.action_keys)) and mask[:-1] == group.prefix:
                return mask[-1]
        return None

    def _has_promising_entry(self, group: Group) -> bool:
        """Whether the spec has an entry with a mask's name, or bools in a mask's shape."""
        for key, spec in self._env.observation_spec.items(True, True):
            *path, name = as_path(key)
            if tuple(path[: len(group.prefix)]) != group.prefix or isinstance(spec, NonTensor):
                continue
            if names.is_certain(name) or names.suggests_actions(name):
                return True
            if name in CONSTRAINT_NAMES:
                continue
            fits = tuple(spec.shape) == group.mask_shape(self._env)
            # With several branches, it may be for one part of the action.
            if names.could_be_mask(name) and (fits or len(group.branches) > 1):
                return True
            if fits and spec.dtype.itemsize == 1:
                return True
        return False

    def _lost_in_transforms(self, group: Group) -> tuple[Suspect, ...]:
        """A mask that a layer of the env has, and that a transform above it drops or renames."""
        for outer, inner in pairwise(layers(self._env)):
            for key, spec in inner.observation_spec.items(True, True):
                *path, name = as_path(key)
                if tuple(path) != group.prefix or key in self._keys:
                    continue
                doubt = doubt_of_loss(name, fits=tuple(spec.shape) == group.mask_shape(inner))
                if doubt is not None:
                    return (_lost(key, outer, doubt),)
        return ()


def _lost(key: Key, env: EnvBase, doubt: Doubt) -> Suspect:
    culprit = next(
        transform
        for transform in each_transform(env)
        if key in transform.parent.observation_spec.keys(True, True)
    )
    problem = f"the env has the mask {key!r}, and {type(culprit).__name__} drops or renames it."
    fix = (
        f"Keep {key!r} in that transform's keys, or give its new name as mask=. To go without it,"
        " pass mask=False."
    )
    return Suspect(doubt, problem, fix)
