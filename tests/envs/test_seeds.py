"""Every env takes the same seeds, and refuses the same."""

import gymnasium as gym
import pytest
from torchrl.envs import GymEnv, SerialEnv, VmasEnv

import torchspecs as ts

ENVS = {
    "gym": lambda: ts.make("gym/CartPole-v1", num_envs=2),
    "vector": lambda: ts.with_mask(gym.vector.VectorWrapper(gym.make_vec("Taxi-v4", 2))),
    "pettingzoo": lambda: ts.make("pettingzoo/tictactoe", num_envs=2),
    "vmas": lambda: ts.make("vmas/navigation", num_envs=2),
    "GymEnv": lambda: ts.with_mask(GymEnv("CartPole-v1")),
    "VmasEnv": lambda: ts.with_mask(VmasEnv("navigation", num_envs=2, continuous_actions=False)),
    "SerialEnv": lambda: ts.with_mask(SerialEnv(2, lambda: GymEnv("CartPole-v1"))),
    "missions": lambda: ts.with_missions(GymEnv("CartPole-v1"), [*range(99)], apply=lambda *_: 0),
}


@pytest.mark.parametrize("kind", ENVS)
def test_a_bad_seed_is_refused_before_anything_changes(kind):
    env = ENVS[kind]()
    env.set_seed(4)
    expected = env.reset()
    env.set_seed(4)
    for seed in (-1, 0.5, "3"):
        with pytest.raises(ts.SetupError, match=f"seed is {seed!r}"):
            env.set_seed(seed)
        with pytest.raises(ts.SetupError, match=f"seed is {seed!r}"):
            env.reset(seed=seed)
    assert (env.reset() == expected).all()


@pytest.mark.parametrize("kind", ENVS)
def test_a_seed_of_any_size_reproduces_the_episodes(kind):
    env, starts = ENVS[kind](), []
    for seed in (2**40, 2**70, 2**40):
        env.set_seed(seed)
        starts.append(env.reset())
    assert (starts[0] == starts[2]).all()
    assert kind == "pettingzoo" or not (starts[0] == starts[1]).all()


def test_make_and_with_missions_check_their_seeds_alike():
    ts.make("gym/Taxi-v4", seed=2**40).reset()
    with pytest.raises(ts.SetupError, match="seed is -1"):
        ts.with_missions(gym.make("Taxi-v4"), ["a"], apply=print, seed=-1)
