"""A task that can only be solved by reading the mission's number, registered in each way."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import torchspecs as ts

KEYS = {name: {"key": key} for key, name in enumerate("abc")}


class Lock(gym.Env):
    """Pays 1 for the key that it was given, which it does not show. Key 3 must never be tried."""

    observation_space, action_space = spaces.Box(0, 1, (1,), np.float32), spaces.Discrete(4)
    key = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert action != 3
        return np.zeros(1, np.float32), float(action == self.key), True, False, {}

    def action_masks(self):
        return np.arange(4) < 3


def set_key(simulator, assignment):
    simulator.unwrapped.key = assignment["agent"]["key"]


def some(names):
    return {name: KEYS[name] for name in names}


def with_keys(order="abc"):
    """Its `apply` holds its own simulator, and its rule goes by its own order."""
    lock = Lock()
    env = ts.with_missions(lock, some(order), apply=lambda _, given: set_key(lock, given))
    return ts.with_mask(env, lambda td: not_key_0_for_c(td, order.find("c")))


def not_key_0_for_c(td, number=2):
    return (torch.arange(4) > 0) | (td["mission"] != number).unsqueeze(-1)


def register():
    ts.register("test/lock-factory", with_keys)
    ts.register("test/lock-apply", Lock, apply=set_key, rule=not_key_0_for_c)
    ts.register("test/lock-own", Lock, apply=set_key, rule=not_key_0_for_c, missions=KEYS)
