"""`best.pt` is chosen on equal terms, and a run is saved before it is evaluated."""

import multiprocessing
import os
import shutil
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import torchspecs as ts

BATCH = 16
SEEN = np.ones(1, np.float32)


class Lever(gym.Env):
    """Action 1 pays 1 more than action 0, under noise. `luck` gives an extra on each step."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, noise=0.0, luck=lambda: 0):
        self.noise = noise
        self.luck = luck

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return SEEN, {}

    def step(self, action):
        reward = action + self.noise * self.np_random.normal() + self.luck()
        return SEEN, float(reward), True, False, {}


def train(out, actions, *, first=0, **options):
    """A run whose greedy action is each of `actions` in turn, with an evaluation of each."""
    net = torch.nn.Linear(1, 2)

    def prefer(action):
        with torch.no_grad():
            net.weight.zero_()
            net.bias.copy_(5 * torch.eye(2)[action])

    def next_action(now):
        if (batch := now.frames // BATCH - first) < len(actions):
            prefer(actions[batch])

    prefer(actions[0])
    frames = (first + len(actions)) * BATCH
    sizes = {"frames": frames, "num_envs": 4, "steps": 4, "lr": 1e-9, "eval_every": BATCH}
    options = {"net": net, "callback": next_action, "eval_episodes": 8, **sizes, **options}
    return ts.train(Lever, out=out, **options)


def best_action(out):
    return ts.load(out, net=torch.nn.Linear(1, 2), best=True).act(SEEN)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("actions", [[0, 0, 0, 0, 0, 1], [0, 0, 1, 0, 0, 0]], ids=["last", "early"])
def test_noise_in_the_reward_does_not_choose_the_best_weights(tmp_path, actions, seed):
    result = train(tmp_path, actions, eval_env=partial(Lever, noise=30), seed=seed)
    assert best_action(tmp_path) == 1
    assert result.policy.act(SEEN) == actions[-1]
    assert ts.load(tmp_path, net=torch.nn.Linear(1, 2)).act(SEEN) == actions[-1]


@pytest.mark.parametrize(("noise", "actions"), [(0.1, [1, 0]), (30, [0, 0, 0, 0, 0, 1])])
def test_a_short_run_keeps_earlier_weights_only_for_a_plain_lead(tmp_path, noise, actions):
    train(tmp_path, actions, eval_env=partial(Lever, noise=noise), eval_episodes=None)
    assert best_action(tmp_path) == 1


def test_luck_that_no_seed_repeats_does_not_choose_them_either(tmp_path):
    luck = partial(next, iter([100]), 0)
    train(tmp_path, [0, 0, 1], eval_env=partial(Lever, luck=luck))
    assert best_action(tmp_path) == 1


@pytest.mark.parametrize("seed", range(2))
def test_the_best_weights_outlast_a_worse_resume(tmp_path, seed):
    options = {"eval_env": partial(Lever, noise=30), "seed": seed}
    train(tmp_path, [1, 0], **options)
    train(tmp_path, [0] * 5, first=2, resume=True, **options)
    assert best_action(tmp_path) == 1


def test_a_better_resume_replaces_them(tmp_path):
    luck = [100]
    options = {"eval_env": partial(Lever, luck=lambda: luck[0])}
    train(tmp_path, [0], **options)
    luck[0] = 0
    train(tmp_path, [0, 1], first=1, resume=True, **options)
    assert best_action(tmp_path) == 1


@pytest.mark.parametrize("batches", [1, 3])
def test_a_run_is_on_disk_during_its_first_evaluation(tmp_path, batches):
    def what_a_kill_would_leave():
        if not (tmp_path / "left").exists():
            shutil.copytree(tmp_path / "run", tmp_path / "left")
        return 0

    train(tmp_path / "run", [1] * batches, eval_env=partial(Lever, luck=what_a_kill_would_leave))
    assert ts.load(tmp_path / "left", net=torch.nn.Linear(1, 2)).act(SEEN) == 1


def train_until_killed(out):
    train(out, [1, 1], eval_env=partial(Lever, luck=lambda: os.kill(os.getpid(), signal.SIGKILL)))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs POSIX signals")
def test_a_run_that_is_killed_in_its_first_evaluation_can_be_resumed(tmp_path):
    process = multiprocessing.get_context("spawn").Process(
        target=train_until_killed, args=[tmp_path]
    )
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    result = train(tmp_path, [1], first=1, eval_env=Lever, resume=True)
    assert (result.frames, result.mean_return) == (2 * BATCH, 1)


@pytest.mark.parametrize("options", [{}, {"algorithm": "dqn", "warmup": 0}], ids=["ppo", "dqn"])
def test_replaying_the_best_weights_leaves_the_training_as_it_was(tmp_path, options):
    sizes = {"num_envs": 4, "steps": 4, "hidden": 8, "eval_episodes": 1, "eval_every": BATCH}
    train = partial(ts.train, "gym/CartPole-v1", **sizes, **options)
    train(out=tmp_path / "with", frames=2 * BATCH)
    shutil.copytree(tmp_path / "with", tmp_path / "without")
    (tmp_path / "without" / "best.pt").unlink()
    first, second = (
        train(out=tmp_path / name, frames=5 * BATCH, resume=True).policy
        for name in ("with", "without")
    )
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert first.value(np.ones(4, np.float32)) == second.value(np.ones(4, np.float32))
