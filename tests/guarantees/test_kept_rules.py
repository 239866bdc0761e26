"""An evaluation keeps the limits that its policy was trained under, or is refused."""

import io
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import torchspecs as ts

TINY = {"frames": 16, "num_envs": 2, "steps": 8, "hidden": 8, "eval_episodes": 2}


class Lamps(gym.Env):
    """Only a lamp that is lit may be chosen. The env gives no mask, and counts for itself."""

    observation_space = spaces.Box(0, 1, (4,), np.float32)
    action_space = spaces.Discrete(4)
    illegal: ClassVar = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lit = np.eye(4, dtype=np.float32)[self.np_random.integers(4)]
        return self.lit, {}

    def step(self, action):
        if not self.lit[action]:
            self.illegal.append(action)
        return self.lit, 0.0, True, False, {}


def lit(td):
    return td["observation"] > 0


def anything(td):
    return torch.ones_like(td["action_mask"])


def with_another_rule():
    return ts.with_mask(Lamps(), anything)


@pytest.fixture
def illegal_in():
    def count(policy, source):
        Lamps.illegal.clear()
        ts.evaluate(policy, source, episodes=40, greedy=False, seed=0)
        return len(Lamps.illegal)

    return count


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return ts.train(Lamps, rule=lambda td: lit(td), out=tmp_path_factory.mktemp("run"), **TINY)


@pytest.mark.parametrize("source", [Lamps, Lamps(), ts.with_mask(Lamps())])
def test_the_rule_of_the_training_is_kept(run, illegal_in, source):
    assert illegal_in(run.policy, source) == 0


def test_it_is_kept_on_top_of_a_rule_that_the_env_had(tmp_path, illegal_in):
    policy = ts.train(with_another_rule, rule=lit, out=tmp_path, **TINY).policy
    assert illegal_in(policy, with_another_rule) == 0
    with pytest.raises(ts.SetupError, match="had a rule"):
        illegal_in(ts.load(tmp_path), with_another_rule)


def test_a_mask_function_of_the_training_is_kept(tmp_path, illegal_in):
    policy = ts.train(Lamps, mask=lambda env: env.lit > 0, out=tmp_path, **TINY).policy
    assert illegal_in(policy, Lamps) == 0
    with pytest.raises(ts.SetupError, match=r"had a mask.*mask=False"):
        illegal_in(loaded := ts.load(tmp_path), Lamps)
    assert illegal_in(loaded, ts.with_mask(Lamps(), mask=lambda env: env.lit > 0)) == 0
    assert illegal_in(loaded, ts.with_mask(Lamps(), mask=False)) > 0


def test_a_rule_of_the_env_takes_the_place_of_the_kept_one(run, illegal_in):
    assert illegal_in(run.policy, with_another_rule) > 0


class MaskedLamps(Lamps):
    def action_masks(self):
        return self.lit > 0


class CarelessLamps(Lamps):
    def action_masks(self):
        return np.ones(4, bool)


def test_a_rule_that_has_moved_into_the_env_is_not_missed(run, illegal_in):
    assert illegal_in(ts.load(run.out), MaskedLamps) == 0


def test_a_new_mask_of_the_env_does_not_displace_the_kept_rule(run, illegal_in):
    assert illegal_in(run.policy, CarelessLamps) == 0


def test_a_mask_that_was_set_aside_does_not_pass_for_the_rule(illegal_in):
    policy = ts.MaskedPolicy(ts.with_mask(CarelessLamps(), lit, mask=False))
    with pytest.raises(ts.SetupError, match="had a rule"):
        illegal_in(policy, CarelessLamps)


def pickled(policy):
    torch.save(policy, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "policy_of",
    [
        lambda run: ts.load(run.out),
        lambda run: pickled(run.policy),
        lambda run: ts.MaskedPolicy(ts.with_mask(Lamps(), lit)),
    ],
    ids=["loaded", "pickled", "built by hand"],
)
def test_a_policy_without_its_rule_is_refused_before_it_acts(run, illegal_in, policy_of):
    policy = policy_of(run)
    with pytest.raises(ts.SetupError, match=r"with_mask\(env, rule\).*ones_like\(td\['action_m"):
        illegal_in(policy, Lamps)
    assert not Lamps.illegal
    assert illegal_in(policy, ts.with_mask(Lamps(), lit)) == 0
    assert illegal_in(policy, ts.with_mask(Lamps(), anything)) > 0


def test_a_hook_may_take_the_place_of_the_rule(run, illegal_in):
    assert illegal_in(ts.load(run.out, mask_hook=lit), Lamps) == 0
