"""Looks at an env before each step, for limits that it has and that were not adopted."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from torchrl.envs import EnvBase

from torchspecs.envs.registry import simulation_of
from torchspecs.errors import MaskShapeError
from torchspecs.masks.discovery.places import renumbering_wrapper
from torchspecs.masks.discovery.request import SILENCE, Doubt, Suspect
from torchspecs.masks.discovery.rows import rows_of
from torchspecs.masks.discovery.watch import Watch
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import Group, groups_of
from torchspecs.torchrl.envs.transform import LayerTransform
from torchspecs.torchrl.envs.wrapped import each_transform, layers
from torchspecs.torchrl.masking.adopted import FromSpec, spec_masks

# For each suspect, its value in each row, which is None where it does not show. There is no list
# if it cannot be split into rows.
Sightings = dict[Suspect, Sequence[object] | None]

LATE_ON_SPEC = Suspect(
    Doubt.NAME,
    "The env puts a mask on its action spec in step(), and none in reset().",
    f"Update the spec's mask in reset() too. {SILENCE}",
)
CHANGED_BOX = Suspect(
    Doubt.NAME,
    "The env's action_space has changed.",
    "Keep action_space fixed, and give each state's limits as a rule: ts.with_mask(env,"
    " ts.Bounds(fn)). If the env takes every action all the same, pass mask=False.",
)


class Lookout(Protocol):
    """Follows one group of an env."""

    def look(self) -> bool:
        """Whether anything shows in the present state. It is cheap where nothing does."""

    def sightings(self, leading: tuple[int, ...]) -> Sightings:
        """What the last `look` found, for a group of this shape, `[*batch, n_agents]`."""


class MaskLookout:
    """For discrete actions in this process.

    Args:
        watch: The one that the env's adapter shows each state, if there is one.
        members: An object whose attributes may give a mask for the whole batch, and its watch.
        follows_spec: Whether to look at the action spec of a TorchRL env of the user's.
    """

    def __init__(
        self,
        env: EnvBase,
        group: Group,
        watch: Watch | None,
        members: tuple[Watch, object] | None,
        *,
        follows_spec: bool,
    ) -> None:
        self._watch = watch
        self._members = members
        self._spec_holder: tuple[EnvBase, Group] | None = None
        *_, base = layers(env)
        if follows_spec and simulation_of(base).is_opaque:
            own = groups_of(base).get(group.name)
            self._spec_holder = (base, own) if own and own.spec == group.spec else None

    def look(self) -> bool:
        if self._members:
            watch, holder = self._members
            watch.look_for_masks(0, None, None, holder, done=False)
            if watch.followed:
                return True
        if self._watch and self._watch.followed:
            return True
        return self._spec_holder is not None and self._has_spec_mask()

    def sightings(self, leading: tuple[int, ...]) -> Sightings:
        seen: Sightings = {}
        for suspect, values in self._watch.followed.items() if self._watch else ():
            seen[suspect] = [values.get(row) for row in range(math.prod(leading))]
        for suspect, values in self._members[0].followed.items() if self._members else ():
            try:
                seen[suspect] = rows_of(values.get(0), leading, suspect.place)
            except MaskShapeError:
                seen[suspect] = None
        if self._spec_holder and self._has_spec_mask():
            env, group = self._spec_holder
            allowed = (
                FromSpec(env, group).constraints(group, Batch({}, tuple(env.batch_size), {})).mask
            )
            assert allowed is not None
            seen[LATE_ON_SPEC] = list(allowed.reshape(-1, group.spec.mask_size).numpy(force=True))
        return seen

    def _has_spec_mask(self) -> bool:
        assert self._spec_holder is not None
        return any(mask is not None for mask in spec_masks(*self._spec_holder))


class BoxLookout:
    """For Gymnasium envs with a `Box`, one per row. It sights their `[size, 2]` bounds."""

    def __init__(
        self, group: Group, envs: Sequence[gymnasium.Env[object, object]] | AsyncVectorEnv
    ) -> None:
        self._envs = envs
        (part,) = group.parts
        self._bounds = tuple(np.array(end, part.dtype).tobytes() for end in (part.low, part.high))
        self._spaces: Sequence[Box] = ()

    @classmethod
    def of(cls, env: EnvBase, group: Group) -> "BoxLookout | None":
        """None unless the group's action reaches the `Box` of each simulator as it is."""
        if group.prefix or not all(isinstance(one, LayerTransform) for one in each_transform(env)):
            return None
        simulation = simulation_of(env)
        first = simulation.simulator
        if isinstance(first, gymnasium.Env) and len(simulation.simulators) == simulation.num_envs:
            is_box = isinstance(first.action_space, Box)
            return cls(group, simulation.simulators) if is_box else None
        vector = first.unwrapped if isinstance(first, VectorEnv) else None
        if not isinstance(vector, SyncVectorEnv | AsyncVectorEnv) or renumbering_wrapper(first):
            return None
        envs = vector.envs if isinstance(vector, SyncVectorEnv) else vector
        return cls(group, envs) if isinstance(vector.single_action_space, Box) else None

    def look(self) -> bool:
        spaces: Sequence[Any]
        if isinstance(self._envs, AsyncVectorEnv):
            spaces = self._envs.call("action_space")
        else:
            spaces = [env.action_space for env in self._envs]
        for space in spaces:
            if (space.low.tobytes(), space.high.tobytes()) != self._bounds:
                self._spaces = spaces
                return True
        return False

    def sightings(self, leading: tuple[int, ...]) -> Sightings:
        ends = [np.stack([space.low, space.high], -1).reshape(-1, 2) for space in self._spaces]
        return {CHANGED_BOX: ends}
