"""Small envs with cameras, whose pixels tell which env, episode and step they come from."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.toys import ring_mask


def image_space(shape=(12, 16, 3)):
    return spaces.Box(0, 255, shape, np.uint8)


class Counter(gym.Env):
    """Shows `start + steps taken` in every observation and in its rendering."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, space=None, length=5, start=0, render_mode=None, masked=False):
        self.observation_space = space or spaces.Dict(
            rgb=image_space(),
            state=spaces.Box(0, 255, (2,), np.float32),
            secret=spaces.Box(0, 255, (1,), np.float32),
        )
        self.action_space = spaces.Discrete(4)
        self.length, self.start, self.render_mode, self.masked = length, start, render_mode, masked
        self.steps = 0

    def _fill(self, space):
        if isinstance(space, spaces.Dict):
            return {name: self._fill(part) for name, part in space.items()}
        return np.full(space.shape, self.start + self.steps, space.dtype)

    def _info(self):
        return {"action_mask": ring_mask(self.start + self.steps)} if self.masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._fill(self.observation_space), self._info()

    def step(self, action):
        self.steps += 1
        return (
            self._fill(self.observation_space),
            0.0,
            self.steps >= self.length,
            False,
            self._info(),
        )

    def render(self):
        return np.full((9, 7, 3), self.start + self.steps, np.uint8)


def vector_counter(**options):
    return Counter(spaces.Box(0, 255, (2,), np.float32), **options)


class Still(gym.Env):
    """Always shows `image`."""

    def __init__(self, image, low=0, high=255):
        self.image, self.action_space = image, spaces.Discrete(2)
        self.observation_space = spaces.Box(low, high, image.shape, image.dtype)

    def reset(self, *, seed=None, options=None):
        return self.image, {}

    def step(self, action):
        return self.image, 0.0, False, False, {}


class Noise(gym.Env):
    """Seeded random observations of any space."""

    def __init__(self, space, length=7):
        self.observation_space, self.action_space, self.length = space, spaces.Discrete(3), length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), 0.0, self.steps >= self.length, False, {}
