"""The wrappers and transforms whose work a model lacks are found wherever they are."""

from functools import partial

import gymnasium as gym
import pytest
from gymnasium import spaces
from torchrl.envs import (
    DoubleToFloat,
    ObservationNorm,
    RewardScaling,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    VecNormV2,
)

import torchspecs as ts
from tests.toys import Bandit
from torchspecs.envs.preprocessing import Preprocessing, find_preprocessing

Dial = partial(Bandit, spaces.Box(-1, 1, (2,)))
Pair = partial(Bandit, spaces.MultiDiscrete([3, 3]))
Normalized = gym.wrappers.NormalizeObservation


def transformed(*transforms):
    env = TransformedEnv(ts.with_mask(Pair()))
    for transform in transforms:
        env.append_transform(transform)
    return env


def frozen():
    env = transformed(normalizer := VecNormV2(["observation"]))
    env.reset()
    normalizer.freeze()
    return env


def worker():
    return transformed(VecNormV2(["observation"]))


def normalized_pair():
    return Normalized(Pair())


GYM, TORCHRL = (Preprocessing(running=(name,)) for name in ("NormalizeObservation", "VecNormV2"))
LAYERS = {
    "running": (worker, TORCHRL),
    "frozen": (frozen, Preprocessing(observations=("VecNormV2",))),
    "in workers": (lambda: SerialEnv(2, worker), TORCHRL),
    "in processes": (lambda: gym.vector.AsyncVectorEnv([normalized_pair], context="fork"), GYM),
    "over a vector env": (
        lambda: gym.wrappers.vector.NormalizeObservation(gym.vector.SyncVectorEnv([Pair])),
        GYM,
    ),
    "fixed": (
        lambda: transformed(ObservationNorm(1.0, 2.0, ["observation"])),
        Preprocessing(observations=("ObservationNorm",)),
    ),
    "clipped": (lambda: gym.wrappers.ClipAction(Dial()), Preprocessing(actions=("ClipAction",))),
    "rewards": (
        lambda: transformed(VecNormV2(["reward"]), RewardScaling(0.0, 2.0), RewardSum()),
        Preprocessing(),
    ),
    "harmless": (lambda: transformed(StepCounter(), DoubleToFloat()), Preprocessing()),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_layers_that_a_model_lacks_are_found(name):
    make, expected = LAYERS[name]
    raw = make()
    env = ts.with_mask(raw)
    assert find_preprocessing(env) == expected
    if name == "in processes":
        raw.close()
