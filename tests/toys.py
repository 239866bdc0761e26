"""Small Gymnasium envs for the tests."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def ring_mask(position):
    """Two of four actions, never the same two on consecutive steps."""
    return np.isin(np.arange(4), [position % 4, (position + 1) % 4])


class Ring(gym.Env):
    """Counts steps, and refuses an illegal action itself. It refills one mask array in place."""

    def __init__(self, source="info", length=5, terminates=False, refills=True):
        self.refills = refills
        self.source, self.length, self.terminates = source, length, terminates
        self.action_space = spaces.Discrete(4)
        self.observation_space = spaces.Box(0, 100, (1,), np.float32)
        self._mask = np.zeros(4, np.int8)
        self.position = 0
        if source == "observation":
            self.observation_space = spaces.Dict(
                observation=self.observation_space, action_mask=spaces.MultiBinary(4)
            )
        if source == "method":
            self.action_masks = self._current_mask

    def _current_mask(self):
        return self._mask

    def _report(self, stepped):
        self._mask = self._mask if self.refills else self._mask.copy()
        self._mask[:] = ring_mask(self.position)
        observation = np.array([self.position], np.float32)
        if self.source == "observation":
            return {"observation": observation, "action_mask": self._mask}, {}
        in_info = self.source == "info" or (self.source == "step only" and stepped)
        return observation, {"action_mask": self._mask} if in_info else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return self._report(stepped=False)

    def step(self, action):
        if self.source not in (None, "step only"):
            assert ring_mask(self.position)[action], "an illegal action reached the simulator"
        self.position += 1
        observation, info = self._report(stepped=True)
        over = self.position >= self.length
        return observation, 1.0, over and self.terminates, over and not self.terminates, info


def ring_rule(td):
    """Ring's own mask, from the observation."""
    position = td["observation"].long()
    offsets = (position.new_tensor([0, 1, 2, 3]) - position) % 4
    return offsets < 2


class Bandit(gym.Env):
    """Episodes of `length` steps in any action space; `payoff(action)` is the reward."""

    def __init__(self, action_space, payoff=lambda action: 0.0, length=1):
        self.action_space, self.payoff, self.length = action_space, payoff, length
        self.observation_space = spaces.Box(-1, 1, (2,), np.float32)
        self.received = []

    def _observe(self):
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.received = [*self.received[-999:], action]
        self.steps += 1
        return self._observe(), float(self.payoff(action)), self.steps >= self.length, False, {}
