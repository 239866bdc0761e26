"""A loss that is recorded once trains the same weights as one that autograd runs each time."""

from functools import partial

import gymnasium as gym
import pytest
import torch
from gymnasium import spaces

import torchspecs as ts
from benchmarks.cheap_envs import Structured
from tests.envs.smac_toys import Original
from tests.envs.zoo_toys import ParallelRunners
from tests.losses.games import Market
from tests.toys import Bandit
from torchspecs.algorithms import off_policy
from torchspecs.algorithms.gradient import Gradient


class DeadEnd(gym.Env):
    """Is cut off after two steps, in a state that allows nothing."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)

    def action_masks(self):
        return [self.time < 2, False, self.time < 2]

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return self.time, float(action), False, self.time == 2, {}


def pairs():
    env = Bandit(spaces.MultiDiscrete([3, 3]), lambda action: float(action[0]), length=5)
    return ts.with_mask(env, ts.Joint(lambda td: ~torch.eye(3, dtype=torch.bool)))


CASES = {
    "one agent, one-hot": ("dqn", partial(Market, envs=2, one_hot=True)),
    "a group, truncated": ("iql", partial(Market, 3, envs=2, truncates=True)),
    "dead agents": ("iql", ParallelRunners),
    "the dead are paid": ("iql", Original),
    "branches": ("dqn", Structured),
    "a joint mask": ("dqn", pairs),
    "categories, and an empty last mask": ("dqn", DeadEnd),
    "a team whose dead are paid": ("vdn", Original),
    "a mixer": ("qmix", ParallelRunners),
    "soft values": ("sac", Structured),
}


@pytest.mark.parametrize("name", CASES)
def test_a_recorded_loss_trains_as_autograd_does(name, tmp_path, monkeypatch):
    algorithm, task = CASES[name]
    made = []

    def weights(allowed):
        def gradient(loss, modules, may_record):
            made.append(Gradient(loss, modules, may_record=may_record and allowed))
            return made[-1]

        monkeypatch.setattr(off_policy, "Gradient", gradient)
        sizes = {"frames": 48, "num_envs": 2, "steps": 8, "minibatch": 16, "epochs": 2, "hidden": 8}
        sizes["network"] = "mlp"
        others = {"lr": 0.01, "tau": 0.3, "seed": 0, "eval_episodes": 1, "overwrite": True}
        result = ts.train(task, algorithm=algorithm, out=tmp_path, **sizes, **others)
        return result.policy.state_dict()

    recorded = weights(allowed=True)
    assert made[0].is_recorded
    torch.testing.assert_close(recorded, weights(allowed=False), atol=2e-4, rtol=1e-3)
