"""Lists the wrappers around a simulator, through a vector env and into its first env."""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from weakref import WeakKeyDictionary

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from torchrl.envs import EnvBase

from torchspecs.masks.discovery.places import wrappers_of
from torchspecs.simulators.gym.internals import frames_skipped

# Gymnasium's, Stable-Baselines3's and SuperSuit's.
_REPEATING = {"MaxAndSkipObservation", "StickyAction", "StickyActionEnv"}
_REPEATING |= {"frame_skip_gym", "frame_skip_aec", "frame_skip_par"}
_samples: "WeakKeyDictionary[AsyncVectorEnv, gymnasium.Env | None]" = WeakKeyDictionary()


def class_names(layer: object) -> set[str]:
    """The names of a layer's class and of its bases. Not every release has each class."""
    return {cls.__name__ for cls in type(layer).__mro__}


def layers_of(simulator: object) -> Iterator[object]:
    """Each wrapper and the env inside, outermost first."""
    # A TorchRL batch would pass the search for an inner env on to its workers.
    for layer in [simulator] if isinstance(simulator, EnvBase) else wrappers_of(simulator):
        yield layer
        if isinstance(layer, SyncVectorEnv) or "DummyVecEnv" in class_names(layer):
            yield from layers_of(layer.envs[0])
        elif isinstance(layer, AsyncVectorEnv) and sample_of(layer) is not None:
            yield from layers_of(sample_of(layer))


def sample_of(vector: AsyncVectorEnv) -> gymnasium.Env | None:
    """A closed env like the first worker's. None if the simulator cannot be built once more."""
    if vector not in _samples:
        _samples[vector] = None
        with suppress(Exception), closing(vector.env_fns[0]()) as sample:
            _samples[vector] = sample
    return _samples[vector]


def has_safe_repeats(holders: Iterable[object]) -> bool:
    """Whether any of these says `repeats_are_safe`."""
    # Not with getattr on the object, which a batch of envs passes on to its workers.
    return any(
        getattr(holder, "__dict__", {}).get("repeats_are_safe")
        or getattr(type(holder), "repeats_are_safe", False)
        for holder in holders
    )


def repeats_actions(layer: object) -> bool:
    """Whether this is a known wrapper that sends an action again, in a state that may forbid it."""
    kinds = class_names(layer)
    if "AtariPreprocessing" in kinds:
        return vars(layer).get("frame_skip") != 1
    if "MaxAndSkipEnv" in kinds:
        return frames_skipped(layer) != 1
    if "RepeatAction" in kinds:
        return vars(layer).get("num_repeats") != 1
    return bool(kinds & _REPEATING) and vars(layer).get("repeat_action_probability") != 0
