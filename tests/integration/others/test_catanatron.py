"""catanatron-gym counts the illegal actions that it gets, and gives no other sign of them."""

import catanatron_gym  # noqa: F401
import gymnasium as gym
import numpy as np

import torchspecs as ts


class Judged(gym.Wrapper):
    def step(self, action):
        result = super().step(action)
        assert self.unwrapped.invalid_actions_count == 0
        return result


def test_random_actions_are_legal_with_the_mask_and_not_without():
    simulator = gym.make("catanatron-v1")
    env = ts.with_mask(Judged(simulator))
    assert env.mask_source == 'info["valid_actions"]'
    steps = env.rollout(200, break_when_any_done=False)
    last = np.flatnonzero(steps["next", "action_mask"][-1])
    assert last.tolist() == sorted(set(simulator.unwrapped.get_valid_actions()))
    assert ts.check(env, steps=20).ok
    ts.with_mask(simulator, mask=False).rollout(10)
    assert simulator.unwrapped.invalid_actions_count > 5


def test_it_trains(tmp_path):
    ts.register("test/catan", lambda: Judged(gym.make("catanatron-v1", max_episode_steps=40)))
    options = {"frames": 128, "num_envs": 2, "steps": 32, "eval_episodes": 2}
    assert ts.train("test/catan", out=tmp_path, **options).mask_source == 'info["valid_actions"]'


def test_the_method_gives_the_same_mask():
    env = ts.with_mask(Judged(gym.make("catanatron-v1")), mask="get_valid_actions")
    assert env.mask_source == "get_valid_actions()"
    env.rollout(50)
