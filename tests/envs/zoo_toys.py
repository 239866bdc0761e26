"""Small PettingZoo envs whose agents go out one by one."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from tests.toys import ring_mask


class _Runners:
    """Runner i is terminated after `lives[i]` moves of its own, and truncated after `limit`.

    All observations and masks are one buffer, refilled in place.
    """

    metadata = {"name": "runners"}  # noqa: RUF012
    render_mode = None

    def __init__(self, lives=(1, 3, 9), limit=4, source="observation", names=None):
        self.possible_agents = names or [f"runner_{i}" for i in range(len(lives))]
        self.lives = dict(zip(self.possible_agents, lives, strict=True))
        self.limit, self.source = limit, source
        self._seen, self._mask = np.zeros(1, np.float32), np.zeros(4, np.int8)

    def action_space(self, agent):
        return spaces.Discrete(4)

    def observation_space(self, agent):
        box = spaces.Box(0, 100, (1,), np.float32)
        if self.source != "observation":
            return box
        return spaces.Dict(observation=box, action_mask=spaces.Box(0, 1, (4,), np.int8))

    def observe(self, agent):
        self._seen[:], self._mask[:] = self.moves[agent], ring_mask(self.moves[agent])
        if self.source != "observation":
            return self._seen
        return {"observation": self._seen, "action_mask": self._mask}

    def _info(self, agent):
        offered = self.source == "info" or (self.source == "step only" and self.moves[agent])
        return {"action_mask": ring_mask(self.moves[agent]).astype(np.int8)} if offered else {}

    def _start(self):
        self.agents = list(self.possible_agents)
        self.moves = dict.fromkeys(self.agents, 0)

    def _move(self, agent, action):
        if self.source in ("observation", "info"):
            assert ring_mask(self.moves[agent])[action], "an illegal action reached the simulator"
        self.moves[agent] += 1
        dead = self.moves[agent] >= self.lives[agent]
        return dead, not dead and self.moves[agent] >= self.limit


class ParallelRunners(_Runners, ParallelEnv):
    """Each move pays 1."""

    def _report(self, agents):
        seen = {}
        for agent in agents:
            self._seen, self._mask = self._seen.copy(), self._mask.copy()
            seen[agent] = self.observe(agent)
        return seen, {agent: self._info(agent) for agent in agents}

    def reset(self, seed=None, options=None):
        self._start()
        return self._report(self.agents)

    def step(self, actions):
        acting = self.agents
        flags = {agent: self._move(agent, actions[agent]) for agent in acting}
        self.agents = [agent for agent in acting if not any(flags[agent])]
        seen, infos = self._report(acting)
        ended, cut = ({agent: flags[agent][i] for agent in acting} for i in (0, 1))
        return seen, dict.fromkeys(acting, 1.0), ended, cut, infos


class TurnRunners(_Runners, AECEnv):
    """Each move pays 1 to every other runner that is still in."""

    def reset(self, seed=None, options=None):
        self._start()
        self.agent_selection = self.agents[0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: self._info(agent) for agent in self.agents}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self.terminations[agent], self.truncations[agent] = self._move(agent, action)
        self.infos[agent] = self._info(agent)
        self.rewards = {other: float(other != agent) for other in self.agents}
        self.agent_selection = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
        self._deads_step_first()
