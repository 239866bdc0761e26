"""Reads a simulator's observation into the entries that a network, a hook or a critic takes."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy import ndarray
from tensordict import NestedKey
from torchrl.data import NonTensor

from torchspecs.errors import SetupError, SpecError, UnknownNameError, listed, unknown_name
from torchspecs.masks.constraints import CONSTRAINT_NAMES
from torchspecs.observations.selection import BOOKKEEPING, MISSIONS, ImageOrigin, dotted, raw_key
from torchspecs.policy.actor import Actor
from torchspecs.policy.inference.cameras import Camera
from torchspecs.policy.inference.entries import Entry, Shape, find, is_list_of_records
from torchspecs.spec.batch import as_path

Arrays = dict[NestedKey, ndarray]
_UNNAMED = ("observation", "pixels")


class ObservationReader:
    """For one group.

    Attributes:
        own: What reads each of an agent's entries.
        shared: The same for the entries outside the group, such as a global "state".
    """

    def __init__(self, actor: Actor) -> None:
        spec, group = actor.spec, actor.group
        self._group, self._missions, selection = group, spec.missions, spec.selection
        self._selected, starts = {*selection.images, *selection.vectors}, actor.native.starts
        origins = {one[0]: ImageOrigin(*one) for one in selection.origins}
        written = {*actor.memory_keys, "is_init", group.active_key}
        keys = [
            key
            for key, leaf in spec.observation_spec.items(True, True)
            if not (isinstance(leaf, NonTensor) or -1 in leaf.shape or key in written)
            and as_path(key)[-1] not in CONSTRAINT_NAMES
        ]
        own, depth = set(spec.observation_keys(group.prefix)), len(group.prefix)
        self.shared = {k: Entry(dotted(k), spec.observation(k, None)) for k in keys if k not in own}
        self._paths = {key: as_path(key)[depth:] for key in keys if key in own}
        # A CandidateNet takes NaN as padding.
        shaped = actor.net.shaped
        self._tables = shaped.shared_axes if shaped and shaped.reads_mask else {}
        self.own: dict[NestedKey, Entry | Camera] = {}
        # The simulator's own names that a selection has replaced.
        self._free = [name for name in _UNNAMED if group.key(name) not in own]
        stackings = selection.stackings
        # Dependent rules read an image or a stacked vector as it was, under this name.
        self._raw = {
            raw_key(source): key
            for key in (*selection.images, *stackings)
            for source in (key, *(map(group.key, self._free) if key in self._selected else ()))
            if key in own
        }
        for key, path in self._paths.items():
            name, leaf = ".".join(path), spec.observation(key, group)
            if key in selection.images:
                self.own[key] = Camera(name, leaf, origins.get(key))
            else:
                source = self._raw.get(key, key)
                renamed = source in self._selected and "observation" in self._free
                unnamed = starts.get(("observation",)) if renamed else None
                start = starts.get(self._paths[source], unnamed)
                self.own[key] = Entry(name, leaf, start, stackings.get(key))
        seen = [key for key in actor.net.in_keys if self._paths.get(key, ("info",))[0] != "info"]
        seen = [key for key in seen if self._paths[key][0] not in BOOKKEEPING]
        observed = [key for key in seen if not getattr(self.own[key], "is_rendered", False)] or seen
        steps = {path[1] for path in self._paths.values() if path[0] == "observation" and path[1:]}
        self._tuple_size = len(steps) if all(map(str.isdigit, steps)) else 0
        # What an observation with no name stands for.
        self._sole = observed[0] if len(observed) == 1 else None

    def read(
        self, observation: Any, mission: Any, needed: Collection[NestedKey], *, others: bool
    ) -> tuple[Arrays, Shape]:
        """`[rows, ...]` arrays of the `needed` entries, and the axes that make up the rows.

        With `others`, also of each other entry that the observation has.
        """
        if self._tuple_size and isinstance(observation, tuple | list | ndarray):
            self._check_length(observation)
        arrays: Arrays = {}
        shapes: dict[NestedKey, Shape] = {}
        missions = {} if mission is None else self._mission_entries(mission)
        for key in self.own if others else needed:
            value = missions[key] if key in missions else self._find(observation, key)
            if value is not None:
                finite = key in needed and key not in self._tables
                arrays[key], shapes[key] = self.own[key].read(value, finite=finite)
            elif key in needed:
                raise self._missing(observation, key)
        if len(distinct := set(shapes.values())) == 1:
            return arrays, distinct.pop()
        return self._aligned(arrays, shapes)

    def _check_length(self, observation: Any) -> None:
        is_batch = isinstance(observation, list) and is_list_of_records(observation)
        for one in observation if is_batch else [observation]:
            if (
                getattr(one, "ndim", 1)
                and not isinstance(one, Mapping)
                and len(one) != self._tuple_size
            ):
                raise SpecError(
                    f"the observation has {len(one)} items; expected a tuple of {self._tuple_size}."
                    " For a batch, pass a tuple of arrays or a list of tuples."
                )

    def _find(self, observation: Any, key: NestedKey) -> Any:
        path = self._paths[self._raw.get(key, key)]
        is_named = type(observation) is not ndarray and (
            isinstance(observation, Mapping)
            or (is_list_of_records(observation) and isinstance(observation[0], Mapping))
        )
        for place in dict.fromkeys([self._paths[key], path]) if is_named else ():
            if (value := find(observation, place)) is not None:
                return value
        if path[0] == "observation" and (len(path) > 1 or not is_named):
            return find(observation, path[1:])
        if self._raw.get(key, key) != self._sole:
            return None
        if not is_named:
            return observation
        renamed = (find(observation, [name]) for name in self._free if self._sole in self._selected)
        return next((value for value in renamed if value is not None), None)

    def _aligned(self, arrays: Arrays, shapes: dict[NestedKey, Shape]) -> tuple[Arrays, Shape]:
        """One mission may serve a whole batch, and one number may come as an array of one."""
        own = {key: shape for key, shape in shapes.items() if self._paths[key][0] not in MISSIONS}
        leading = min((own or shapes).values(), key=len, default=())
        first = next((key for key, shape in (own or shapes).items() if shape == leading), "")
        for key, shape in shapes.items():
            if key not in own and not shape:
                arrays[key] = arrays[key].repeat(math.prod(leading), 0)
            elif shape not in (leading, (*leading, 1)):
                raise SpecError(
                    f"the observation {self.own[key].name!r} has the batch axes {list(shape)}, and"
                    f" {self.own[first].name!r} has {list(leading)}. Give every entry the same"
                    f" ones; without any, their shapes are {list(self.own[key].spec.shape)} and"
                    f" {list(self.own[first].spec.shape)}."
                )
        return arrays, leading

    def _mission_entries(self, mission: Any) -> dict[NestedKey, Any]:
        keys = [self._group.key(name) for name in ("mission", "scenario")]
        if keys[0] not in self.own:
            raise SetupError(
                "this policy was built on an env without missions. Leave out `mission`."
            )
        names = np.asarray(mission) if isinstance(mission, str | list | tuple | ndarray) else None
        if names is None or names.dtype.kind != "U":
            return {keys[0]: mission}
        if not self._missions:
            raise UnknownNameError(
                f"this policy does not know its missions by name, so not {mission!r:.60}. Pass the"
                " mission's number: its place in the list that it was trained on."
            )
        for name in names.ravel().tolist():
            if name not in self._missions:
                raise UnknownNameError(unknown_name("mission", name, self._missions))
        numbers = np.array([self._missions[name] for name in names.flat]).reshape(*names.shape, 2)
        return {key: numbers[..., column] for column, key in enumerate(keys)}

    def _missing(self, observation: Any, key: NestedKey) -> SetupError:
        entry = self.own[key]
        if entry.name == "mission":
            return SetupError(
                "this policy reads the agent's mission. Pass its name or its number as `mission=`."
            )
        if entry.name == "scenario":
            return SetupError(
                'this policy reads the scenario. Pass mission="scenario/mission", or put the'
                ' scenario\'s number into the observation, a dict, as "scenario".'
            )
        found = f"is a {type(observation).__name__}"
        if isinstance(observation, Mapping):
            found = f"has the keys {listed(list(observation.keys()), 12)}"
        value = "env.render()" if getattr(entry, "is_rendered", False) else "..."
        return SetupError(
            f"the policy reads {entry.name!r}, and the observation {found}. Pass it as the env gave"
            f" it in training, or as a dict with {{{entry.name!r}: {value}}}."
        )

    def read_shared(self, state: Any, needed: Collection[NestedKey], batch: Shape) -> Arrays:
        """`[prod(batch), ...]` arrays from the global state, or from a dict of root entries."""
        arrays = {}
        for key, entry in self.shared.items():
            path = as_path(key)
            value = find(state, path) if isinstance(state, Mapping) else None
            if value is None and path[0] == "state":
                value = (
                    find(state, path[1:]) if path[1:] or not isinstance(state, Mapping) else None
                )
            if value is None and key in needed:
                given = "env.state()" if path[0] == "state" else f"{{{entry.name!r}: ...}}"
                raise SetupError(
                    f"{entry.name!r} is needed too, and is no part of an agent's observation. Pass"
                    f" it as `state`, as in state={given}."
                )
            if value is not None:
                array, leading = entry.read(value, finite=key in needed)
                if leading and leading != batch:
                    raise SpecError(
                        f"{entry.name!r} has the batch axes {list(leading)}; expected"
                        f" {list(batch)}: one for each env, as the observation has them."
                    )
                arrays[key] = array if leading else array.repeat(math.prod(batch), 0)
        return arrays
