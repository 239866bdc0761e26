"""One observation takes a shorter way than a batch does, and gets the same answer."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import torchspecs as ts
from tests.networks.shaped_envs import Noise, box
from torchspecs.policy.inference.replay import Arguments
from torchspecs.torchrl.policies.base import actor_of, inference_of

TINY = {"frames": 32, "steps": 32, "eval_episodes": 1, "progress": False, "seed": 0}


def only_if_positive(td):
    """Action 0 needs a positive reading. The hook also reads a done flag."""
    mask = td["action_mask"]
    mask[..., 0] &= (td["things"][..., 0, 0] > 0) & ~td["done"][..., 0] | (mask.sum(-1) == 1)
    return mask


def simulator():
    observed = spaces.Dict(things=box(5, 5), phase=spaces.Discrete(3, start=4))
    return Noise(observed, spaces.Discrete(5))


def trained(folder, **options):
    policy = ts.train(simulator, out=folder, **TINY, **options).policy
    for module in (policy, actor_of(policy).critic):
        for weight in module.parameters():
            weight.data += 0.2 * torch.randn_like(weight)
    return policy


def assert_as_in_a_batch(policy):
    env = simulator()
    pairs = [(env.reset(seed=seed)[0], env.action_masks()) for seed in range(24)]
    pairs = [({**seen, "phase": int(seen["phase"])}, mask) for seen, mask in pairs]
    stacked = {key: np.stack([seen[key] for seen, _ in pairs]) for key in ("things", "phase")}
    masks = np.stack([mask for _, mask in pairs])
    assert [policy.act(*pair) for pair in pairs] == policy.act(stacked, masks).tolist()
    values = pytest.approx(policy.value(stacked, masks), rel=1e-3, abs=1e-4)
    assert [policy.value(*pair) for pair in pairs] == values
    inference = inference_of(policy)
    given = [Arguments(*pair) for pair in pairs]
    assert list(map(inference.value_of(None), given)) == values
    chances = np.stack(list(map(inference.chances_of(None), given)))
    expected = inference.chances(Arguments(stacked, masks), None)
    assert chances == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("hook", [None, only_if_positive])
@pytest.mark.parametrize("network", ["mlp", "candidates", "grid"])
def test_it_gets_the_answer_of_a_batch_also_after_a_change(network, hook, tmp_path):
    policy = trained(tmp_path, network=network, mask_hook=hook)
    assert_as_in_a_batch(policy)
    for module in (policy, actor_of(policy).critic):
        for layer in module.modules():
            if isinstance(layer, nn.Linear):
                layer.weight = nn.Parameter(-layer.weight)
    assert_as_in_a_batch(policy)


@pytest.mark.parametrize("phase", [3, 7])
def test_a_category_outside_its_space_is_refused(phase):
    env = simulator()
    policy = ts.MaskedPolicy(ts.with_mask(env))
    with pytest.raises(ts.SpecError, match="phase"):
        policy.act({**env.reset()[0], "phase": phase}, env.action_masks())
