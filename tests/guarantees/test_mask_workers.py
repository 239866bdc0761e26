"""Envs in other processes are followed too, and the error comes in the user's own process."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv
from torchrl.envs import GymWrapper, ParallelEnv

import torchspecs as ts
from tests.guarantees.judged_envs import (
    Judge,
    Ring,
    Shrinking,
    TorchRing,
    as_indices,
    obeying,
    unrelated,
)

pytestmark = pytest.mark.filterwarnings("error::torchspecs.MaskWarning")

MASKS = {
    "late info": partial(Ring, "info", "action_mask", late=True),
    "late attribute": partial(Ring, "attribute", "legal_moves", as_indices, late=True),
    "shrinking": partial(Ring, "attribute", "possible_actions", as_indices),
    "method": partial(Ring, "method", "legal_moves", as_indices),
}
SPACES = {
    "smaller space": Shrinking,
    "smaller box": partial(Shrinking, spaces.Box(-1, 1, (2,)), spaces.Box(0, 1, (2,))),
}


def judged(make):
    """An env that gives the counts of its own process."""
    Judge.steps = Judge.illegal = 0
    env = make()
    vars(env)["counts"] = lambda: (Judge.steps, Judge.illegal)
    return env


def wrapped(make):
    env = judged(make)
    return GymWrapper(env, categorical_action_encoding=True) if isinstance(env, gym.Env) else env


def in_async(make):
    batch = AsyncVectorEnv([partial(judged, make)] * 2, context="fork")
    return batch, lambda: batch.call("counts")


def in_parallel(make):
    batch = ParallelEnv(2, partial(wrapped, make), mp_start_method="fork")
    return batch, lambda: batch.counts()


def play(env):
    torch.manual_seed(0)
    env.rollout(18, break_when_any_done=False)


def cases(names):
    both = [(batch, name) for batch in (in_async, in_parallel) for name in names]
    # An AsyncVectorEnv gives its infos to this process, as a SyncVectorEnv does.
    return [case for case in both if case != (in_async, "late info")]


@pytest.mark.parametrize(("build", "name"), cases(MASKS | SPACES))
def test_limits_that_show_in_a_worker_stop_the_program(build, name):
    batch, counts = build((MASKS | SPACES)[name])
    with closing(batch):
        with pytest.raises(ts.SetupError, match="mask=False"):
            play(ts.with_mask(batch, unrelated if name == "method" else None))
        assert [illegal for _, illegal in counts()] == [0, 0]


@pytest.mark.parametrize(("build", "name"), cases(MASKS))
def test_a_rule_that_obeys_a_workers_mask_keeps_working(build, name):
    batch, counts = build(MASKS[name])
    with closing(batch):
        play(ts.with_mask(batch, obeying))
        assert list(counts()) == [(18, 0), (18, 0)]


@pytest.mark.parametrize("place", ["spec", "attribute", "td"])
def test_a_torchrl_env_in_a_worker_is_followed(place):
    batch, counts = in_parallel(partial(TorchRing, place))
    with closing(batch):
        with pytest.raises(ts.SetupError, match="Nothing obeys it"):
            play(ts.with_mask(batch, unrelated))
        assert [illegal for _, illegal in counts()] == [0, 0]


@pytest.mark.parametrize("build", [in_async, in_parallel])
def test_workers_with_no_mask_raise_no_alarm(build):
    batch, counts = build(partial(Ring, None))
    with closing(batch):
        play(ts.with_mask(batch))
        assert [steps for steps, _ in counts()] == [18, 18]


class LateShrinking(gym.Env):
    """Keeps one of its four actions from step 510 on."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        Judge.illegal += not self.action_space.contains(int(action))
        Judge.steps += 1
        if Judge.steps == 510:
            self.action_space = spaces.Discrete(1)
        return 0, 0.0, False, False, {}


@pytest.mark.parametrize("build", [in_async, in_parallel])
def test_a_limit_that_shows_late_in_a_worker_stops_the_next_step(build):
    batch, counts = build(LateShrinking)
    with closing(batch):
        with pytest.raises(ts.SetupError, match="action_space"):
            ts.with_mask(batch).rollout(560)
        assert list(counts()) == [(510, 0), (510, 0)]
