"""The `Lookout`s of an env in this process: each looks in one place, before every step."""

import math
from collections.abc import Sequence
from functools import partial

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from torchrl.envs import EnvBase

from torchspecs.envs.registry import simulation_of
from torchspecs.errors import MaskShapeError, MaskValueError
from torchspecs.masks.discovery.guard import CHANGED_BOX, LATE_ON_SPEC, Lookout, Sightings
from torchspecs.masks.discovery.places import renumbering_wrapper
from torchspecs.masks.discovery.request import Suspect
from torchspecs.masks.discovery.rows import rows_of
from torchspecs.masks.discovery.watch import Watch
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import Group, groups_of
from torchspecs.torchrl.envs.transform import LayerTransform
from torchspecs.torchrl.envs.wrapped import each_transform, innermost
from torchspecs.torchrl.masking.adopted import FromPlace, FromSpec, spec_masks


def in_simulator(watch: Watch, group: Group, state: Batch) -> Sightings:
    """What a watch follows, to which the simulator's adapter shows each state."""
    if not watch.followed:
        return {}
    rows = range(math.prod(group.leading_shape(state)))
    return {suspect: list(map(values.get, rows)) for suspect, values in watch.followed.items()}


def among_members(watch: Watch, holder: object, group: Group, state: Batch) -> Sightings:
    """What the attributes of `holder` give for the whole batch."""
    watch.look_for_masks(0, None, None, holder, done=False)
    seen: Sightings = {}
    for suspect, values in watch.followed.items():
        try:
            seen[suspect] = rows_of(values.get(0), group.leading_shape(state), suspect.place)
        except MaskShapeError:
            seen[suspect] = None
    return seen


def at_place(suspect: Suspect, reader: FromPlace, group: Group, state: Batch) -> Sightings:
    """A suspect that shows only on the TorchRL env."""
    try:
        return {suspect: reader.rows(group, state)}
    except (MaskShapeError, MaskValueError):
        return {}


def spec_lookouts(env: EnvBase, group: Group) -> list[Lookout]:
    """One for the action spec of a TorchRL env of the user's, if that has the group's actions."""
    base = innermost(env)
    own = groups_of(base).get(group.name) if simulation_of(base).is_opaque else None
    if own is None or own.spec != group.spec:
        return []
    return [partial(_on_spec, base, own)]


def _on_spec(env: EnvBase, group: Group, state: Batch) -> Sightings:
    if all(mask is None for mask in spec_masks(env, group)):
        return {}
    allowed = FromSpec(env, group).mask(group, tuple(env.batch_size))
    return {LATE_ON_SPEC: list(allowed.reshape(-1, group.spec.mask_size).numpy(force=True))}


def box_lookouts(env: EnvBase, group: Group) -> list[Lookout]:
    """One for the `Box` of each Gymnasium env, if the group's action reaches that as it is."""
    if group.prefix or not all(isinstance(one, LayerTransform) for one in each_transform(env)):
        return []
    simulation = simulation_of(env)
    first = simulation.simulator
    if isinstance(first, gymnasium.Env) and len(simulation.simulators) == simulation.num_envs:
        is_box = isinstance(first.action_space, Box)
        return [_BoxLookout(group, simulation.simulators)] if is_box else []
    vector = first.unwrapped if isinstance(first, VectorEnv) else None
    if not isinstance(vector, SyncVectorEnv | AsyncVectorEnv) or renumbering_wrapper(first):
        return []
    envs = vector.envs if isinstance(vector, SyncVectorEnv) else vector
    return [_BoxLookout(group, envs)] if isinstance(vector.single_action_space, Box) else []


class _BoxLookout:
    def __init__(self, group: Group, envs: Sequence[gymnasium.Env] | AsyncVectorEnv) -> None:
        (part,) = group.parts
        self._envs = envs
        self._bounds = tuple(np.array(end, part.dtype).tobytes() for end in (part.low, part.high))

    def __call__(self, state: Batch) -> Sightings:
        spaces = self._spaces()
        for space in spaces:
            if (space.low.tobytes(), space.high.tobytes()) != self._bounds:
                ends = [np.stack([one.low, one.high], -1).reshape(-1, 2) for one in spaces]
                return {CHANGED_BOX: ends}
        return {}

    def _spaces(self) -> Sequence[Box]:
        if isinstance(self._envs, AsyncVectorEnv):
            return self._envs.call("action_space")
        return [env.action_space for env in self._envs]  # type: ignore[misc]
