import copy
from pathlib import Path

import onnx
import pytest
import torch
from gymnasium import spaces
from torch import nn

import torchspecs as ts
from tests.export.models import HYBRID, TARGETS, Model, masked_bandit, opinionated
from tests.guarantees.test_export import Squad

VERSION_1 = Path(__file__).parents[1] / "data" / "export" / "version_1.onnx"


def linear_policy():
    """The policy that the stored model was exported from."""
    net = nn.Linear(2, 12)
    net.weight.data, net.bias.data = torch.arange(24.0).sin().reshape(12, 2), torch.zeros(12)
    return ts.MaskedPolicy(masked_bandit(HYBRID), net)


def edited(tmp_path, edit):
    model = onnx.load(VERSION_1)
    edit(model)
    onnx.save(model, tmp_path / "edited.onnx")
    return tmp_path / "edited.onnx"


def test_a_model_of_format_version_1_still_verifies():
    ts.verify_onnx(linear_policy(), str(VERSION_1))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("output", "message"), [(0, "greedy action"), (8, "continuous action")])
def test_a_model_of_other_weights_is_found_out(tmp_path, target, output, message):
    policy = linear_policy()
    path = ts.export_onnx(policy, tmp_path / "m.onnx", target=target)
    policy._nets[0].net.bias.data[output] += 0.2
    with pytest.raises(ts.ExportError, match=f"its {message} differs in"):
        ts.verify_onnx(policy, path)


def test_other_frequencies_are_found_out(tmp_path):
    policy = linear_policy()
    path = ts.export_onnx(policy, tmp_path / "m.onnx", deterministic=False)
    for output, message in [(6, "choice"), (9, "high continuous"), (10, "far from the mode")]:
        other = copy.deepcopy(policy)
        other._nets[0].net.bias.data[output] += 0.6
        with pytest.raises(ts.ExportError, match=f"it samples .*{message}"):
            ts.verify_onnx(other, path)


def test_another_epsilon_is_found_out(tmp_path):
    policy = opinionated(ts.MaskedQPolicy(masked_bandit(spaces.Discrete(5)), epsilon=0.1))
    path = ts.export_onnx(policy, tmp_path / "m.onnx", deterministic=False)
    policy.epsilon = 0.2
    with pytest.raises(ts.ExportError, match="the greedy choice more often"):
        ts.verify_onnx(policy, path)


def test_a_model_that_ignores_its_mask_is_found_out(tmp_path):
    def open_the_mask(model):
        for node in model.graph.node:
            if node.op_type == "Or":
                node.input[1] = "true"
        model.graph.initializer.append(onnx.helper.make_tensor("true", 9, [], [True]))

    with pytest.raises(ts.ExportError, match="takes a forbidden action in branch 0"):
        ts.verify_onnx(linear_policy(), edited(tmp_path, open_the_mask))


def test_a_model_of_other_actions_or_inputs_is_named():
    with pytest.raises(ts.ExportError, match=r"\[5, 3\].*the policy has.*\[4\]"):
        ts.verify_onnx(ts.MaskedPolicy(masked_bandit(spaces.Discrete(4))), VERSION_1)
    bounded = ts.MaskedPolicy(masked_bandit(HYBRID, ts.Bounds(lambda td: (0, 1))))
    with pytest.raises(ts.ExportError, match=r"the policy needs.*'action_bounds'"):
        ts.verify_onnx(bounded, VERSION_1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"torchspecs.format_version": None}, "no torchspecs metadata"),
        ({"torchspecs.format_version": "2"}, "format version '2'; this release reads version 1"),
        ({"torchspecs.settings": "{"}, "damaged metadata"),
        ({"torchspecs.settings": "[]"}, "damaged metadata"),
        ({"torchspecs.action_spec": None}, "damaged metadata"),
    ],
)
def test_bad_metadata_names_its_cause(tmp_path, change, message):
    def edit(model):
        entries = {entry.key: entry.value for entry in model.metadata_props} | change
        onnx.helper.set_model_props(model, {k: v for k, v in entries.items() if v})

    with pytest.raises(ts.ExportError, match=message):
        ts.verify_onnx(linear_policy(), edited(tmp_path, edit))


def test_a_missing_or_cut_file_names_its_cause(tmp_path):
    with pytest.raises(ts.ExportError, match=r"cannot read .*m\.onnx.*No such file"):
        ts.verify_onnx(linear_policy(), tmp_path / "m.onnx")
    (tmp_path / "m.onnx").write_bytes(VERSION_1.read_bytes()[:500])
    with pytest.raises(ts.ExportError, match="onnxruntime cannot load"):
        ts.verify_onnx(linear_policy(), tmp_path / "m.onnx")


def test_a_policy_that_has_diverged_is_not_exported(tmp_path):
    policy = opinionated(ts.MaskedPolicy(masked_bandit(spaces.Discrete(4))), float("nan"))
    with pytest.raises(ts.ExportError, match="only NaN"):
        ts.export_onnx(policy, tmp_path / "m.onnx")


def test_bad_arguments_name_their_cause(tmp_path):
    policy, path = linear_policy(), tmp_path / "m.onnx"
    with pytest.raises(ts.UnknownNameError, match="Did you mean 'unity'"):
        ts.export_onnx(policy, path, target="unit")
    with pytest.raises(ts.SetupError, match="for the generic target"):
        ts.export_onnx(policy, path, target="godot", logits=True)
    with pytest.raises(ts.SetupError, match="needs discrete actions"):
        ts.export_onnx(ts.MaskedPolicy(masked_bandit(spaces.Box(0, 1))), path, logits=True)
    with pytest.raises(ts.SetupError, match="got a Linear"):
        ts.export_onnx(nn.Linear(2, 2), path)
    with pytest.raises(ts.SetupError, match="lazy layers"):
        ts.export_onnx(ts.MaskedPolicy(masked_bandit(HYBRID), nn.LazyLinear(12)), path)
    with pytest.raises(ts.ExportError, match="is a folder"):
        ts.export_onnx(policy, tmp_path)
    ts.export_onnx(policy, path)
    with pytest.raises(ts.ExportError, match="cannot write"):
        ts.export_onnx(policy, path / "inside.onnx")


class HealsTheLiving(nn.Module):
    """A plain module, which is handed the tensordict since it holds an encoder."""

    def __init__(self, env):
        super().__init__()
        self.encoder = ts.ObservationEncoder(env)

    def forward(self, td):
        other_lives = td["agents", "active"].flip(-1).unsqueeze(-1)
        return self.encoder(td)[..., :2] + other_lives * torch.tensor([0.0, 9.0])


def test_a_net_around_an_encoder_is_told_which_teammates_live(tmp_path):
    env = ts.with_mask(Squad())
    policy = ts.MaskedPolicy(env, HealsTheLiving(env))
    with pytest.raises(ts.ExportError, match=r"'active'.*agent_axis=True"):
        ts.export_onnx(policy, tmp_path / "m.onnx")
    assert "active" in Model(ts.export_onnx(policy, tmp_path / "m.onnx", agent_axis=True)).inputs
