"""Toy simulators with a few doors, of which some are open. They count illegal actions."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from pettingzoo import ParallelEnv

DOORS = 5


def some_open(random):
    """Two doors, and never the mirror image of itself, so that a reversal shows."""
    while True:
        mask = np.zeros(DOORS, np.int8)
        mask[random.choice(DOORS, 2, replace=False)] = 1
        if (mask != mask[::-1]).any():
            return mask


class Doors(gym.Env):
    """Pays 1 for an open door. `place` says where the mask is given."""

    def __init__(self, place="info", length=6):
        self.place = place
        self.length = length
        self.illegal = 0
        self.steps = 0
        self.action_space = spaces.Discrete(DOORS)
        self.observation_space = spaces.Box(0, 100, (1,))
        if place == "observation":
            mask = spaces.MultiBinary(DOORS)
            self.observation_space = spaces.Dict(clock=self.observation_space, action_mask=mask)
        if place == "method":
            self.action_masks = lambda: self.open.copy()

    def state(self):
        self.open = some_open(self.np_random)
        clock = np.array([self.clock], np.float32)
        if self.place == "observation":
            return {"clock": clock, "action_mask": self.open.copy()}, {}
        if self.place == "indices":
            return clock, {"valid_actions": np.flatnonzero(self.open).tolist()}
        return clock, {"action_mask": self.open.copy()} if self.place == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=0 if seed is None and self._np_random is None else seed)
        self.clock = 0
        return self.state()

    def step(self, action):
        reward = float(self.open[action])
        self.illegal += not reward
        self.steps += 1
        self.clock += 1
        observation, info = self.state()
        return observation, reward, self.clock >= self.length, False, info


class TwoAtDoors(ParallelEnv):
    """Two agents, each at doors of its own."""

    metadata: ClassVar = {"name": "two_at_doors"}
    render_mode = None

    def __init__(self):
        self.possible_agents = ["left", "right"]
        self.doors = {agent: Doors("observation") for agent in self.possible_agents}

    @property
    def illegal(self):
        return sum(doors.illegal for doors in self.doors.values())

    def observation_space(self, agent):
        return self.doors[agent].observation_space

    def action_space(self, agent):
        return self.doors[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        observations = {agent: self.doors[agent].reset(seed=seed)[0] for agent in self.agents}
        return observations, {agent: {} for agent in self.agents}

    def step(self, actions):
        results = {agent: self.doors[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent in self.agents if not results[agent][2]]
        return tuple({agent: results[agent][part] for agent in results} for part in range(5))


class ManyDoors(VectorEnv):
    """A vector env with no single env behind it. Env `i` has episodes of `2 + i % 3` steps.

    An open door pays 1, or with `picky` only the first. It observes its clock and its doors.
    """

    def __init__(self, mode=AutoresetMode.NEXT_STEP, place="info", count=6, picky=False):
        self.metadata = {"autoreset_mode": mode}
        self.mode = mode
        self.place = place
        self.picky = picky
        self.num_envs = count
        self.lengths = 2 + np.arange(count) % 3
        self.illegal = 0
        self.single_action_space = spaces.Discrete(DOORS)
        self.single_observation_space = spaces.Box(0, 100, (1 + DOORS,))
        self.action_space = batch_space(self.single_action_space, count)
        self.observation_space = batch_space(self.single_observation_space, count)
        self.clock = np.zeros(count)
        self.open = np.zeros((count, DOORS), np.int8)
        self.over = np.zeros(count, bool)
        if place == "method":
            self.action_masks = lambda: self.open.copy()

    def deal(self, rows):
        for row in np.flatnonzero(rows):
            self.open[row] = some_open(self.np_random)

    def state(self):
        observations = np.column_stack([self.clock, self.open]).astype(np.float32)
        return observations, {"action_mask": self.open.copy()} if self.place == "info" else {}

    def restart(self, rows):
        self.clock[rows] = 0
        self.over[rows] = False
        self.deal(rows)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        everyone = np.ones(self.num_envs, bool)
        is_manual = self.mode == AutoresetMode.DISABLED
        self.restart((options or {}).get("reset_mask", everyone) if is_manual else everyone)
        return self.state()

    def step(self, actions):
        moving = ~self.over
        is_open = self.open[np.arange(self.num_envs), actions] == 1
        self.illegal += int((moving & ~is_open).sum())
        pays = actions == self.open.argmax(1) if self.picky else is_open
        self.clock += 1
        self.deal(moving)
        self.restart(~moving)
        ended = self.clock == self.lengths
        self.over = ended.copy()
        last = {}
        if self.mode == AutoresetMode.SAME_STEP and ended.any():
            last = dict(zip(("final_obs", "final_info"), self.state(), strict=True))
            self.restart(ended)
        observations, info = self.state()
        return observations, 1.0 * (pays & moving), ended, np.zeros_like(ended), info | last
