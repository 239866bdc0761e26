"""Frames per second of `ts.train` and MaskablePPO, with the same env, networks, batch and epochs.

Neither clock counts start-up or evaluation.
"""

import tempfile
import time
from collections.abc import Iterator
from functools import partial

from sb3_contrib import MaskablePPO
from stable_baselines3.common.vec_env import DummyVecEnv

import torchspecs as ts
from benchmarks.cheap_envs import Flat, Structured
from benchmarks.harness import Result, compare_speeds

EPOCHS, BATCHES = 4, 4
LAYERS = {"net_arch": {"pi": [64, 64], "vf": [64, 64]}}
# MaskablePPO does not normalise, and has an MLP where "auto" takes a 4 x 4 reading for a board.
AS_THE_PEER = {"normalize": False, "network": "mlp"}
# The name, the env, its count, the steps per batch, the minibatch, and the target.
CASES = (
    ("1 env", Flat, 1, 2048, 256, 5),
    ("16 envs", Flat, 16, 128, 256, 3),
    ("256 envs", Flat, 256, 32, 2048, 2),
    ("16 envs, dict observation, MultiDiscrete", Structured, 16, 128, 256, 2.5),
)


def our_speed(env, num_envs, steps, minibatch, **more):
    ts.register("benchmark/env", env)
    with tempfile.TemporaryDirectory() as out:
        result = ts.train(
            "benchmark/env",
            frames=BATCHES * num_envs * steps,
            num_envs=num_envs,
            steps=steps,
            minibatch=minibatch,
            epochs=EPOCHS,
            hidden=(64, 64),
            eval_episodes=1,
            out=out,
            **{**AS_THE_PEER, **more},
        )
    return result.frames / result.seconds


def peer_speed(env, num_envs, steps, minibatch):
    policy = "MlpPolicy" if env is Flat else "MultiInputPolicy"
    return sb3_speed(MaskablePPO, policy, env, LAYERS, num_envs, steps, minibatch)


def sb3_speed(algorithm, policy, env, network, num_envs, steps, minibatch):
    model = algorithm(
        policy,
        DummyVecEnv([env] * num_envs),
        n_steps=steps,
        batch_size=minibatch,
        n_epochs=EPOCHS,
        ent_coef=0.01,
        policy_kwargs=network,
        device="cpu",
    )
    start = time.perf_counter()
    model.learn(BATCHES * num_envs * steps)
    return model.num_timesteps / (time.perf_counter() - start)


def run() -> Iterator[Result]:
    for name, *settings, target in CASES:
        ours, peer = partial(our_speed, *settings), partial(peer_speed, *settings)
        yield compare_speeds(f"train, {name}", ours, "MaskablePPO", peer, target=target, rounds=9)
