"""A simulator of no known library, and all that it takes to add it."""

import random

import numpy as np
from gymnasium import spaces

from torchspecs.envs.adapter import Adapter
from torchspecs.envs.tables import AgentGroup


class Corridor:
    """Walk from a random cell to the goal. Action 0 goes left and 1 right; the walls are solid."""

    render_mode = "rgb_array"

    def __init__(self, cells=8):
        self.cells, self.goal, self.random = cells, 0, random.Random()

    def begin(self, seed):
        if seed is not None:
            self.random.seed(seed)
        self.cell = self.random.choice([c for c in range(self.cells) if c != self.goal])

    def walk(self, action):
        assert self.action_masks()[action], "an illegal action reached the simulator"
        self.cell += 2 * action - 1
        return self.cell == self.goal

    def action_masks(self):
        return [self.cell > 0, self.cell < self.cells - 1]

    def render(self):
        return np.full((4, 4, 3), self.cell, np.uint8)


class CorridorAdapter(Adapter):
    def __init__(self, corridors):
        cells, moves = spaces.Discrete(corridors[0].cells), spaces.Discrete(2)
        self.walker = AgentGroup((len(corridors),), cells, moves)
        super().__init__(corridors, {"": self.walker})

    def _reset(self, envs, seeds, options):
        for env, seed in zip(envs, seeds, strict=True):
            self.simulators[env].begin(seed)
        self._observe(envs)

    def _step(self, envs, actions):
        moves = self.walker.actions.each(actions[""])
        arrived = [self.simulators[env].walk(moves[env]) for env in envs]
        self.walker.pay(envs, arrived)
        self.walker.finish(envs, arrived, [False] * len(envs))
        self._observe(envs)

    def _observe(self, envs):
        self.walker.observe(envs, [self.simulators[env].cell for env in envs])
        for env in envs:
            self.walker.read_mask(env, None, {}, self.simulators[env])
