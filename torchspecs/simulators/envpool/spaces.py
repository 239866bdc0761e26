"""Corrects the spaces that EnvPool derives from its C++ arrays."""

import numpy as np
from gymnasium import spaces

from torchspecs.spec.read_spaces import MAX_SIZE

# C++ calls the smallest positive float `min`. As a bound, it would leave out even 0.
_NO_LOWER_BOUND = [float(np.finfo(kind).tiny) for kind in (np.float32, np.float64)]


def action_space(space: spaces.Space) -> spaces.Space:
    """A `Box` of integers, which is how EnvPool writes several choices, as a `MultiDiscrete`."""
    if isinstance(space, spaces.Box) and space.dtype is not None and space.dtype.kind in "iu":
        sizes = space.high.astype(np.int64) - space.low + 1
        if sizes.max() <= MAX_SIZE:
            return spaces.MultiDiscrete(sizes, start=space.low)
    return space


def observation_space(space: spaces.Space, name: str = "") -> spaces.Space:
    """A space that holds every observation, which EnvPool's own does not always."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, observation_space(part, key)) for key, part in space.items()])
    if isinstance(space, spaces.Discrete) and name == "step_count":
        return spaces.Discrete(space.n + 1)  # Some count to n, in the step that runs out of time.
    if isinstance(space, spaces.Box) and np.isin(space.low, _NO_LOWER_BOUND).any():
        return spaces.Box(-np.inf, np.inf, space.shape, space.low.dtype.type)
    return space
