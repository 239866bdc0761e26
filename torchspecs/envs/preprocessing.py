"""Finds the wrappers and transforms that stand between a simulator and the policy."""

from collections.abc import Iterator
from contextlib import suppress
from weakref import WeakKeyDictionary

import gymnasium as gym
import torch
from torchrl import envs
from torchrl.envs import EnvBase

from torchspecs.envs.adapter import Adapter
from torchspecs.envs.registry import simulation_of
from torchspecs.errors import SetupError
from torchspecs.simulators.gym.layers import class_names, layers_of
from torchspecs.spec.batch import as_path
from torchspecs.spec.spec import Preprocessing
from torchspecs.torchrl.envs.transform import LayerTransform
from torchspecs.torchrl.envs.wrapped import each_transform, layers

_NORMALIZER = "NormalizeObservation"
# By the names of base classes, Gymnasium's and SuperSuit's.
_OF_OBSERVATIONS = {"ObservationWrapper", "VectorObservationWrapper", "aec_observation_lambda"}
_OF_OBSERVATIONS |= {"AtariPreprocessing", "FrameStackObservation"}
_OF_ACTIONS = {"ActionWrapper", "VectorActionWrapper", "aec_action_lambda"}
_KEEP_VALUES = (
    LayerTransform,
    envs.DTypeCastTransform,
    envs.DeviceCastTransform,
    envs.RenameTransform,
)
_NOT_OBSERVED = {"reward", "episode_reward", "done", "terminated", "truncated", "action_mask"}

_of_workers: "WeakKeyDictionary[EnvBase, list[tuple[str, str]]]" = WeakKeyDictionary()


def find_preprocessing(env: EnvBase) -> Preprocessing:
    """That of an env and its simulator."""
    found = dict.fromkeys(_layers_of(env))
    fields = Preprocessing._fields
    return Preprocessing(*(tuple(name for of, name in found if of == field) for field in fields))


def refuse_running_statistics(env: EnvBase) -> None:
    """Raise if a layer normalises observations by statistics that a run could not store."""
    for name in find_preprocessing(env).running:
        freeze = "env.update_running_mean = False" if name == _NORMALIZER else "transform.freeze()"
        raise SetupError(
            f"the env's {name} keeps running statistics that neither a run folder nor an export"
            " can hold, so the trained policy would be worse on any other copy of the env. Remove"
            " it, and pass normalize=True, which keeps the statistics in the policy. If you store"
            f" and restore them yourself, freeze the layer first: {freeze}."
        )


def _layers_of(env: EnvBase) -> Iterator[tuple[str, str]]:
    """Each layer's field in `Preprocessing`, and its name."""
    for part in each_transform(env):
        if not isinstance(part, _KEEP_VALUES):
            yield from _of_transform(part)
    simulation = simulation_of(env)
    if isinstance(simulation, Adapter):
        yield from (("unordered", group) for group in simulation.unordered)
    if not simulation.workers:
        yield from _of_simulator(simulation.simulator)
    elif running := simulation.workers.running():
        yield from _layers_of(running[0])
    else:
        *_, base = layers(env)
        if base not in _of_workers:
            _of_workers[base] = []
            # One more simulator may find its port taken by the workers'.
            with (
                suppress(Exception),
                torch.random.fork_rng(devices=[]),
                simulation.workers.sample() as worker,
            ):
                _of_workers[base] = list(_layers_of(worker))
        yield from _of_workers[base]


def _of_transform(part: envs.Transform) -> Iterator[tuple[str, str]]:
    name = type(part).__name__
    if any(as_path(key)[-1] not in _NOT_OBSERVED | {"action"} for key in part.in_keys or ()):
        moves = isinstance(part, envs.VecNorm | envs.VecNormV2) and not part.frozen
        yield "running" if moves else "observations", name
    if any("action" in as_path(key) for key in part.in_keys_inv or ()):
        yield "actions", name


def _of_simulator(simulator: object) -> Iterator[tuple[str, str]]:
    processes = None
    for layer in layers_of(simulator):
        name = type(layer).__name__
        kinds = class_names(layer)
        if _NORMALIZER in kinds and _still_updates(layer, processes):
            yield "running", _NORMALIZER
        elif kinds & _OF_OBSERVATIONS:
            yield "observations", name
        elif kinds & _OF_ACTIONS:
            yield "actions", name
        elif isinstance(layer, gym.vector.AsyncVectorEnv) and not layer.closed:
            processes = layer


def _still_updates(normalizer: object, processes: gym.vector.AsyncVectorEnv | None) -> bool:
    """Below `processes`, the layer is a sample's, and the workers' may have been frozen since."""
    if processes is None:
        return getattr(normalizer, "update_running_mean", True)
    has_switch = hasattr(normalizer, "update_running_mean")
    return not has_switch or any(processes.get_attr("update_running_mean"))
