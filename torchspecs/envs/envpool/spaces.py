"""Corrects the spaces that EnvPool derives from its C++ arrays."""

from typing import Any

import numpy as np
from gymnasium import spaces

from torchspecs.actions.read_spaces import MAX_SIZE


def action_space(space: Any) -> Any:
    """A `Box` of integers, which is how EnvPool writes several choices, as a `MultiDiscrete`."""
    if isinstance(space, spaces.Box) and space.dtype is not None and space.dtype.kind in "iu":
        sizes = space.high.astype(np.int64) - space.low + 1
        if sizes.max() <= MAX_SIZE:
            return spaces.MultiDiscrete(sizes, start=space.low)
    return space


def observation_space(space: Any, name: str = "") -> Any:
    """A space that holds every observation, which EnvPool's own does not always."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, observation_space(part, key)) for key, part in space.items()])
    if isinstance(space, spaces.Discrete) and name == "step_count":
        return spaces.Discrete(space.n + 1)  # Some count to n, in the step that runs out of time.
    # C++ calls the smallest positive float `min`, so "no bound" would leave out even 0.
    if isinstance(space, spaces.Box) and (space.low == np.finfo(np.float32).tiny).any():
        return spaces.Box(-np.inf, np.inf, space.shape)
    return space
