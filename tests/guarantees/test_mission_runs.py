"""A curriculum steers training alone and outlasts a resume, and missions go by their names."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.envs import ExplorationType, ParallelEnv, SerialEnv, set_exploration_type

import torchspecs as ts
from tests.guarantees.run_toys import ALONE, TINY, Slots, rows_of

PRIZES = {"easy": 1.0, "hard": 0.0}


def set_prize(simulator, assignment):
    simulator.unwrapped.prize = assignment["agent"]


def with_prizes():
    return ts.with_missions(Slots(), PRIZES, apply=set_prize)


def only_easy(now):
    now.set_mission_weights({"hard": 0})


@pytest.mark.parametrize("make", [with_prizes, lambda: SerialEnv(2, with_prizes)], ids=["1", "2"])
def test_a_curriculum_on_an_env_object_does_not_steer_the_evaluation(make, tmp_path):
    env = make()
    options = {**ALONE, "eval_episodes": 40, "eval_every": 32, "frames": 96}
    result = ts.train(env, callback=only_easy, target_return=0.95, out=tmp_path, **options)
    assert rows_of(tmp_path)[-1]["train_return"] == "1.0"
    assert (result.frames, result.by_mission) == (96, PRIZES)
    assert ts.evaluate(result.policy, env, episodes=40, seed=0).by_mission == PRIZES


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_resume_goes_on_with_the_weights_that_a_callback_set(tmp_path, workers):
    ts.register("runs/prizes", Slots, missions=PRIZES, apply=set_prize, train_defaults=TINY)
    ts.train("runs/prizes", callback=only_easy, frames=16, out=tmp_path)
    options = {"frames": 48, "eval_episodes": 40, "workers": workers}
    result = ts.train("runs/prizes", resume=True, out=tmp_path, **options)
    assert [row["train_return"] for row in rows_of(tmp_path)[1:]] == ["1.0", "1.0"]
    assert result.by_mission == PRIZES


class Lock(gym.Env):
    """Pays 1 for the key of its mission, which it does not show."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action == self.prize), True, False, {}


def lock(order="abc", weights=None):
    keys = {name: "abc".index(name) for name in order}
    return ts.with_mask(ts.with_missions(Lock(), keys, apply=set_prize, weights=weights, seed=0))


@pytest.mark.parametrize("batch", [SerialEnv, pytest.param(ParallelEnv, marks=pytest.mark.slow)])
def test_no_policy_learns_or_plays_where_one_index_stands_for_two_missions(tmp_path, batch):
    def mixed():
        return batch(2, [lambda: lock("abc"), lambda: lock("cab")])

    options = {"frames": 32, "out": tmp_path, **ALONE}
    with pytest.raises(ts.SetupError, match="the same missions in one order"):
        ts.train(mixed(), **options)
    alike = SerialEnv(2, [lambda: lock("abc", {"a": 0}), lambda: lock("abc", {"c": 0})])
    policy = ts.train(alike, **options).policy
    with pytest.raises(ts.SetupError, match="the same missions in one order"):
        ts.evaluate(policy, mixed(), episodes=2)


def test_an_off_policy_loss_matches_the_missions_of_a_loaded_policy_by_name(tmp_path):
    ts.train(lock(), algorithm="dqn", frames=16, out=tmp_path, **ALONE)
    policy = ts.load(tmp_path)
    batch = lock().rollout(9, policy, break_when_any_done=False)
    expected = ts.make_loss("dqn", policy)(batch.clone())["loss"]
    for key in ("mission", ("next", "mission")):
        batch[key] = (batch[key] + 1) % 3
    loss = ts.make_loss("dqn", ts.load(tmp_path, env=lock("cab")))
    torch.testing.assert_close(loss(batch)["loss"], expected)


def test_a_policy_loaded_for_an_env_matches_its_missions_by_name(tmp_path):
    ts.train(lock(), out=tmp_path, frames=512, steps=64, lr=0.02, eval_episodes=4)
    env = lock("cab")
    policy = ts.load(tmp_path, env=env)
    with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
        batch = env.rollout(20, policy, break_when_any_done=False)
    assert batch["next", "reward"].all()
    assert [env.mission_name(n) for n in batch["mission"]] == ["abc"[a] for a in batch["action"]]
    torch.testing.assert_close(policy.get_dist(batch).mode, batch["action"])
    assert [policy.act([0.0], mission=name) for name in "abc"] == [0, 1, 2]
    for order in ("abc", "cab", "bca"):
        assert ts.evaluate(policy, lock(order), episodes=12, seed=0).mean_return == 1
