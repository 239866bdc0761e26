"""Small envs with tables and boards."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


def box(*shape):
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


def flags(*shape):
    return spaces.Box(0, 1, shape, np.int8)


def as_space(value):
    """A size or a list of sizes as a discrete space, and a dict as a `Dict`."""
    if isinstance(value, dict):
        return spaces.Dict({key: as_space(each) for key, each in value.items()})
    if isinstance(value, int | list):
        return spaces.Discrete(value) if isinstance(value, int) else spaces.MultiDiscrete(value)
    return value


def branches_of(space):
    if isinstance(space, spaces.Dict):
        return [size for part in space.values() for size in branches_of(part)]
    return np.ravel(getattr(space, "nvec", getattr(space, "n", []))).tolist()


class Noise(gym.Env):
    """Any spaces, with random observations, masks and rewards."""

    def __init__(self, observed, actions):
        self.observation_space, self.action_space = as_space(observed), as_space(actions)
        self.branches = branches_of(self.action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps = 0
        return self.step(None)[0], {}

    def step(self, action):
        draws = [self.np_random.random(size) for size in self.branches]
        self.mask = np.concatenate([(draw > 0.4) | (draw == draw.max()) for draw in draws])
        self.steps += 1
        return self.observation_space.sample(), self.np_random.random(), self.steps > 5, False, {}

    def action_masks(self):
        return self.mask


class NoisyTeam(ParallelEnv):
    """Each of `agents` has a `Noise` of its own: `{name: (observed, actions)}`."""

    def __init__(self, agents):
        self.metadata, self.possible_agents = {}, list(agents)
        self.own = {name: Noise(*both) for name, both in agents.items()}

    def observation_space(self, agent):
        return self.own[agent].observation_space

    def action_space(self, agent):
        return self.own[agent].action_space

    def _infos(self):
        return {name: {"action_mask": env.mask} for name, env in self.own.items()}

    def reset(self, seed=None, options=None):
        self.agents = list(self.own)
        seeds = [None if seed is None else seed + at for at in range(len(self.own))]
        pairs = zip(self.own.items(), seeds, strict=True)
        return {name: env.reset(seed=own)[0] for (name, env), own in pairs}, self._infos()

    def step(self, actions):
        steps = [env.step(None)[:4] for env in self.own.values()]
        self.agents = [] if steps[0][2] else self.agents
        columns = (dict(zip(self.own, column, strict=True)) for column in zip(*steps, strict=True))
        return *columns, self._infos()


class Auction(gym.Env):
    """Pick the allowed offer with the best price. Nothing but the mask marks the forbidden ones.

    The return is 1 for the best, and -1 for a forbidden one. `no_op` puts an action that pays
    nothing "first" or "last".
    """

    def __init__(self, offers=12, no_op=None):
        self.offers, self.no_op = offers, no_op
        self.observation_space = box(offers, 2)
        self.action_space = spaces.Discrete(offers + bool(no_op))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.table = self.np_random.uniform(1000, 2000, (self.offers, 2)).astype(np.float32)
        self.open = self.np_random.permutation(self.offers) < self.offers // 2
        return self.table, {}

    def step(self, action):
        offer, reward = action - (self.no_op == "first"), 0.0
        if 0 <= offer < self.offers:
            is_best = self.table[offer, 0] == self.table[self.open, 0].max()
            reward = float(is_best) if self.open[offer] else -1.0
        return self.table, reward, True, False, {}

    def action_masks(self):
        padding = {None: 0, "first": (1, 0), "last": (0, 1)}[self.no_op]
        return np.pad(self.open, padding, constant_values=True)


class Treasure(gym.Env):
    """Dig to the right of one of two signs. Nothing but the mask tells which of them is a trap."""

    def __init__(self, channels_first=False):
        self.channels_first, self.action_space = channels_first, spaces.Discrete(6 * 8)
        self.observation_space = flags(2, 6, 8) if channels_first else flags(6, 8, 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rows, columns = self.np_random.permutation(6)[:2], self.np_random.integers(7, size=2)
        board = np.zeros((6, 8, 2), np.int8)
        board[rows, columns, 0], board[..., 1] = 1, self.np_random.random((6, 8)) < 0.3
        self.treasure, self.trap = rows * 8 + columns + 1
        self.board = board.transpose(2, 0, 1) if self.channels_first else board
        return self.board, {}

    def step(self, action):
        reward = float(action == self.treasure) - float(action == self.trap)
        return self.board, reward, True, False, {}

    def action_masks(self):
        return np.arange(6 * 8) != self.trap
