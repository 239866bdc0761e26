"""What each feature costs in `ts.train`, against the same run without it."""

from collections.abc import Iterator
from functools import partial

import gymnasium as gym
from torch import nn
from torchrl.envs import StepCounter, TransformedEnv

import torchspecs as ts
from benchmarks.cheap_envs import Continuous, Flat
from benchmarks.equal_settings import our_speed
from benchmarks.harness import Result, compare_speeds


def batch(num_envs):
    return gym.vector.SyncVectorEnv([Flat] * num_envs)


def with_transform(num_envs):
    return TransformedEnv(ts.with_mask(batch(num_envs)), StepCounter())


def with_missions(num_envs):
    return ts.with_missions(batch(num_envs), {"a": 0, "b": 1}, apply=lambda env, mission: None)


def factory_with_missions():
    return ts.with_missions(Flat(), {"a": 0, "b": 1}, apply=lambda env, mission: None)


def layers():
    return nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)
    )


class OwnModule(nn.Module):
    """The same layers in a class that reads a setting, and so is not recorded."""

    temperature = 1.0

    def __init__(self):
        super().__init__()
        self.layers = layers()

    def forward(self, observation):
        return self.layers(observation) / self.temperature


def same_mask(td, chosen=None):
    return td["action_mask"]


SET_UPS = {
    "Normalisation, which is the default": (Flat, {"normalize": True}),
    "A rule": (Flat, {"rule": same_mask}),
    "A hook": (Flat, {"mask_hook": same_mask}),
    "Missions": (with_missions, {}),
    "A factory that returns a wrapped env": (factory_with_missions, {}),
    "Your own Sequential of Linear and ReLU": (Flat, {"net": layers(), "network": None}),
    "The same in a class that cannot be recorded": (Flat, {"net": OwnModule(), "network": None}),
    "Continuous actions": (Continuous, {}),
    "A Dependent rule": (Flat, {"rule": ts.Dependent(same_mask)}),
    "A TorchRL transform on the env": (with_transform, {}),
    'recurrent="gru"': (Flat, {"recurrent": "gru"}),
}


def run() -> Iterator[Result]:
    for num_envs, steps in ((16, 128), (1, 512)):
        plain = partial(our_speed, Flat, num_envs, steps, 256)
        for name, (env, options) in SET_UPS.items():
            ours = partial(our_speed, env, num_envs, steps, 256, **options)
            yield compare_speeds(
                f"{name}, {num_envs} x {steps}", ours, "Without it", plain, rounds=3
            )
