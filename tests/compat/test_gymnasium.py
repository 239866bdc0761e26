"""A natively vectorised env is replaced by plain ones, which keep the user's settings."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import torchspecs as ts


def cart_poles(played=False, **settings):
    vector = gym.make_vec("CartPole-v1", 4, render_mode="rgb_array")
    if played:
        vector.reset(seed=0, options={"low": -0.1, "high": 0.1})
        while not vector.step(np.ones(4, np.int64))[2].any():  # Until a pole has just fallen.
            pass
        vector.render()
    vars(vector.unwrapped).update(settings)
    return vector


@pytest.mark.parametrize("played", [False, True])
def test_a_changed_setting_holds(played):
    env = ts.with_mask(cart_poles(played, gravity=1.0))
    plain = gym.make("CartPole-v1").unwrapped
    plain.gravity = 1.0
    plain.reset(seed=3)
    td = env.step(env.reset(seed=3).set("action", torch.ones(4, dtype=torch.int64)))
    np.testing.assert_array_equal(td["next", "observation"][0], plain.step(1)[0])
    assert [one.unwrapped.gravity for one in env.simulators] == [1.0] * 4


def test_one_value_per_env_and_the_step_limit_hold():
    env = ts.with_mask(cart_poles(force_mag=np.arange(4.0), max_episode_steps=3))
    assert [one.unwrapped.force_mag for one in env.simulators] == [0, 1, 2, 3]
    assert env.rollout(9)["next", "truncated"][0].flatten().tolist() == [False, False, True]


@pytest.mark.parametrize("played", [False, True])
def test_an_unchanged_env_gives_the_episodes_of_plain_ones(played):
    envs = ts.with_mask(cart_poles(played, note="mine")), ts.make("gym/CartPole-v1", num_envs=4)
    assert (envs[0].reset(seed=1) == envs[1].reset(seed=1)).all()


@pytest.mark.parametrize(
    "setting",
    [{"single_action_space": gym.spaces.Discrete(3)}, {"step": print}, {"tau": np.ones((4, 2))}],
)
def test_a_setting_that_cannot_be_carried_over_is_named(setting):
    with pytest.raises(ts.SetupError, match=f"{next(iter(setting))}.*vectorization_mode"):
        ts.with_mask(cart_poles(**setting))
