"""Frames per second of `ts.train` with a shaped network, over those with the MLP on the same env.

A shaped network does many times the MLP's arithmetic, so these ratios are its price, and have no
target. Neither clock counts start-up or evaluation.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
from gymnasium import spaces

from benchmarks.cheap_envs import STATES, Flat, Structured
from benchmarks.equal_settings import our_speed, peer_speed
from benchmarks.harness import Result, compare_speeds

# The envs, the steps per batch and the minibatch.
SETTINGS = 16, 128, 256


def showing(shape, actions):
    """`Flat` with an observation of this shape, and this many actions."""
    random = np.random.default_rng(0)
    readings = random.standard_normal((STATES, *shape), np.float32)
    masks = random.random((STATES, actions)) < 0.5
    masks[:, -1] = True

    class Shaped(Flat):
        observation_space = spaces.Box(-np.inf, np.inf, shape, np.float32)
        action_space = spaces.Discrete(actions)

        def observe(self):
            return readings[self.state]

        def action_masks(self):
            return masks[self.state]

    return Shaped


CASES = (
    ("CandidateNet, 15 rows of 4", "candidates", showing((15, 4), 15)),
    ("CandidateNet, 100 rows of 8", "candidates", showing((100, 8), 100)),
    ("GridNet, 6 x 7 x 3", "grid", showing((6, 7, 3), 7)),
    ("GridNet, 19 x 19 x 4", "grid", showing((19, 19, 4), 361)),
)


def run() -> Iterator[Result]:
    for name, network, env in CASES:
        ours = partial(our_speed, env, *SETTINGS, network=network)
        mlp = partial(our_speed, env, *SETTINGS)
        yield compare_speeds(f"train, {name}", ours, "the MLP", mlp, rounds=3)
    ours = partial(our_speed, Structured, *SETTINGS, network="auto")
    peer = partial(peer_speed, Structured, *SETTINGS)
    name = 'train, network="auto", dict observation, MultiDiscrete'
    yield compare_speeds(name, ours, "MaskablePPO with the MLP", peer)
