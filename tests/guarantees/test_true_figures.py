"""A reported figure is true, repeatable from its seed, or absent."""

import itertools
import math
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from torchrl.envs import SerialEnv

import torchspecs as ts

TINY = {"frames": 16, "num_envs": 2, "steps": 8, "hidden": 8, "eval_episodes": 2}
LONG = 10_007


class Walk(gym.Env):
    """Pays 1 on each step. It notes the actions that it gets."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)

    def __init__(self, length=math.inf, actions=None):
        self.length = length
        self.action_space = actions or spaces.Discrete(3)
        self.taken = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        self.taken.append(action)
        return np.zeros(1, np.float32), 1.0, self.steps >= self.length, False, {}


def long_walk():
    return TimeLimit(Walk(), LONG)


@pytest.mark.parametrize(
    "source",
    [
        lambda: long_walk,
        lambda: SerialEnv(1, lambda: ts.with_mask(long_walk())),
        lambda: gym.wrappers.vector.ClipReward(gym.vector.SyncVectorEnv([long_walk]), 0, 1),
    ],
    ids=["factory", "serial", "vector"],
)
def test_an_episode_is_played_to_the_limit_that_its_env_declares(source):
    result = ts.evaluate(ts.MaskedPolicy(ts.with_mask(Walk())), source(), episodes=1)
    assert (result.mean_return, result.cut_episodes) == (LONG, 0)


def test_an_episode_that_does_not_end_has_no_return():
    with pytest.warns(UserWarning, match=r"did not end.*TimeLimit") as caught:
        result = ts.evaluate(ts.MaskedPolicy(ts.with_mask(Walk())), Walk(LONG), episodes=1)
    assert caught[0].filename == __file__
    assert result.cut_episodes == 1
    assert math.isnan(result.mean_return)
    assert math.isnan(result.by_group["agent"])
    assert result.figures["return_so_far"] == 10_000


def test_one_episode_has_no_standard_error_and_can_meet_a_target(tmp_path):
    options = {**TINY, "frames": 160, "eval_episodes": 1, "target_return": 3}
    result = ts.train(partial(Walk, 3), out=tmp_path, **options)
    assert math.isnan(result.standard_error)
    assert (result.mean_return, result.frames) == (3, 16)


def test_an_evaluation_reports_every_figure(tmp_path):
    told = {f"machine {number}": number for number in range(300)}

    class Telling(Walk):
        def step(self, action):
            return *super().step(action)[:4], told

    with pytest.warns(UserWarning, match="get a column"):
        run = ts.train(partial(Telling, 1), out=tmp_path, **TINY)
    assert run.figures == ts.evaluate(run.policy, Telling(1), episodes=2).figures == told


@pytest.mark.parametrize(("frames", "share"), [(4_096, 0.25), (16_384, 0.2)])
def test_evaluation_is_a_small_share_of_a_runs_steps(tmp_path, frames, share):
    steps = itertools.count()

    class Noisy(Walk):
        def step(self, action):
            next(steps)
            seen, _, *rest = super().step(action)
            return seen, self.np_random.normal(), *rest

    ts.train(partial(Noisy, 10), frames=frames, num_envs=4, epochs=1, hidden=8, out=tmp_path)
    assert 0 < next(steps) - frames < share * frames


def test_one_seed_gives_one_figure_however_slow_the_env(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    class Timed(Walk):
        def __init__(self, seconds):
            super().__init__(length=2)
            self.seconds = seconds

        def step(self, action):
            clock[0] += self.seconds
            seen, _, *rest = super().step(action)
            return seen, self.np_random.normal() + np.random.normal(), *rest

    def figures(seconds):
        options = {**TINY, "eval_episodes": None, "out": tmp_path / str(seconds)}
        result = ts.train(partial(Timed, seconds), seed=0, **options)
        return result.mean_return, result.episodes

    assert figures(0) == figures(1)


def only_a_diagonal(td):
    return torch.eye(3, dtype=torch.bool)


BOX = spaces.Box(-1, 1, (2,), np.float32)
PAIR = spaces.MultiDiscrete([3, 3])


@pytest.mark.parametrize(
    ("actions", "rule", "share"),
    [
        (BOX, ts.Bounds(lambda td: (0, 0.1)), 0.05**2),
        (BOX, None, 1),
        (PAIR, ts.Joint(only_a_diagonal), 1 / 3),
        (
            spaces.Dict(move=BOX, tool=spaces.Discrete(4)),
            [ts.Bounds(lambda td: (0, 1)), lambda td: [True, False, False, False]],
            1 / 16,
        ),
    ],
    ids=["bounds", "no bounds", "joint", "both kinds"],
)
def test_the_allowed_share_counts_every_kind_of_limit(tmp_path, actions, rule, share):
    rows = []
    options = {"rule": rule, "callback": lambda now: rows.append(now.figures), **TINY}
    ts.train(partial(Walk, 2, actions), out=tmp_path, **options)
    assert rows[0]["allowed_share"] == pytest.approx(share, rel=1e-5)


@pytest.mark.parametrize(
    ("actions", "rule", "is_illegal"),
    [
        (BOX, ts.Bounds(lambda td: (-0.5, 0.9)), lambda a: min(a) < -0.5 or max(a) > 0.9),
        (PAIR, ts.Joint(only_a_diagonal), lambda a: a[0] != a[1]),
    ],
    ids=["bounds", "joint"],
)
def test_an_illegal_action_that_is_let_through_is_counted(actions, rule, is_illegal):
    actions.seed(0)
    env = ts.with_mask(walk := Walk(5, actions), rule, on_illegal="ignore")
    result = ts.evaluate(
        lambda td: td.set("action", torch.as_tensor(actions.sample())), env, episodes=8
    )
    assert result.illegal_actions == sum(map(is_illegal, walk.taken)) > 0
