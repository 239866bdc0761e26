"""Envs, policies and a plain onnxruntime runner for the export tests."""

import gymnasium as gym
import onnxruntime
import torch
from gymnasium import spaces
from torchrl.envs import ExplorationType, set_exploration_type

import torchspecs as ts
from tests.toys import Bandit

TARGETS = ["generic", "unity", "godot"]
HYBRID = spaces.Dict(aim=spaces.Box(-1, 1, (2,)), move=spaces.Discrete(5), turn=spaces.Discrete(3))


class Watcher(gym.Env):
    """Random observations from any space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def masked_bandit(space, rule=None):
    """An env whose mask comes from a rule, so that every target takes it as an input."""
    size = ts.ActionSpec.of(space).mask_size
    return ts.with_mask(Bandit(space), rule or ((lambda td: [True] * size) if size else None))


def opinionated(policy, spread=0.3):
    """A fresh policy is nearly uniform, under which a wrong model would look right."""
    with torch.no_grad():
        for weight in policy.parameters():
            weight.add_(spread * torch.randn_like(weight))
    return policy


def greedy(policy, td):
    with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
        return policy(td.clone())


class Model:
    """An ONNX file, from tensors to tensors by name."""

    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(str(path), options)
        self.inputs = {v.name: (v.type[7:-1], v.shape) for v in self.session.get_inputs()}
        self.outputs = {v.name: (v.type[7:-1], v.shape) for v in self.session.get_outputs()}

    def __call__(self, **feed):
        results = self.session.run(None, {k: v.contiguous().numpy() for k, v in feed.items()})
        return dict(zip(self.outputs, map(torch.from_numpy, results), strict=True))
