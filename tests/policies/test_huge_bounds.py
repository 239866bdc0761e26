"""Bounds of 1e10 stand for none, except for the weights that were trained to span them."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces

import torchspecs as ts
from tests.policies.acting.sims import Sampler

SEEN = np.zeros(3, np.float32)


def constant(bias=(0.25, 0.25, 0.0, 0.0)):
    space = spaces.Box(np.float32([-1e10, -4]), np.float32([1e10, 4]))
    net = torch.nn.Linear(3, 4)
    net.load_state_dict({"weight": torch.zeros(4, 3), "bias": torch.tensor(bias)})
    return ts.MaskedPolicy(ts.with_mask(Sampler(actions=space)), net)


def test_a_new_policy_does_not_scale_to_them(tmp_path):
    policy = constant()
    assert policy.act(SEEN).tolist() == [0.25, 1]
    torch.manual_seed(0)
    drawn = policy.act(np.zeros((2000, 3), np.float32), greedy=False)
    assert drawn[:, 0].std() == pytest.approx(0.6, abs=0.05)
    ts.verify_onnx(policy, ts.export_onnx(policy, tmp_path / "model.onnx", deterministic=False))


def test_weights_keep_the_scale_that_they_were_saved_with():
    new, policy = constant().state_dict(), constant()
    old = {key: new[key] for key in ("_nets.0.net.weight", "_nets.0.net.bias")}
    policy.load_state_dict(old)
    again = constant()
    again.load_state_dict(policy.state_dict())
    for each in (policy, again, copy.deepcopy(policy)):
        assert each.act(SEEN).tolist() == [2.5e9, 1]
    policy.load_state_dict(new)
    assert policy.act(SEEN).tolist() == [0.25, 1]
