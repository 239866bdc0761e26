"""Envs that put figures in their infos."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.envs.smac_toys import Original
from tests.envs.zoo_toys import ParallelRunners, TurnRunners


class Shop(gym.Env):
    """Episodes of `length` steps that pay 1 each. `last(shop)` is the info of the last one.

    Every other info holds a wrong "makespan".
    """

    observation_space = spaces.Box(0, 100, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, last=lambda shop: {"makespan": 10 * shop.length}):
        self.length, self.last, self.episodes, self.closed = length, last, 0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {"makespan": -1}

    def step(self, action):
        assert not self.closed
        self.time += 1
        over = self.time == self.length
        self.episodes += over
        info = self.last(self) if over else {"makespan": -1}
        return np.full(1, self.time, np.float32), 1.0, over, False, info

    def close(self):
        self.closed = True


class _CountsMoves:
    def _info(self, agent):
        return {"moves": self.moves[agent], **({"first": True} if agent == "runner_0" else {})}


class ParallelCounters(_CountsMoves, ParallelRunners):
    pass


class TurnCounters(_CountsMoves, TurnRunners):
    pass


class TimedBattle(Original):
    def step(self, actions):
        reward, done, info = super().step(actions)
        return reward, done, {**info, "battle_won": done, "spare": self.end - self.time}
