"""`equal_settings` on 16 envs, one step away from its MLP and its discrete actions."""

from collections.abc import Iterator
from functools import partial

import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from benchmarks.cheap_envs import Continuous, Flat, Pixels
from benchmarks.equal_settings import LAYERS, our_speed, sb3_speed
from benchmarks.harness import Result, compare_speeds

ENVS, STEPS, MINIBATCH = 16, 128, 256
LAST_ACTION = torch.arange(32) == 31


class OwnNet(nn.Module):
    """A user's own class, as tutorials write one."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(64, 64)
        self.second = nn.Linear(64, 64)
        self.last = nn.Linear(64, 32)

    def forward(self, observation):
        hidden = nn.functional.silu(self.first(observation))
        hidden = nn.functional.silu(self.second(hidden))
        return self.last(hidden)


def hook(td):
    return (td["observation"][..., :32] > -1) | LAST_ACTION


class OurCNN(BaseFeaturesExtractor):
    """The layers that `train` gives a 64 x 64 image."""

    def __init__(self, space):
        super().__init__(space, features_dim=128)
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 16, 8, 4, 2), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
            *(nn.Conv2d(32, 64, 3, 2, 1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(1024, 128), nn.ReLU()),
        )

    def forward(self, images):
        return self.layers(images)


def speed(env, **options):
    return our_speed(env, ENVS, STEPS, MINIBATCH, **options)


# As ours: the actor has a layer and an LSTM, and the critic has two layers and no LSTM.
ONE_LSTM = {
    "lstm_hidden_size": 64,
    "enable_critic_lstm": False,
    "net_arch": {"pi": [64], "vf": [64]},
}
TWO_CNNS = {**LAYERS, "features_extractor_class": OurCNN, "share_features_extractor": False}
# Our run, the arguments of the peer's, and the target.
CASES = {
    "a user's own net": (
        lambda: speed(Flat, net=OwnNet(), network=None),
        (MaskablePPO, "MlpPolicy", Flat, {**LAYERS, "activation_fn": nn.SiLU}),
        2.5,
    ),
    "a hook": (
        partial(speed, Flat, mask_hook=hook),
        (MaskablePPO, "MlpPolicy", Flat, LAYERS),
        2.5,
    ),
    "continuous actions": (
        partial(speed, Continuous),
        (PPO, "MlpPolicy", Continuous, LAYERS),
        2,
    ),
    "an LSTM": (
        partial(speed, Flat, recurrent="lstm"),
        (RecurrentPPO, "MlpLstmPolicy", Flat, ONE_LSTM),
        6,
    ),
    "pixels": (
        partial(speed, Pixels),
        (MaskablePPO, "CnnPolicy", Pixels, TWO_CNNS),
        2,
    ),
}


def run() -> Iterator[Result]:
    for name, (ours, settings, target) in CASES.items():
        peer = partial(sb3_speed, *settings, ENVS, STEPS, MINIBATCH)
        yield compare_speeds(f"train, {name}", ours, settings[0].__name__, peer, target=target)
