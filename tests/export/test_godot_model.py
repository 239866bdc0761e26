"""The Godot model's `output`, as old and new plugins read it."""

import math

import pytest
import torch
from gymnasium import spaces
from torch import nn

import torchspecs as ts
from tests.export.models import Model, Watcher, masked_bandit
from tests.godot_game import argmax_from

BRANCHES = [4, 3]
SCORES = {
    "ordinary": [0.3, -1.2, 2.0, 0.0, -0.5, 0.1, -3.0],
    "negative": [-9.0, -2.0, -3.5, -4.0, -1.0, -2.0, -0.5],
    "very negative": [-3e9, -1e9, -2e9, -4e9, -3e30, -2e30, -1e30],
    "nearly tied": [-3e-9, -2e-9, -1e-9, -4e-9, 1e-9, 3e-9, 2e-9],
    "huge": [1e30, 3e38, -3e30, 0.0, 0.0, 1e37, 2e37],
}


class Fixed(nn.Module):
    def __init__(self, scores):
        super().__init__()
        self.scores = nn.Parameter(torch.tensor(scores))

    def forward(self, observation):
        return self.scores + 0 * observation[..., :1]


def run(tmp_path, make, scores, hook=None, **options):
    """The model's output under every mask that leaves a choice, and those masks, by branch."""
    policy = make(masked_bandit(spaces.MultiDiscrete(BRANCHES)), Fixed(scores), mask_hook=hook)
    model = Model(ts.export_onnx(policy, tmp_path / "m.onnx", target="godot", **options))
    masks = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 7)
    masks = masks[masks[:, :4].any(-1) & masks[:, 4:].any(-1)]
    rows = len(masks)
    feed = {"observation": torch.zeros(rows, 2), "state_ins": torch.ones(rows)}
    output = model(**feed, action_mask=masks)["output"]
    return output.split(BRANCHES, -1), masks.bool().split(BRANCHES, -1)


def choices(output, start):
    return torch.tensor([argmax_from(start, row) for row in output.tolist()])


@pytest.mark.parametrize("make", [ts.MaskedPolicy, ts.MaskedQPolicy])
@pytest.mark.parametrize("name", SCORES)
def test_every_plugin_takes_the_best_allowed_choice_and_samples_from_the_softmax(
    tmp_path, make, name
):
    scores = torch.tensor(SCORES[name]).double().split(BRANCHES)
    for output, mask, own in zip(*run(tmp_path, make, SCORES[name]), scores, strict=True):
        expected = own.where(mask, -math.inf)
        assert output.isfinite().all()
        for start in (0, -math.inf):
            assert torch.equal(choices(output, start), expected.argmax(-1))
        chances = output.double().softmax(-1)
        torch.testing.assert_close(chances, expected.softmax(-1), rtol=0, atol=1e-6)
        assert not chances[~mask].any()


@pytest.mark.parametrize("make", [ts.MaskedPolicy, ts.MaskedQPolicy])
@pytest.mark.parametrize(
    "options", [{"deterministic": False}, {"hook": ts.Joint(lambda td: 1 - torch.eye(4, 3))}]
)
def test_every_plugin_takes_the_choice_that_the_model_made_itself(tmp_path, make, options):
    for output, mask in zip(*run(tmp_path, make, SCORES["negative"], **options), strict=True):
        chosen = choices(output, 0)[:, None]
        assert mask.gather(-1, chosen).all()
        assert (output.softmax(-1).gather(-1, chosen) == 1).all()


@pytest.mark.parametrize("name", ["state_ins", "state_outs", "output"])
def test_an_observation_with_a_name_of_the_plugins_is_refused(tmp_path, name):
    env = ts.with_mask(Watcher(spaces.Dict({name: spaces.Box(-1, 1, (1,))}), spaces.Discrete(2)))
    with pytest.raises(ts.ExportError, match=f"observation '{name}' has the name.*Rename it"):
        ts.export_onnx(ts.MaskedPolicy(env), tmp_path / "m.onnx", target="godot")
