"""SheepRL's `make_env` is the reference for shapes, dtypes and pixels."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sheeprl.utils.env import make_env
from sheeprl.utils.utils import dotdict

import torchspecs as ts
from tests.observations.cameras import Noise, image_space


def dict_env():
    space = spaces.Dict(
        last=image_space((90, 120, 3)),
        first=image_space((3, 70, 50)),
        gray=image_space((100, 80)),
        small=image_space((20, 30, 1)),
        state=spaces.Box(-1, 1, (5,), np.float32),
        other=spaces.Box(-1, 1, (2,), np.float32),
    )
    return Noise(space, length=9)


gym.register("Cameras-v0", dict_env)
RENDERING = {"render_mode": "rgb_array"}
ENVS = {
    "CartPole-v1": (RENDERING, ["rgb"], ["state"]),
    "LunarLander-v3": (RENDERING, ["custom_cnn_key"], ["custom_mlp_key"]),
    "Cameras-v0": ({}, ["last", "first", "gray", "small"], ["state"]),
}


def reference(name, cnn_keys, mlp_keys, screen_size, grayscale, frame_stack, frame_dilation):
    env = {
        "id": name,
        "wrapper": {"_target_": "gymnasium.make", "id": name, **ENVS[name][0]},
        "screen_size": screen_size,
        "grayscale": grayscale,
        "frame_stack": frame_stack,
        "frame_stack_dilation": frame_dilation,
        "action_repeat": 1,
        "actions_as_observation": {"num_stack": -1},
        "reward_as_observation": False,
        "max_episode_steps": None,
        "capture_video": False,
    }
    algo = {"cnn_keys": {"encoder": cnn_keys}, "mlp_keys": {"encoder": mlp_keys}}
    return make_env(dotdict({"env": env, "algo": algo}), seed=0, rank=0)()


@pytest.mark.parametrize("name", ENVS)
@pytest.mark.parametrize(
    ("screen_size", "grayscale", "frame_stack", "frame_dilation"),
    [(64, False, 1, 1), (64, True, 4, 1), (37, False, 3, 2)],
)
def test_observations_equal_sheeprls(name, screen_size, grayscale, frame_stack, frame_dilation):
    arguments, cnn_keys, mlp_keys = ENVS[name]
    options = {
        "cnn_keys": cnn_keys,
        "mlp_keys": mlp_keys,
        "screen_size": screen_size,
        "grayscale": grayscale,
        "frame_stack": frame_stack,
        "frame_dilation": frame_dilation,
    }
    theirs = reference(name, **options)
    ours = ts.select_observations(gym.make(name, **arguments), **options)

    def assert_alike(expected, td):
        for key in [*cnn_keys, *mlp_keys]:
            found, space = td[key].numpy(), theirs.observation_space[key]
            assert (found.shape, found.dtype) == (space.shape, space.dtype)
            assert ours.observation_spec[key].shape == space.shape
            np.testing.assert_array_equal(found, expected[key], strict=True)

    for seed in (0, 1):
        td = ours.reset(seed=seed)
        assert_alike(theirs.reset(seed=seed)[0], td)
        for step in range(8):
            td = ours.step_mdp(ours.step(td.set("action", torch.tensor(step % 2))))
            assert_alike(theirs.step(step % 2)[0], td)
