"""One machine and new jobs in every episode, in raw units, shown in the ways that users show them.

The reward is minus the weighted tardiness. `atc` is the apparent tardiness cost rule.
"""

import gymnasium
import numpy as np
from gymnasium import spaces


def _box(*shape):
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


class Table(gymnasium.Env):
    """A row per job: duration, weight, due date and whether it is done. The clock is apart."""

    def __init__(self, jobs=15):
        self.jobs = jobs
        self.action_space = spaces.Discrete(jobs)
        self.observation_space = spaces.Dict(jobs=_box(jobs, 4), clock=_box(1))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        draw = self.np_random
        self.duration = draw.integers(1, 101, self.jobs).astype(float)
        self.weight = draw.integers(1, 11, self.jobs).astype(float)
        self.open, self.clock, self.cost = self.draw_open(), 0.0, 0.0
        self.due = draw.uniform(0.2, 0.8, self.jobs) * self.duration[self.open].sum()
        return self.seen(), {}

    def draw_open(self):
        return np.ones(self.jobs, bool)

    def step(self, action):
        assert self.open[action]
        self.open[action], self.clock = False, self.clock + self.duration[action]
        late = self.weight[action] * max(self.clock - self.due[action], 0)
        self.cost += late
        return self.seen(), -late, not self.open.any(), False, {}

    def action_masks(self):
        return self.open.copy()

    def seen(self):
        jobs = np.stack([self.duration, self.weight, self.due, ~self.open], 1)
        return {"jobs": jobs.astype(np.float32), "clock": np.float32([self.clock])}

    def atc(self, look_ahead=2.0):
        slack = np.maximum(self.due - self.duration - self.clock, 0)
        urgency = np.exp(-slack / (look_ahead * self.duration[self.open].mean()))
        return int(np.where(self.open, self.weight / self.duration * urgency, -1).argmax())


class Columns(Table):
    """A vector per feature, in seconds. Only the mask tells which jobs are done."""

    def __init__(self, jobs=10):
        super().__init__(jobs)
        vectors = dict.fromkeys(["duration", "weight", "due"], _box(jobs))
        self.observation_space = spaces.Dict(**vectors, clock=_box(1))

    def seen(self):
        seen = {"duration": 60 * self.duration, "weight": self.weight, "due": 60 * self.due}
        return {
            key: np.float32(value) for key, value in {**seen, "clock": [60 * self.clock]}.items()
        }


class Padded(Table):
    """Half to all of the rows are in use. The others, and those of finished jobs, are zeros."""

    def __init__(self, jobs=20):
        super().__init__(jobs)
        self.observation_space = _box(jobs, 3)

    def draw_open(self):
        return np.arange(self.jobs) < self.np_random.integers(self.jobs // 2, self.jobs + 1)

    def seen(self):
        jobs = np.stack([self.duration, self.weight, self.due - self.clock], 1)
        return np.float32(jobs * self.open[:, None])


class Transposed(Table):
    """A row per feature, with 1e6 for a finished job's due date. It pays only at the end."""

    def __init__(self, jobs=12):
        super().__init__(jobs)
        self.observation_space = _box(3, jobs)

    def step(self, action):
        seen, _, over, *rest = super().step(action)
        return seen, -self.cost * over, over, *rest

    def seen(self):
        due = np.where(self.open, self.due - self.clock, 1e6)
        return np.float32([self.duration, self.weight, due])


class Waiting(Table):
    """Jobs arrive over time, and action 0 waits for the next one."""

    def __init__(self, jobs=15):
        super().__init__(jobs)
        self.action_space = spaces.Discrete(jobs + 1)
        self.observation_space = spaces.Dict(jobs=_box(jobs, 4), clock=_box(1))

    def reset(self, *, seed=None, options=None):
        self.arrival = np.zeros(self.jobs)
        super().reset(seed=seed)
        self.arrival = self.np_random.uniform(0, 0.8, self.jobs) * self.due
        self.arrival -= self.arrival.min()
        return self.seen(), {}

    def step(self, action):
        if action:
            return super().step(action - 1)
        self.clock = self.arrival[self.arrival > self.clock].min()
        return self.seen(), 0.0, False, False, {}

    def action_masks(self):
        return np.r_[(self.arrival > self.clock).any(), self.open & (self.arrival <= self.clock)]

    def seen(self):
        jobs = np.stack([self.duration, self.weight, self.due, self.arrival], 1)
        return {"jobs": np.float32(jobs * self.open[:, None]), "clock": np.float32([self.clock])}

    def atc(self, look_ahead=2.0):
        waiting, self.open = self.open, self.action_masks()[1:]
        action = 1 + super().atc(look_ahead) if self.open.any() else 0
        self.open = waiting
        return action


LAYOUTS = Table, Columns, Padded, Transposed, Waiting


def mean_cost(env, act, episodes):
    """The weighted tardiness of `act(observation, mask)`, always on the same instances."""
    total = 0.0
    for episode in range(episodes):
        (seen, _), over = env.reset(seed=10**6 + episode), False
        while not over:
            seen, _, over, *_ = env.step(act(seen, env.action_masks()))
        total += env.cost
    return total / episodes
