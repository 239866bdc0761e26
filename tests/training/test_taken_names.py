"""An observation's name changes nothing that is learned, or else it is refused."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.nn.utils import parameters_to_vector

import torchspecs as ts
from tests.training.tasks import QUICK


class Coin(gym.Env):
    """Shows a coin under `name`, and pays for calling it."""

    action_space = spaces.Discrete(2)

    def __init__(self, name, **others):
        self.name = name
        self.observation_space = spaces.Dict({name: spaces.Box(0, 1, (1,)), **others})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.integers(2)
        self.shown = {**self.observation_space.sample(), self.name: np.float32([self.side])}
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == self.side), True, False, {}


@pytest.fixture
def weights(tmp_path):
    def trained(task, algorithm):
        result = ts.train(task, algorithm=algorithm, out=tmp_path, overwrite=True, **QUICK)
        return parameters_to_vector(result.policy.parameters())

    return trained


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac"])
@pytest.mark.parametrize("name", ["priority_weight", "in_window", "learner", "collector"])
def test_a_name_that_learners_use_elsewhere_trains_the_same_weights(weights, name, algorithm):
    expected = weights(partial(Coin, "coin"), algorithm)
    assert torch.equal(weights(partial(Coin, name), algorithm), expected)


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [
        ("action_log_prob", "ppo"),
        ("action_log_prob", "sac"),
        ("steps_to_next_obs", "sac"),
        ("action_value", "dqn"),
        ("chosen_action_value", "dqn"),
    ],
)
def test_a_name_that_would_be_overwritten_is_refused(weights, name, algorithm):
    with pytest.raises(ts.SpecError, match=f"named '{name}'.*Rename it"):
        weights(partial(Coin, name), algorithm)
    kind = ts.MaskedQPolicy if algorithm == "dqn" else ts.MaskedPolicy
    with pytest.raises(ts.SpecError, match=f"named '{name}'.*Rename it"):
        ts.make_loss(algorithm, kind(ts.with_mask(Coin(name))))


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac"])
def test_an_observation_without_entries_changes_nothing(weights, algorithm):
    with_empty = partial(Coin, "coin", empty=spaces.Box(0, 1, (0,)))
    assert torch.equal(weights(with_empty, algorithm), weights(partial(Coin, "coin"), algorithm))
