"""Stand-ins with the interfaces of SMAClite and of SMAC. Both raise on an illegal action."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Battle:
    """Three units. Unit 0 dies after two steps. A shot pays 1 at the weak enemy, in any range."""

    counts, length = (5, 5, 5), 4

    def start(self, seed=None):
        if seed is not None or not hasattr(self, "random"):
            self.random = np.random.default_rng(seed)
        self.time, self.end = 0, self.length + self.random.integers(2)
        self.shuffle()

    def shuffle(self):
        self.weak, self.far = self.random.permutation(3)[:2]

    def available(self, unit):
        mask = np.zeros(5)
        if unit == 0 and self.time >= 2:
            mask[0] = 1
        else:
            mask[1 : self.counts[unit]] = 1
            mask[2 + self.far] = 0
        return mask

    def get_obs(self):
        return tuple(np.eye(3, dtype=np.float32)[[self.weak] * 3])

    def get_state(self):
        return np.array([self.time, self.far], np.float64)

    def play(self, actions):
        assert self.time < self.end
        assert [type(action) for action in actions] == [int] * 3
        for unit, action in enumerate(actions):
            if not self.available(unit)[action]:
                raise ValueError(f"Invalid action for agent {unit}: {action}")
        reward = float(sum(action == 2 + self.weak for action in actions))
        self.time += 1
        self.shuffle()
        return reward, self.time == self.end


class Lite(Battle, gymnasium.Env):
    def __init__(self, counts=(5, 5, 5)):
        self.counts = counts
        self.observation_space = spaces.Tuple([spaces.Box(0, 1, (3,))] * 3)
        self.action_space = spaces.Tuple([spaces.Discrete(count) for count in counts])

    def reset(self, seed=None, options=None):
        self.start(seed)
        return self.get_obs(), {}

    def get_avail_actions(self):
        return [self.available(unit) for unit in range(3)]

    def step(self, actions):
        reward, done = self.play(actions)
        return self.get_obs(), reward, done, False, {}


class Original(Battle):
    """The longer battles run out of time."""

    def get_env_info(self):
        return {"n_agents": 3, "n_actions": 5, "obs_shape": 3, "episode_limit": self.length + 1}

    def seed(self, seed):
        self.random = np.random.default_rng(seed)

    def reset(self):
        self.start()
        return self.get_obs(), self.get_state()

    def get_avail_agent_actions(self, agent_id):
        return self.available(agent_id).astype(int).tolist()

    def step(self, actions):
        return *self.play(actions), {"episode_limit": True} if self.time > self.length else {}
