"""Small games whose right results are known."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Stones(AECEnv):
    """The players take 1 to 3 stones, and whoever takes the last wins. Leave a multiple of 4.

    `pay` is for the winner and for the others. With `listed`, the mask is a list in the info.
    """

    metadata: ClassVar = {"name": "stones", "hides_nothing": True}

    def __init__(self, stones=9, players=2, pay=(1, -1), start=0, listed=False):
        self.possible_agents = [f"player_{seat}" for seat in range(players)]
        self.stones, self.pay, self.start = stones, pay, start
        self.listed = listed

    def observation_space(self, agent):
        left = spaces.Box(0, 1, (self.stones + 1,), np.float32)
        return (
            left
            if self.listed
            else spaces.Dict(observation=left, action_mask=spaces.MultiBinary(3))
        )

    def action_space(self, agent):
        return spaces.Discrete(3, start=self.start)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = self.possible_agents[:], "player_0"
        self.left = self.stones
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self._tell()

    def _legal(self):
        return list(range(min(self.left, 3)))

    def _tell(self):
        info = {"legal_actions": self._legal()} if self.listed else {}
        self.infos = dict.fromkeys(self.agents, info)

    def observe(self, agent):
        left = np.eye(self.stones + 1, dtype=np.float32)[self.left]
        mask = np.int8([take in self._legal() for take in range(3)])
        return left if self.listed else {"observation": left, "action_mask": mask}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert action - self.start in self._legal(), "an illegal move reached the game"
        self.left -= action - self.start + 1
        if not self.left:
            self.rewards = {agent: self.pay[agent != mover] for agent in self.agents}
            self.terminations = dict.fromkeys(self.agents, True)
        self.agent_selection = self.agents[(self.agents.index(mover) + 1) % len(self.agents)]
        self._tell()
        self._accumulate_rewards()


class Bids(ParallelEnv):
    """Both players bid at once, from 0 to 0.1, and the higher bid wins."""

    metadata: ClassVar = {"name": "bids"}
    possible_agents: ClassVar = ["player_0", "player_1"]

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Box(0, 0.1, (1,), np.float32)

    def reset(self, seed=None, options=None):
        self.agents = self.possible_agents[:]
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, bids):
        assert all(self.action_space(agent).contains(bid) for agent, bid in bids.items())
        lead, self.agents = np.sign(bids["player_0"] - bids["player_1"]).item(), []
        both = (dict.fromkeys(bids, value) for value in (True, False, {}))
        return dict.fromkeys(bids, 1), {"player_0": lead, "player_1": -lead}, *both


def stones_left(observation):
    left = observation["observation"] if isinstance(observation, dict) else observation
    return int(left.argmax())


def perfect(observation, mask):
    return max(stones_left(observation) % 4 - 1, 0)


def take_one(observation, mask):
    return 0


def on_tensordicts(function):
    """A policy for `evaluate` that plays `function` in every seat."""

    def policy(td):
        left, masks = td["player", "observation"], td["player", "action_mask"]
        moves = [
            function(*row) for row in zip(left.flatten(0, -2), masks.flatten(0, -2), strict=True)
        ]
        return td.set(("player", "action"), left.new_tensor(moves).long().reshape(left.shape[:-1]))

    return policy
