"""Finds in a simulator's observation the entries that a network, a hook or a critic reads."""

import math
from collections.abc import Collection, Mapping

import numpy as np
from numpy import ndarray
from torch import Tensor
from torchrl.data import NonTensor

from torchspecs.envs.codecs import Shape
from torchspecs.errors import SetupError, SpecError, UnknownNameError, listed, unknown_name
from torchspecs.masks.constraints import CONSTRAINT_NAMES
from torchspecs.observations.feed import Feed
from torchspecs.observations.selection import BOOKKEEPING, MISSIONS, ImageOrigin, dotted, raw_key
from torchspecs.policy.actor import Actor
from torchspecs.policy.inference.entries import Entry, ImageEntry, find, is_list_of_records
from torchspecs.spec.batch import Key, as_path

Tensors = dict[Key, Tensor]
# What the adapters call an observation that is no dict.
_UNNAMED = ("observation", "pixels")


class ObservationReader:
    """For one group.

    Attributes:
        own: What reads one step of each of an agent's entries.
        shared: The same for the entries outside the group, such as a global "state".
        stackings: The entries of `own` that a network sees several steps of.
    """

    def __init__(self, actor: Actor) -> None:
        spec = actor.spec
        group = actor.group
        selection = spec.selection
        self._group = group
        self._missions = spec.missions
        keys = _observed_keys(actor)
        in_group = spec.observation_keys(group.prefix)
        own = [key for key in keys if key in in_group]
        selected = {*selection.images, *selection.vectors}
        fed = [key for key in own if key in selection.images or key in selection.stackings]
        feeds = {key: Feed.of(selection, key, spec.observation(key, group)) for key in fed}
        self._paths = {key: as_path(key)[len(group.prefix) :] for key in own}
        # A selection may have renamed an observation that had one of these names.
        unused = [name for name in _UNNAMED if group.key(name) not in in_group]
        # Dependent rules read an image or a stacked vector as it was, under a key of its own.
        self._sources = {key: key for key in own}
        for key in fed:
            earlier = [group.key(name) for name in unused] if key in selected else []
            self._sources.update({raw_key(name): key for name in (key, *earlier)})

        origins = [ImageOrigin(*fields) for fields in selection.origins]
        self._rendered = [origin.key for origin in origins if origin.source is None]
        starts = actor.native.starts
        self.own: dict[Key, Entry | ImageEntry] = {}
        for key in own:
            name = ".".join(self._paths[key])
            if key in selection.images:
                self.own[key] = ImageEntry(name, feeds[key], is_rendered=key in self._rendered)
                continue
            source = self._sources[key]
            start = starts.get(self._paths[source])
            if start is None and source in selected and "observation" in unused:
                start = starts.get(("observation",))
            leaf = spec.observation(key, group)
            self.own[key] = Entry(name, leaf[0] if key in feeds else leaf, start)
        outside = [key for key in keys if key not in own]
        self.shared = {key: Entry(dotted(key), spec.observation(key, None)) for key in outside}
        self.stackings = {key: one.stacking for key, one in feeds.items() if one.stacking.size > 1}

        # An observation with no name stands for the net's one input.
        inputs = [key for key in actor.net.in_keys if key in own]
        inputs = [key for key in inputs if self._paths[key][0] not in BOOKKEEPING]
        inputs = [key for key in inputs if key not in self._rendered] or inputs
        self._sole_input = inputs[0] if len(inputs) == 1 else None
        self._earlier_names = unused if self._sole_input in selected else []
        items = {path[1] for path in self._paths.values() if path[0] == "observation" and path[1:]}
        self._tuple_size = len(items) if all(item.isdigit() for item in items) else 0
        shaped = actor.net.shaped
        self._padded_with_nan = shaped.shared_axes if shaped and shaped.reads_mask else {}

    def read(
        self, observation: object, mission: object, needed: Collection[Key], *, others: bool
    ) -> tuple[Tensors, Shape]:
        """An agent's `needed` entries as `[rows, ...]`, and the axes that make up the rows.

        With `others`, also each other entry that the observation has.
        """
        if self._tuple_size and isinstance(observation, tuple | list | ndarray):
            self._check_length(observation)
        missions = {} if mission is None else self._mission_entries(mission)
        tensors: Tensors = {}
        shapes: dict[Key, Shape] = {}
        for key, entry in self.own.items():
            is_needed = key in needed
            if not (is_needed or others):
                continue
            value = missions[key] if key in missions else self._find(observation, key)
            if value is not None:
                refuse_nan = is_needed and key not in self._padded_with_nan
                tensors[key], shapes[key] = entry.read(value, refuse_nan=refuse_nan)
            elif is_needed and key != self._group.active_key:
                raise self._missing(observation, key)
        distinct = set(shapes.values())
        return (tensors, distinct.pop()) if len(distinct) == 1 else self._aligned(tensors, shapes)

    def read_shared(
        self, state: object, teammates: Tensors, needed: Collection[Key], batch: Shape
    ) -> Tensors:
        """`[prod(batch), ...]` tensors from the global state, or from a dict of root entries."""
        if not isinstance(state, Mapping):
            state = {"state": state}
        tensors = {}
        for key, entry in self.shared.items():
            path = as_path(key)
            value = teammates[key] if key in teammates else find(state, path)
            if value is None and path[0] == "state" and path[1:]:
                value = find(state, path[1:])
            if value is None and key in needed:
                example = "env.state()" if path[0] == "state" else f"{{{entry.name!r}: ...}}"
                raise SetupError(
                    f"{entry.name!r} is needed too, and is no part of an agent's observation. Pass"
                    f" it as `state`, as in state={example}."
                )
            if value is None:
                continue
            tensor, leading = entry.read(value, refuse_nan=key in needed)
            if leading and leading != batch:
                raise SpecError(
                    f"{entry.name!r} has the batch axes {list(leading)}; expected"
                    f" {list(batch)}: one for each env, as the observation has them."
                )
            tensors[key] = tensor if leading else tensor.repeat_interleave(math.prod(batch), 0)
        return tensors

    def _check_length(self, observation: tuple | list | ndarray) -> None:
        is_batch = isinstance(observation, list) and is_list_of_records(observation)
        for one in observation if is_batch else [observation]:
            has_items = getattr(one, "ndim", 1) and not isinstance(one, Mapping)
            if has_items and len(one) != self._tuple_size:
                raise SpecError(
                    f"the observation has {len(one)} items; expected a tuple of {self._tuple_size}."
                    " For a batch, pass a tuple of arrays or a list of tuples."
                )

    def _find(self, observation: object, key: Key) -> object:
        source = self._sources[key]
        path = self._paths[source]
        if type(observation) is ndarray and source == self._sole_input and len(path) == 1:
            return observation
        if type(observation) is dict and len(own := self._paths[key]) == 1:
            value = observation.get(own[0])  # The first of the places below.
            if value is not None:
                return value
        first = observation[0] if is_list_of_records(observation) else observation
        if not isinstance(first, Mapping):
            if path[0] == "observation":
                return find(observation, path[1:])
            return observation if source == self._sole_input else None
        places = [self._paths[key], path]
        if path[0] == "observation" and path[1:]:
            places.append(path[1:])
        elif source == self._sole_input:
            places += [(name,) for name in self._earlier_names]
        for place in places:
            value = find(observation, place)
            if value is not None:
                return value
        return None

    def _aligned(self, tensors: Tensors, shapes: dict[Key, Shape]) -> tuple[Tensors, Shape]:
        """One mission may serve a whole batch, and one number may come as an array of one."""
        observed = [key for key in shapes if self._paths[key][0] not in MISSIONS]
        if not shapes:
            return tensors, ()
        first = min(observed or shapes, key=lambda key: len(shapes[key]))
        leading = shapes[first]
        for key, shape in shapes.items():
            if key not in observed and not shape:
                tensors[key] = tensors[key].repeat_interleave(math.prod(leading), 0)
            elif shape not in (leading, (*leading, 1)):
                raise SpecError(
                    f"the observation {self.own[key].name!r} has the batch axes {list(shape)}, and"
                    f" {self.own[first].name!r} has {list(leading)}. Give every entry the same"
                    f" ones; without any, their shapes are {list(self.own[key].spec.shape)} and"
                    f" {list(self.own[first].spec.shape)}."
                )
        return tensors, leading

    def _mission_entries(self, mission: object) -> dict[Key, object]:
        mission_key = self._group.key("mission")
        if mission_key not in self.own:
            raise SetupError(
                "this policy was built on an env without missions. Leave out `mission`."
            )
        names = np.asarray(mission) if isinstance(mission, str | list | tuple | ndarray) else None
        if names is None or names.dtype.kind != "U":
            return {mission_key: mission}
        if not self._missions:
            raise UnknownNameError(
                f"this policy does not know its missions by name, so not {mission!r:.60}. Pass the"
                " mission's number: its place in the list that it was trained on."
            )
        for name in names.ravel().tolist():
            if name not in self._missions:
                raise UnknownNameError(unknown_name("mission", name, self._missions))
        numbers = np.array([self._missions[name] for name in names.flat]).reshape(*names.shape, 2)
        return {mission_key: numbers[..., 0], self._group.key("scenario"): numbers[..., 1]}

    def _missing(self, observation: object, key: Key) -> SetupError:
        name = self.own[key].name
        if name == "mission":
            return SetupError(
                "this policy reads the agent's mission. Pass its name or its number as `mission=`."
            )
        if name == "scenario":
            return SetupError(
                'this policy reads the scenario. Pass mission="scenario/mission", or put the'
                ' scenario\'s number into the observation, a dict, as "scenario".'
            )
        found = f"is a {type(observation).__name__}"
        if isinstance(observation, Mapping):
            found = f"has the keys {listed(list(observation.keys()), 12)}"
        value = "env.render()" if key in self._rendered else "..."
        return SetupError(
            f"the policy reads {name!r}, and the observation {found}. Pass it as the env gave"
            f" it in training, or as a dict with {{{name!r}: {value}}}."
        )


def _observed_keys(actor: Actor) -> list[Key]:
    """The tensors that come from the caller's observation or state."""
    made_here = {*actor.memory_keys, "is_init"}
    return [
        key
        for key, leaf in actor.spec.observation_spec.items(True, True)
        if not (isinstance(leaf, NonTensor) or -1 in leaf.shape or key in made_here)
        and as_path(key)[-1] not in CONSTRAINT_NAMES
    ]
