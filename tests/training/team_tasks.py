"""Multi-agent tasks with a known best return."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from tests.training.tasks import Doors


class Team(ParallelEnv):
    """Each agent plays its own copy of a Gymnasium env, and all get the mean reward."""

    metadata = {"name": "team"}  # noqa: RUF012

    def __init__(self, game=Doors, names=("a_0", "a_1")):
        self.possible_agents, self.games = list(names), {name: game() for name in names}

    def action_space(self, agent):
        return self.games[agent].action_space

    def observation_space(self, agent):
        return self.games[agent].observation_space

    def _by_agent(self, results):
        return [dict(zip(self.games, column, strict=True)) for column in zip(*results, strict=True)]

    def reset(self, seed=None, options=None):
        self.agents, games = list(self.games), enumerate(self.games.values())
        return self._by_agent(
            [g.reset(seed=None if seed is None else 7 * seed + i) for i, g in games]
        )

    def step(self, actions):
        results = [game.step(actions[name]) for name, game in self.games.items()]
        seen, rewards, ended, cut, infos = self._by_agent(results)
        self.agents = [name for name in self.games if not ended[name]]
        return seen, dict.fromkeys(rewards, np.mean(list(rewards.values()))), ended, cut, infos


class LongWait(AECEnv):
    """Player 0 moves once. Action 1 pays it 1, but only after player 1 has moved `wait` times."""

    metadata = {"name": "long_wait"}  # noqa: RUF012
    possible_agents = ["player_0", "player_1"]  # noqa: RUF012

    def __init__(self, wait=20):
        self.wait = wait

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return self.possible_agents.index(agent)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = list(self.possible_agents), "player_0", []
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.moves.append(int(action))
        self.agent_selection = "player_1"
        if len(self.moves) > self.wait:
            self.rewards = {"player_0": self.moves[0], "player_1": 0}
            self.terminations = dict.fromkeys(self.agents, True)
