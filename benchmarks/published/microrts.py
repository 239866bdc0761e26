"""MicroRTS mining on a 10 x 10 map, as in Huang and Ontañón (arXiv 2006.14171). It needs Java."""

import math
from unittest.mock import patch

import gym as old_gym
import gymnasium
import numpy as np
from gymnasium import spaces

from benchmarks.published.contest import Contest, Outcome, play, train_ours, train_peer

FRAMES, BEST_RETURN = 50_000, 40

np.int = int  # gym-microrts predates NumPy 1.24, and gym 0.24's registry.
with patch.object(old_gym.envs, "registry", type("Registry", (), {"env_specs": ["Microrts-v0"]})):
    import gym_microrts.envs
    from gym_microrts.v1 import envs as _registrations

(_MINING,) = (entry for entry in _registrations if entry["id"] == "MicrortsMining-v1")


class Mining(gymnasium.Env):
    """`MicrortsMining-v1` behind Gymnasium's interface. Closing it would end the process's JVM."""

    def __init__(self):
        self.game = gym_microrts.envs.GlobalAgentCombinedRewardEnv(**_MINING["kwargs"])
        self.action_space = spaces.MultiDiscrete(self.game.action_space.nvec)
        self.observation_space = spaces.Box(0, 1, self.game.observation_space.shape, np.int32)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.game.reset().astype(np.int32), {}

    def step(self, action):
        board, reward, over, _ = self.game.step(action)
        self.steps += 1
        is_cut = self.steps == _MINING["max_episode_steps"]
        return board.astype(np.int32), float(reward), bool(over), is_cut, {}

    def action_masks(self):
        return self.game.action_mask.astype(bool)


def train_mining(seed, frames, **options):
    """What `train_ours` returns, then the frames and mean return of each batch's episodes."""
    points = []

    def watch(now):
        if "train_return" in now.figures:
            points.append((now.frames, now.figures["train_return"]))

    options |= {"frames": frames, "idle_branches": True, "eval_episodes": 1}
    return *train_ours(Mining, seed, math.inf, watch, **options), points


def steps_to_the_best(points):
    """When all the episodes that ended in one batch first had the best return."""
    return next((frames for frames, mean in points if mean >= BEST_RETURN), math.inf)


def _ours(seed):
    result, took, points = train_mining(seed, FRAMES)
    print(f"Training episodes reached {BEST_RETURN} after {steps_to_the_best(points):,} steps.")
    return Outcome(play(Mining(), result.policy.act), result.frames, took)


def _peer(seed, seconds):
    act, frames = train_peer(Mining, seed, seconds)
    return Outcome(play(Mining(), act), frames, seconds)


MINING = Contest("MicroRTS mining, 10 x 10", "a return of 40 within 100,000 steps", _ours, _peer)
