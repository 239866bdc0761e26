"""Keeps a reset of some envs from wiping what a vector env's wrappers hold for the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from torchspecs.masks.discovery.places import wrappers_of
from torchspecs.simulators.gym.layers import class_names


@contextmanager
def others_kept(vector: VectorEnv, envs: list[int]) -> Iterator[None]:
    """After a reset of `envs`, put back the other rows of each array with one row per env.

    Gymnasium's wrappers, and those written like them, take every reset for one of the whole batch.
    """
    others = sorted(set(range(vector.num_envs)) - set(envs))
    kept = [
        (wrapper, name, copy(value))
        for wrapper in wrappers_of(vector)
        if isinstance(wrapper, VectorWrapper) and type(wrapper).reset is not VectorWrapper.reset
        for name, value in vars(wrapper).items()
        if _has_rows(value, vector.num_envs)
    ]
    yield
    for wrapper, name, before in kept:
        now: Any = getattr(wrapper, name, None)
        if not _has_rows(now, vector.num_envs):
            continue
        # As under Gymnasium's own autoreset, this sum goes on into the next episode.
        goes_on = name == "accumulated_reward" and "NormalizeReward" in class_names(wrapper)
        restored = copy(now)  # The reset may have returned `now`, or made it of a narrower type.
        if isinstance(now, np.ndarray) and isinstance(before, np.ndarray):
            if now.shape != before.shape:
                continue
            restored = now.astype(np.result_type(now, before))
        for env in range(vector.num_envs) if goes_on else others:
            restored[env] = before[env]
        setattr(wrapper, name, restored)


def _has_rows(value: object, count: int) -> bool:
    if isinstance(value, np.ndarray):
        return value.shape[:1] == (count,)
    return isinstance(value, list) and len(value) == count
