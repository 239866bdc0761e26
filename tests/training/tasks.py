"""Tasks that tell a trainer that works from one that does not."""

import os
import signal

import gymnasium as gym
import numpy as np
from gymnasium import spaces

QUICK = {"num_envs": 8, "steps": 8, "frames": 128, "eval_episodes": 8, "epochs": 1}


class Doors(gym.Env):
    """One of 2 open doors among 30 pays 1. Which is open shows in the mask alone."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(30)

    def __init__(self, masked=True):
        self.masked = masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prize = 2 * self.np_random.integers(15)
        return np.ones(1, np.float32), self._info()

    def _info(self):
        return {"action_mask": np.arange(30) // 2 == self.prize // 2} if self.masked else {}

    def step(self, action):
        return np.ones(1, np.float32), float(action == self.prize), True, False, self._info()


class Recall(gym.Env):
    """Shows one of two cues, then blanks; the last action must repeat the cue. 2 means "wait"."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return self.cue, {"action_mask": [0, 0, 1]}

    def step(self, action):
        self.time += 1
        over, mask = self.time == 3, [1, 1, 0] if self.time == 2 else [0, 0, 1]
        return 2, float(over and action == self.cue), over, False, {"action_mask": mask}


class Mortal(Doors):
    """Kills any process but `home` after some steps."""

    def __init__(self, home):
        super().__init__()
        self.home, self.steps = home, 0

    def step(self, action):
        self.steps += 1
        if self.steps > 20 and os.getpid() != self.home:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


class Gauges(gym.Env):
    """Four readings of `centre` ± `spread`. Picking the highest allowed one pays 1."""

    action_space = spaces.Discrete(4)

    def __init__(self, centre=5000.0, spread=30.0, dtype="float32"):
        self.centre, self.spread = centre, spread
        self.observation_space = spaces.Box(-2e9, 2e9, (4,), dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        readings = self.np_random.normal(self.centre, self.spread, 4)
        self.readings = readings.astype(self.observation_space.dtype)
        self.mask = np.arange(4) != self.np_random.integers(4)
        return self.readings, {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action], "an illegal action reached the simulator"
        paid = float(self.readings[action] == self.readings[self.mask].max())
        return self.readings, paid, True, False, {"action_mask": self.mask}
