"""`mask`, `mask_form` and `idle_branches` in `make`, `register`, `train` and stored runs."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import torchspecs as ts
from tests.masking.offers import Offer
from tests.toys import ring_mask

pytestmark = pytest.mark.filterwarnings("error::torchspecs.MaskWarning")
TINY = {"frames": 16, "num_envs": 4, "steps": 4, "epochs": 1, "eval_episodes": 4}
FORBIDDEN = {"mask": "walls", "mask_form": "forbidden"}


def walled():
    return Offer("info", "walls", np.logical_not)


class Stencilled(Offer):
    def __init__(self, mask=None):
        super().__init__("info", "doors")
        self.stencil = mask


def first_mask(env):
    return env.reset()["action_mask"].reshape(-1, 4)[0].tolist()


def test_make_and_register_take_the_options():
    ts.register("test/walled", walled)
    ts.register("test/declared", walled, **FORBIDDEN)
    for env in (ts.make("test/walled", num_envs=2, **FORBIDDEN), ts.make("test/declared")):
        assert (env.mask_source, first_mask(env)) == ('info["walls"]', ring_mask(0).tolist())
    assert all(first_mask(ts.make("test/declared", mask=False)))
    assert first_mask(ts.make("test/declared", mask='info["walls"]')) == ring_mask(0).tolist()


def test_make_keeps_the_option_from_an_env_with_a_parameter_of_that_name():
    ts.register("test/stencilled", Stencilled)
    env = ts.make("test/stencilled", mask="doors")
    assert (env.simulator.stencil, env.mask_source) == (None, 'info["doors"]')


def dressed(mask=True, mask_form="oval", idle_branches=None):
    return Offer("info")


@pytest.mark.parametrize(
    "option", [{"mask": False}, {"mask_form": "forbidden"}, {"idle_branches": True}]
)
def test_make_refuses_an_option_that_may_be_the_factorys(option):
    ts.register("test/dressed", dressed)
    with pytest.raises(ts.SetupError, match="both an option of `make` and a parameter"):
        ts.make("test/dressed", **option)


def test_both_lines_of_that_refusal_work():
    ts.register("test/dressed", partial(dressed, mask=False))
    assert first_mask(ts.make("test/dressed")) == ring_mask(0).tolist()
    assert all(first_mask(ts.make("test/dressed", mask=False)))
    ts.register("test/dressed", dressed, mask=False)
    assert all(first_mask(ts.make("test/dressed")))


def test_a_factory_that_takes_any_keyword_does_not_swallow_the_option():
    ts.register("test/walled", lambda **ignored: walled())
    assert first_mask(ts.make("test/walled", **FORBIDDEN)) == ring_mask(0).tolist()


def test_env_kwargs_go_to_the_env_and_the_option_to_us(tmp_path):
    ts.register("test/stencilled", Stencilled)
    ts.train("test/stencilled", out=tmp_path, mask="doors", env_kwargs={"mask": "round"}, **TINY)
    env = ts.load_env(tmp_path)
    assert (env.simulator.stencil, env.mask_source) == ("round", 'info["doors"]')


def test_a_run_keeps_the_options_for_resuming_and_loading(tmp_path):
    ts.register("test/walled", walled)
    ts.train("test/walled", out=tmp_path, **FORBIDDEN, **TINY)
    result = ts.train("test/walled", out=tmp_path, resume=True, frames=32)
    assert (result.mask_source, result.mean_return) == ('info["walls"]', 5)
    assert first_mask(ts.load_env(tmp_path)) == ring_mask(0).tolist()


def test_a_run_with_a_mask_function_asks_for_it_again(tmp_path):
    def by_position(env):
        return ring_mask(env.position)

    ts.register("test/bare", lambda: Offer(None))
    assert ts.train("test/bare", out=tmp_path, mask=by_position, **TINY).mean_return == 5
    with pytest.raises(ts.RunError, match="mask"):
        ts.load_env(tmp_path)
    with pytest.raises(ts.RunError, match="mask"):
        ts.train("test/bare", out=tmp_path, resume=True, frames=32)
    assert first_mask(ts.load_env(tmp_path, mask=by_position)) == ring_mask(0).tolist()


def test_a_run_says_when_its_env_comes_back_without_the_mask(tmp_path):
    env = ts.with_mask(Offer(None), mask=lambda env: ring_mask(env.position))
    ts.train(env, out=tmp_path, frames=8, steps=8, eval_episodes=1)
    with pytest.raises(ts.RunError, match="trained under a mask"):
        ts.load_env(tmp_path, env=Offer(None))
    with pytest.raises(ts.RunError, match="trained under a mask"):
        ts.train(Offer(None), out=tmp_path, resume=True, frames=16)
    assert ts.load_env(tmp_path, env=Offer("info", "mask"), mask=False).mask_source is None


def test_train_warns_once_and_reports_no_source(tmp_path):
    ts.register("test/walled", walled)
    with pytest.warns(ts.MaskWarning) as caught:
        assert ts.train("test/walled", out=tmp_path, **TINY).mask_source is None
    assert [one.category for one in caught].count(ts.MaskWarning) == 1


def test_a_hook_counts_as_a_mask(tmp_path):
    ts.register("test/walled", walled)
    result = ts.train("test/walled", out=tmp_path, mask_hook=lambda td: [1, 1, 0, 0], **TINY)
    assert result.mask_source == "hook"


class Keys(gym.Env):
    """Three of 30 keys fit, and the best of them pays. The observation says nothing."""

    action_space, observation_space = spaces.Discrete(30), spaces.Box(0, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.fitting = [int(self.np_random.integers(10)) + 10 * kind for kind in range(3)]
        return np.zeros(1, np.float32), {"valid_actions": self.fitting}

    def step(self, action):
        return np.zeros(1, np.float32), float(action == self.fitting[1]), True, False, {}


def test_a_task_is_learned_with_the_mask_that_was_found_and_not_without(tmp_path):
    ts.register("test/keys", Keys)
    small = {"frames": 2000, "num_envs": 32, "steps": 6, "lr": 1e-2, "eval_episodes": 96}
    assert ts.train("test/keys", out=tmp_path / "with", **small).mean_return == 1
    assert ts.train("test/keys", out=tmp_path / "without", mask=False, **small).mean_return < 0.3
