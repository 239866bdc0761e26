"""Collection speed with masks and checks enabled, against TorchRL's envs without them."""

from collections.abc import Iterator
from functools import partial

import torch
import vmas
from torchrl.envs import GymEnv, SerialEnv, VmasEnv

import torchspecs as ts
from benchmarks.harness import Result, compare


def rollout(env, steps):
    return partial(env.rollout, steps, break_when_any_done=False)


def run() -> Iterator[Result]:
    ours = ts.make("gym/Taxi-v4", num_envs=64, seed=0)
    serial = SerialEnv(64, partial(GymEnv, "Taxi-v4", categorical_action_encoding=True))
    baselines = {"TorchRL SerialEnv": rollout(serial, 100)}
    yield compare("Collect from 64 Taxi envs", rollout(ours, 100), baselines, target=6)

    options = {"scenario": "navigation", "num_envs": 256, "continuous_actions": False}
    everything = torch.ones(9, dtype=torch.bool)
    plain = {"TorchRL VmasEnv, no mask": rollout(VmasEnv(**options), 20)}
    sources = {"raw VMAS": vmas.make_env(**options), "TorchRL's VmasEnv": VmasEnv(**options)}
    for name, source in sources.items():
        masked = rollout(ts.with_mask(source, lambda td: everything), 20)
        yield compare(f"with_mask on {name}, 256 envs", masked, plain, target=1 / 1.1, rounds=15)
