"""Training time to a greedy return of 7 on Taxi, against a tuned MaskablePPO."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from unittest.mock import patch

import gymnasium as gym
import numpy as np
from sb3_contrib import MaskablePPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import torchspecs as ts
from benchmarks.harness import Result
from torchspecs.evaluation.evaluator import Evaluator

TARGET, MOST_FRAMES = 7, 400_000
# A seed takes 50,000 to 300,000 frames, so the median of a few says little.
SEEDS = 25
# The best of five settings that were tried for it.
TUNED = {"n_steps": 128, "batch_size": 256, "n_epochs": 4, "learning_rate": 3e-3, "gamma": 0.95}


def sampled_return(taxi, actions, random):
    """The mean return of a table of actions over 300 random starts, as `train` measures it."""
    total = 0.0
    for state in random.choice(500, 300, p=taxi.initial_state_distrib):
        for _ in range(200):
            _, state, reward, done = taxi.P[state][actions[state]][0]
            total += reward
            if done:
                break
    return total / 300


def peer_seconds(seed):
    """Time spent collecting and learning. It is evaluated, off the clock, after every batch."""
    taxi, random = gym.make("Taxi-v4").unwrapped, np.random.default_rng(seed)
    masks = np.array([taxi.action_mask(state) for state in range(500)], bool)

    def masked():
        return ActionMasker(gym.make("Taxi-v4"), lambda env: masks[env.unwrapped.s])

    envs = VecNormalize(DummyVecEnv([masked] * 16), norm_obs=False, gamma=0.95)
    model = MaskablePPO("MlpPolicy", envs, ent_coef=0.05, seed=seed, device="cpu", **TUNED)
    seconds = 0.0
    while model.num_timesteps < MOST_FRAMES:
        start = time.perf_counter()
        model.learn(16 * 128, reset_num_timesteps=False)
        seconds += time.perf_counter() - start
        actions, _ = model.predict(np.arange(500), action_masks=masks, deterministic=True)
        if sampled_return(taxi, actions.tolist(), random) >= TARGET:
            break
    return seconds


def run() -> Iterator[Result]:
    ours, evaluating, waits, peers = [], [], [], []

    def timed(*args, play=Evaluator.play, **kwargs):
        start = time.perf_counter()
        result = play(*args, **kwargs)
        evaluating[-1] += time.perf_counter() - start
        return result

    for seed in range(SEEDS):
        evaluating.append(0.0)
        with tempfile.TemporaryDirectory() as out, patch.object(Evaluator, "play", timed):
            start = time.perf_counter()
            result = ts.train("gym/Taxi-v4", seed=seed, target_return=TARGET, out=out)
            waits.append(time.perf_counter() - start)
        ours.append(result.seconds if result.mean_return >= TARGET else np.inf)
        peers.append(peer_seconds(seed))
    mine, theirs, wait = (statistics.median(times) for times in (ours, peers, waits))
    ratios = [theirs / seconds for seconds in ours]
    yield Result(
        "Train Taxi to a return of 7", "MaskablePPO", ratios, 2, f"{mine:.1f} s vs {theirs:.1f} s"
    )
    shares = [seconds / (seconds + spent) for seconds, spent in zip(ours, evaluating, strict=True)]
    note = f"{statistics.median(evaluating):.1f} s evaluating; {wait:.1f} s in total, with setup"
    yield Result("Training time", "Training plus evaluation", shares, 0.5, note)
