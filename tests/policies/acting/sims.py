"""Simulators that keep what they gave and got, and the tensordict path to compare `act` with."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torchrl.envs import ExplorationType, set_exploration_type

import torchspecs as ts

BOX = spaces.Box(-1, 1, (3,), np.float32)


class Sampler(gym.Env):
    """Random observations of any space, and with `masked` a random flat mask in `info`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, observations=BOX, actions=None, masked=True, length=4):
        self.observation_space, self.action_space = observations, actions or spaces.Discrete(5)
        self.branches = ts.ActionSpec.of(self.action_space).discrete_branches if masked else ()
        self.length, self.random = length, np.random.default_rng(0)
        self.observation_space.seed(0)

    def _report(self):
        self.seen, self.mask = self.observation_space.sample(), None
        self.picture = self.random.integers(0, 256, (10, 14, 3), np.uint8)
        if not self.branches:
            return self.seen, {}
        masks = [self.random.random(size) < 0.5 for size in self.branches]
        for mask in masks:
            mask[self.random.integers(len(mask))] = True
        self.mask = np.concatenate(masks)
        return self.seen, {"action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self._report()

    def step(self, action):
        self.got, self.steps = action, self.steps + 1
        observation, info = self._report()
        return observation, 1.0, self.steps >= self.length, False, info

    def render(self):
        return self.picture


def opinionated(policy, seed=0):
    """`policy` with weights large enough that each input matters."""
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in policy.parameters():
            fan_in = weight[0].numel() if weight.ndim > 1 else 100
            weight.copy_(2 * torch.randn(weight.shape, generator=random) / fan_in**0.5)
    return policy


def prefers(env, *scores, kind=ts.MaskedPolicy, **options):
    """A policy with these scores in every state."""
    net = torch.nn.Linear(
        ts.MaskedPolicy(env).state_dict()["_nets.0.net.head.0.weight"].shape[1], len(scores)
    )
    net.load_state_dict(
        {"weight": torch.zeros_like(net.weight), "bias": torch.tensor(scores) * 1.0}
    )
    return kind(env, net, **options)


def greedily(policy, td):
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return policy(td)


def assert_same(action, expected):
    """Equal in type, structure and dtype too."""
    assert type(action) is type(expected)
    if isinstance(expected, dict):
        assert list(action) == list(expected)
        action, expected = tuple(action.values()), tuple(expected.values())
    if isinstance(expected, tuple):
        for pair in zip(action, expected, strict=True):
            assert_same(*pair)
    else:
        action, expected = np.asarray(action), np.asarray(expected)
        assert (action.shape, action.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(action, expected, atol=1e-5)


def assert_follows(env, simulator, policy, act, steps=10, on_reset=lambda: None):
    """`act()` gives what the simulator gets from the policy's tensordicts. Returns the actions."""
    td, actions = env.reset(), []
    for _ in range(steps):
        actions.append(act())
        stepped, td = env.step_and_maybe_reset(greedily(policy, td))
        assert_same(actions[-1], simulator.got)
        assert simulator.action_space.contains(actions[-1])
        if stepped["next", "done"].any():
            on_reset()
    return actions
