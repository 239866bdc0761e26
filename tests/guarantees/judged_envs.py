"""Envs that keep a mask in an awkward way, and count the illegal actions that they get."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

POSITION = spaces.Box(0, 99, (1,), np.float32)
LENGTH = 6


class Judge:
    """The counts of all envs in this process, since `train` builds its own."""

    steps = 0
    illegal = 0

    @classmethod
    def note(cls, is_legal):
        cls.steps += 1
        cls.illegal += not is_legal


def allowed_at(position, size=4):
    """Everything at the start, and then two neighbours that move on."""
    return (np.arange(size) - position) % size < (2 if position else size)


def obeying(td):
    position = td["observation"].long()
    return ((torch.arange(4) - position) % 4 < 2) | (position == 0)


def unrelated(td):
    return [True, True, True, False]


def as_indices(mask):
    return np.flatnonzero(mask).tolist()


class Ring(gym.Env):
    """Keeps `encode(mask)` at `place`, under `name`. If `late`, it gives none after a reset."""

    def __init__(self, place="info", name="mask", encode=np.array, late=False):
        self.place = place
        self.name = name
        self.encode = encode
        self.late = late
        self.action_space = spaces.Discrete(4)
        self.observation_space = POSITION
        if place == "obs":
            self.observation_space = spaces.Dict(observation=POSITION)
            self.observation_space[name] = spaces.MultiBinary(4)
        if place == "method":
            setattr(self, name, self._offer)

    def _offer(self):
        return self.encode(allowed_at(self.position))

    def _report(self):
        seen = np.array([self.position], np.float32)
        offer = {} if self.late and not self.position else {self.name: self._offer()}
        if self.place == "attribute":
            vars(self).pop(self.name, None)
            vars(self).update(offer)
        if self.place == "obs":
            return {"observation": seen, self.name: self._offer().astype(np.int8)}, {}
        return seen, {"info": offer, "nested": {"extras": offer}}.get(self.place, {})

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return self._report()

    def step(self, action):
        Judge.note(allowed_at(self.position)[action])
        self.position += 1
        observation, info = self._report()
        return observation, 0.0, self.position == LENGTH, False, info


class Shrinking(gym.Env):
    """Each step assigns `smaller`, and a reset `space` again."""

    observation_space = POSITION

    def __init__(self, space=None, smaller=None):
        self.action_space = self.space = space or spaces.Discrete(4)
        self.smaller = smaller or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.position = 0
        self.action_space = self.space
        return np.zeros(1, np.float32), {}

    def step(self, action):
        Judge.note(self.action_space.contains(action))
        self.position += 1
        self.action_space = self.smaller
        return np.full(1, self.position, np.float32), 0.0, self.position == LENGTH, False, {}


class Given(gym.Env):
    """The same `info` in every state. `is_legal` judges each action."""

    observation_space = POSITION

    def __init__(self, action_space, is_legal, **info):
        self.action_space = action_space
        self.is_legal = is_legal
        self.info = info

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return np.zeros(1, np.float32), dict(self.info)

    def step(self, action):
        Judge.note(self.is_legal(action))
        self.position += 1
        return np.zeros(1, np.float32), 0.0, self.position == LENGTH, False, dict(self.info)


class TorchRing(EnvBase):
    """Its mask is `td["mask"]`, a shrinking attribute, or on its spec from the first step on."""

    def __init__(self, place):
        super().__init__()
        self.place = place
        self.observation_spec = Composite(observation=Unbounded((1,)))
        if place == "td":
            self.observation_spec["mask"] = Categorical(2, (4,), dtype=torch.bool)
        self.action_spec = Categorical(4)
        self.reward_spec = Unbounded((1,))

    def _state(self):
        mask = torch.tensor(allowed_at(self.position))
        td = TensorDict(observation=[float(self.position)], done=[self.position == LENGTH])
        if self.place == "spec" and self.position:
            self.action_spec.update_mask(mask)
        if self.place == "attribute":
            self.possible_actions = as_indices(mask)
        return td.set("mask", mask) if self.place == "td" else td

    def _reset(self, tensordict=None, **kwargs):
        self.position = 0
        return self._state()

    def _step(self, tensordict):
        Judge.note(allowed_at(self.position)[tensordict["action"]])
        self.position += 1
        return self._state().set("reward", torch.zeros(1))

    def _set_seed(self, seed):
        pass


class Team(ParallelEnv):
    """`action_mask(agent)` gives `encode(mask)`, where each agent has its own place on the ring."""

    def __init__(self, agents=2, branches=1, encode=None):
        self.metadata = {}
        self.possible_agents = [f"agent_{index}" for index in range(agents)]
        self.space = spaces.Discrete(4) if branches == 1 else spaces.MultiDiscrete([4] * branches)
        self.branches = branches
        if encode:
            self.action_mask = lambda agent: encode(self.rows_of(agent))

    def observation_space(self, agent):
        return POSITION

    def action_space(self, agent):
        return self.space

    def rows_of(self, agent):
        start = 1 + self.position + self.possible_agents.index(agent)
        return np.array([allowed_at(start + 2 * branch) for branch in range(self.branches)])

    def _each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        self.position = 0
        self.agents = list(self.possible_agents)
        return self._each(np.zeros(1, np.float32)), self._each({})

    def step(self, actions):
        for agent, action in actions.items():
            Judge.note(self.rows_of(agent)[range(self.branches), action].all())
        self.position += 1
        done = self.position == LENGTH
        self.agents = [] if done else self.agents
        seen = np.full(1, self.position, np.float32)
        return tuple(map(self._each, (seen, 0.0, done, False, {})))
