"""An observation reaches the tensordict as the env gave it, or is refused."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

import torchspecs as ts
from tests.toys import Bandit

IMAGE = np.arange(72, dtype=np.uint8).reshape(4, 6, 3)
PIXELS = spaces.Box(0, 255, IMAGE.shape, np.uint8)


class Shows(gym.Env):
    """Starts inside its space, and then shows `value`."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, value):
        self.observation_space, self.value = space, value

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.value, 0.0, False, False, {}


class ShowsOneAgent(ParallelEnv):
    possible_agents = agents = ("solo",)

    def __init__(self, space, value):
        self.space, self.value = space, value

    def observation_space(self, agent):
        return self.space

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return {"solo": self.space.sample()}, {}

    def step(self, actions):
        return {"solo": self.value}, {}, {}, {}, {}


def _vector(space, value):
    return gym.vector.SyncVectorEnv([lambda: Shows(space, value)] * 2)


@pytest.fixture(params=[Shows, ShowsOneAgent, _vector])
def observed(request):
    def after_one_step(space, value):
        env = ts.with_mask(request.param(space, value))
        state = env.rand_step(env.reset())["next"]
        return state.get("agents", state)["observation"].reshape(-1, *space.shape)[-1].numpy()

    return after_one_step


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3)))[1:])
def test_an_observation_with_its_axes_in_another_order_is_refused(observed, axes):
    with pytest.raises(ts.SpecError, match=r"'observation' has shape .*\[4, 6, 3\].*transpose"):
        observed(PIXELS, IMAGE.transpose(axes))


@pytest.mark.parametrize("value", [IMAGE.reshape(8, 9), IMAGE[:2], IMAGE.ravel()[1:]])
def test_an_observation_of_another_shape_is_refused(observed, value):
    with pytest.raises(ts.SpecError, match=r"has shape .*\[4, 6, 3\]"):
        observed(PIXELS, value)


@pytest.mark.parametrize(
    ("space", "value", "shown"),
    [
        (PIXELS, IMAGE / 100, r"0\.01.*uint8.*255"),
        (PIXELS, IMAGE.astype(int) - 1, "-1.*uint8"),
        (PIXELS, np.full(IMAGE.shape, 300).tolist(), "300.*uint8"),
        (PIXELS, np.full(IMAGE.shape, np.nan), "nan.*uint8"),
        (spaces.Discrete(3), 1.5, r"1\.5"),
        (spaces.MultiBinary(2), [0.0, 0.5], r"0\.5"),
        (spaces.Box(0, 1, (2,), bool), np.array([0, 2]), "2.*bool"),
        (spaces.Box(0, 1, (2,)), [0.5, None], "None"),
    ],
)
def test_values_that_the_dtype_cannot_hold_are_refused(observed, space, value, shown):
    with pytest.raises(ts.SpecError, match=f"holds {shown}"):
        observed(space, value)


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (PIXELS, IMAGE.tolist()),
        (PIXELS, IMAGE.astype(float)),
        (PIXELS, IMAGE.ravel()),
        (PIXELS, IMAGE[None]),
        (PIXELS, IMAGE.reshape(4, 18)),
        (spaces.Box(0, 255, (72,), np.uint8), IMAGE),
        (spaces.Box(0, 255, (4, 6, 1), np.uint8), IMAGE[None, ..., 0]),
        (spaces.Box(0, 1, (1,)), 0.1),
        (spaces.Box(0, 1, (2,)), np.array([0.1, np.nan])),
        (spaces.Box(0, 1, (2,), bool), [0, 1]),
        (spaces.Discrete(3), np.array([2.0])),
    ],
)
def test_an_observation_that_loses_nothing_is_converted(observed, space, value):
    expected = np.array(value, space.dtype).reshape(space.shape)
    np.testing.assert_array_equal(observed(space, value), expected, strict=True)


@pytest.mark.parametrize("kind", ["observation", "action"])
@pytest.mark.parametrize("name", ["shape", "device"])
def test_a_name_that_a_spec_cannot_hold_is_refused(kind, name):
    env = Bandit(spaces.Discrete(2))
    setattr(env, f"{kind}_space", spaces.Dict({name: spaces.Discrete(2)}))
    with pytest.raises(ts.SpecError, match=f"the {kind} '{name}' has a name that TorchRL keeps"):
        ts.with_mask(env)
