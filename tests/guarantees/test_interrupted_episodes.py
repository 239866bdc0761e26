"""Whatever ends an episode above the simulator, a figure covers that episode or is left out."""

import csv
import warnings
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from torchrl.envs import GymWrapper, SerialEnv, StepCounter, Transform, TransformedEnv

import torchspecs as ts
from tests.training.reporters import ParallelCounters

TINY = {"frames": 54, "steps": 27, "hidden": 8, "epochs": 1, "eval_episodes": 10}


class Errand(gym.Env):
    """Three of every ten episodes succeed on their second step. The others would fail on step 9."""

    observation_space = spaces.Box(0, 9, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, *, always_reports=True):
        self.always_reports = always_reports
        self.episodes = 0

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        self.episodes += self.time == 1
        success = self.episodes % 10 < 3 and self.time == 2
        over = success or self.time == 9
        info = {"time": self.time}
        if over or self.always_reports:
            info["success"] = success
        return np.float32([self.time]), float(success), over, False, info


class GiveUp(Transform):
    """Ends an episode for good on its third step."""

    def _step(self, tensordict, following):
        late = following["observation"] >= 3
        return following.update({key: following[key] | late for key in ("done", "terminated")})


def vector(make, mode):
    return VectorWrapper(SyncVectorEnv([make], autoreset_mode=mode))


SIMULATORS = {
    "single": lambda make: make(),
    "vector": lambda make: vector(make, AutoresetMode.DISABLED),
    "same step": lambda make: vector(make, AutoresetMode.SAME_STEP),
    "torchrl": lambda make: GymWrapper(make(), categorical_action_encoding=True),
    "serial": lambda make: SerialEnv(1, lambda: ts.with_mask(make())),
}
ENDERS = {"step counter": lambda: StepCounter(3), "own transform": GiveUp}


def limited(simulator, ender="step counter", **keywords):
    inner = ts.with_mask(SIMULATORS[simulator](lambda: Errand(**keywords)))
    return TransformedEnv(inner, ENDERS[ender]())


def figures(env, episodes=10):
    return ts.evaluate(ts.MaskedPolicy(env), env, episodes=episodes, seed=0).figures


@pytest.mark.parametrize("ender", ENDERS)
@pytest.mark.parametrize("simulator", SIMULATORS)
def test_the_figures_are_those_of_the_last_step_that_was_taken(simulator, ender):
    with closing(limited(simulator, ender)) as env, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*left out")
        assert figures(env) == pytest.approx({"success": 0.3, "time": 2.7})


@pytest.mark.parametrize("simulator", SIMULATORS)
def test_a_figure_that_only_the_simulators_own_endings_have_is_left_out(simulator):
    env = limited(simulator, always_reports=False)
    with closing(env), pytest.warns(UserWarning, match="'success' are left out.*StepCounter"):
        assert figures(env) == pytest.approx({"time": 2.7})


def test_agents_that_went_out_early_do_not_stand_for_those_that_were_stopped():
    def counters(limit):
        return TransformedEnv(ts.with_mask(ParallelCounters()), StepCounter(limit))

    assert figures(counters(4), 2)["moves"] == pytest.approx((1 + 3 + 4) / 3)
    with pytest.warns(UserWarning, match="left out"):
        assert figures(counters(2), 2) == {}


def rows_of(run):
    with (run / "metrics.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_runs_metrics_cover_the_interrupted_episodes(tmp_path):
    result = ts.train(limited("single"), eval_env=limited("single"), out=tmp_path, **TINY)
    assert result.figures["success"] == pytest.approx(0.3)
    assert [float(row["success"]) for row in rows_of(tmp_path)] == pytest.approx([0.3, 0.3])


def test_a_run_has_no_column_for_a_figure_that_they_lack(tmp_path):
    with pytest.warns(UserWarning, match="left out"):
        result = ts.train(limited("single", always_reports=False), out=tmp_path, **TINY)
    assert "success" not in result.figures
    assert "success" not in rows_of(tmp_path)[0]
