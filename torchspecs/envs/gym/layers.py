"""Lists the wrappers around a simulator, through a vector env and into its first env."""

from collections.abc import Iterator
from contextlib import closing, suppress
from weakref import WeakKeyDictionary

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from torchspecs.envs.masks.places import wrappers_of

_samples: "WeakKeyDictionary[AsyncVectorEnv, gymnasium.Env | None]" = WeakKeyDictionary()


def class_names(layer: object) -> set[str]:
    """The names of a layer's class and of its bases. Not every release has each class."""
    return {cls.__name__ for cls in type(layer).__mro__}


def layers_of(simulator: object) -> Iterator[object]:
    """Each wrapper and the env inside, outermost first."""
    for layer in wrappers_of(simulator):
        yield layer
        if isinstance(layer, SyncVectorEnv) or "DummyVecEnv" in class_names(layer):
            yield from layers_of(layer.envs[0])
        elif isinstance(layer, AsyncVectorEnv) and (sample := sample_of(layer)) is not None:
            yield from layers_of(sample)


def sample_of(vector: AsyncVectorEnv) -> gymnasium.Env | None:
    """A closed env like the first worker's. None if the simulator cannot be built once more."""
    if vector not in _samples:
        _samples[vector] = None
        with suppress(Exception), closing(vector.env_fns[0]()) as sample:
            _samples[vector] = sample
    return _samples[vector]
