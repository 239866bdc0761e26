"""Frames per second of `ts.train(algorithm="dqn")` and Stable-Baselines3's DQN.

Both have the same env, layers, minibatch, exploration, warm-up and gradient steps per frame. Ours
also masks, learns by double DQN on up to three steps, and moves its target at every step. Neither
normalises observations, and neither clock counts start-up or evaluation.
"""

import tempfile
import time
from collections.abc import Iterator
from functools import partial

import torch
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import DummyVecEnv

import torchspecs as ts
from benchmarks.cheap_envs import Flat
from benchmarks.harness import Result, compare_speeds

GRADIENT_STEPS, WARMUP, EPSILON = 1024, 256, 0.05
# The name, the number of envs, the steps between updates, the minibatch, its gradient steps, and
# the target.
CASES = (
    ("1 env, an update every 4 steps", 1, 4, 32, 1, 1),
    ("1 env, 64 updates every 256 steps", 1, 256, 32, 64, 1),
    ("16 envs, an update every 4 steps", 16, 4, 64, 1, 1),
    ("16 envs, 4 updates every 4 steps", 16, 4, 64, 4, 2),
    ("16 envs, 16 updates every 4 steps", 16, 4, 32, 16, 1),
)


def our_speed(num_envs, steps, minibatch, updates):
    with tempfile.TemporaryDirectory() as out:
        result = ts.train(
            Flat,
            algorithm="dqn",
            frames=GRADIENT_STEPS // updates * num_envs * steps,
            num_envs=num_envs,
            steps=steps,
            minibatch=minibatch,
            epochs=updates * minibatch // (num_envs * steps),
            warmup=WARMUP,
            epsilon=EPSILON,
            hidden=(64, 64),
            normalize=False,
            eval_episodes=1,
            out=out,
        )
    return result.frames / result.seconds


def peer_speed(num_envs, steps, minibatch, updates):
    frames = GRADIENT_STEPS // updates * num_envs * steps
    model = DQN(
        "MlpPolicy",
        DummyVecEnv([Flat] * num_envs),
        buffer_size=frames,
        learning_starts=WARMUP - 1,
        batch_size=minibatch,
        train_freq=steps,
        gradient_steps=updates,
        exploration_initial_eps=EPSILON,
        exploration_final_eps=EPSILON,
        policy_kwargs={"net_arch": [64, 64], "activation_fn": torch.nn.Tanh},
        device="cpu",
    )
    start = time.perf_counter()
    model.learn(frames)
    return model.num_timesteps / (time.perf_counter() - start)


def run() -> Iterator[Result]:
    for name, *settings, target in CASES:
        ours, peer = partial(our_speed, *settings), partial(peer_speed, *settings)
        title = f"train DQN, {name}"
        yield compare_speeds(title, ours, "Stable-Baselines3 DQN", peer, target=target)
