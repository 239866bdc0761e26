"""Envs whose step costs a few microseconds, so that a benchmark times the trainer."""

import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

STATES, EPISODE = 256, 100


class Flat(gym.Env):
    """64 floats in and 32 actions, half of them allowed. The state's best action pays 1."""

    observation_space = spaces.Box(-np.inf, np.inf, (64,), np.float32)
    action_space = spaces.Discrete(32)
    branches = (32,)

    def __init__(self):
        random = np.random.default_rng(0)
        self.readings = random.standard_normal((STATES, 64), np.float32)
        self.masks = random.random((STATES, sum(self.branches))) < 0.5
        self.masks[:, np.cumsum(self.branches) - 1] = True
        first = slice(self.branches[0])
        self.best = np.where(self.masks[:, first], self.readings[:, first], -9).argmax(1).tolist()
        self.state = self.time = 0

    def observe(self):
        return self.readings[self.state]

    def action_masks(self):
        return self.masks[self.state]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = int(self.np_random.integers(STATES)), 0
        return self.observe(), {}

    def step(self, action):
        action = int(action)
        reward = float(action == self.best[self.state])
        self.state, self.time = (5 * self.state + action + 1) % STATES, self.time + 1
        return self.observe(), reward, False, self.time == EPISODE, {}


class Structured(Flat):
    """The same, with a dict observation and three action branches."""

    observation_space = spaces.Dict(
        near=spaces.Box(-np.inf, np.inf, (48,), np.float32),
        far=spaces.Box(-np.inf, np.inf, (4, 4), np.float32),
        phase=spaces.Discrete(8),
    )
    action_space = spaces.MultiDiscrete([16, 10, 6])
    branches = (16, 10, 6)

    def observe(self):
        reading = self.readings[self.state]
        return {"near": reading[:48], "far": reading[48:].reshape(4, 4), "phase": self.state % 8}

    def step(self, action):
        return super().step(action[0])


class Continuous(gym.Env):
    """`Flat` with four continuous actions, and so without a mask."""

    observation_space = Flat.observation_space
    action_space = spaces.Box(-1, 1, (4,), np.float32)

    def __init__(self):
        self.flat = Flat()

    def reset(self, *, seed=None, options=None):
        return self.flat.reset(seed=seed)

    def step(self, action):
        return self.flat.step(action[0] > 0)


class Pixels(Flat):
    """The same, with a 64 x 64 colour image for each state."""

    observation_space = spaces.Box(0, 255, (3, 64, 64), np.uint8)
    images = np.random.default_rng(0).integers(0, 256, (STATES, 3, 64, 64), np.uint8)

    def observe(self):
        return self.images[self.state]


class Slow(Flat):
    """A step takes a millisecond."""

    def step(self, action):
        end = time.perf_counter() + 1e-3
        while time.perf_counter() < end:
            pass
        return super().step(action)
