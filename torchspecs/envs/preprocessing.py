"""Finds the wrappers and transforms that stand between a simulator and the policy."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import gymnasium as gym
import torch
from torchrl import envs
from torchrl.envs import EnvBase

from torchspecs.actions.groups import as_path
from torchspecs.envs.masks.places import wrappers_of
from torchspecs.envs.registry import simulation_of
from torchspecs.envs.wrapped import OnArrays, WrappedEnv, each_transform, layers

_NORMALIZER = "NormalizeObservation"
# By the names of base classes, Gymnasium's and SuperSuit's.
_OF_OBSERVATIONS = {"ObservationWrapper", "VectorObservationWrapper", "aec_observation_lambda"}
_OF_OBSERVATIONS |= {"AtariPreprocessing", "FrameStackObservation"}
_OF_ACTIONS = {"ActionWrapper", "VectorActionWrapper", "aec_action_lambda"}
_KEEP_VALUES = OnArrays, envs.DTypeCastTransform, envs.DeviceCastTransform, envs.RenameTransform
_NOT_OBSERVED = {"reward", "episode_reward", "done", "terminated", "truncated", "action_mask"}

_of_workers: "WeakKeyDictionary[EnvBase, list[tuple[str, str]]]" = WeakKeyDictionary()


class Preprocessing(NamedTuple):
    """The class names of the layers whose work is in no policy, and so in no export.

    Attributes:
        running: They normalise observations by statistics that still change.
        observations: They change observations in a fixed way.
        actions: They change actions on their way to the simulator.
    """

    running: tuple[str, ...] = ()
    observations: tuple[str, ...] = ()
    actions: tuple[str, ...] = ()


def find_preprocessing(env: EnvBase) -> Preprocessing:
    """That of an env and its simulator."""
    found = dict.fromkeys(_layers_of(env))
    fields = Preprocessing._fields
    return Preprocessing(*(tuple(name for of, name in found if of == field) for field in fields))


def _layers_of(env: EnvBase) -> Iterator[tuple[str, str]]:
    """Each layer's field in `Preprocessing`, and its name."""
    for part in each_transform(env):
        if not isinstance(part, _KEEP_VALUES):
            yield from _of_transform(part)
    simulation, (*outer, base) = simulation_of(env), layers(env)
    if not simulation.workers:
        yield from _of_simulator(simulation.simulator)
    elif running := simulation.workers.running():
        yield from _layers_of(running[0])
    elif any(isinstance(layer, WrappedEnv) for layer in outer):
        # A sample runs the user's factory once more, which only `with_mask` has done before.
        if base not in _of_workers:
            with torch.random.fork_rng(devices=[]), simulation.workers.sample() as worker:
                _of_workers[base] = list(_layers_of(worker))
        yield from _of_workers[base]


def _of_transform(part: envs.Transform) -> Iterator[tuple[str, str]]:
    name = type(part).__name__
    if any(as_path(key)[-1] not in _NOT_OBSERVED | {"action"} for key in part.in_keys or ()):
        moves = isinstance(part, envs.VecNorm | envs.VecNormV2) and not part.frozen
        yield "running" if moves else "observations", name
    if any("action" in as_path(key) for key in part.in_keys_inv or ()):
        yield "actions", name


def _of_simulator(simulator: Any) -> Iterator[tuple[str, str]]:
    for layer in wrappers_of(simulator):
        name, kinds = type(layer).__name__, {kind.__name__ for kind in type(layer).__mro__}
        if _NORMALIZER in kinds and getattr(layer, "update_running_mean", True):
            yield "running", _NORMALIZER
        elif kinds & _OF_OBSERVATIONS:
            yield "observations", name
        elif kinds & _OF_ACTIONS:
            yield "actions", name
        elif isinstance(layer, gym.vector.SyncVectorEnv) or "DummyVecEnv" in kinds:
            yield from _of_simulator(layer.envs[0])
        elif isinstance(layer, gym.vector.AsyncVectorEnv) and not layer.closed:
            yield from _of_processes(layer)


def _of_processes(vector: gym.vector.AsyncVectorEnv) -> Iterator[tuple[str, str]]:
    """Wrappers in other processes can only be asked for their attributes."""
    if all(vector.call("has_wrapper_attr", name)[0] for name in ("obs_rms", "update_running_mean")):
        moves = vector.get_attr("update_running_mean")[0]
        yield "running" if moves else "observations", _NORMALIZER
