"""Faults that a correct export never shows, so each is put in by hand."""

import onnx
import pytest
import torch
from gymnasium import spaces

import torchspecs as ts
from tests.export.models import masked_bandit
from tests.training.tasks import QUICK
from torchspecs.export.graph.sampling import uniform_like


def test_a_model_with_a_fixed_batch_size_fails_verification(tmp_path):
    policy = ts.MaskedPolicy(masked_bandit(spaces.Discrete(3)))
    model = onnx.load(path := ts.export_onnx(policy, tmp_path / "m.onnx"))
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_value = 1024  # The size of the large batch.
    onnx.save(model, path)
    with pytest.raises(ts.ExportError, match="fails on a batch of 1 "):
        ts.verify_onnx(policy, path)


def test_a_model_with_a_wrong_recurrent_state_fails_verification(tmp_path):
    policy = ts.train("gym/CartPole-v1", recurrent="gru", out=tmp_path, **QUICK).policy
    model = onnx.load(path := ts.export_onnx(policy, tmp_path / "m.onnx"))
    state = model.graph.output[-1].name
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = ["right" if name == state else name for name in names]
    model.graph.node.append(onnx.helper.make_node("Neg", ["right"], [state]))
    onnx.save(model, path)
    with pytest.raises(ts.ExportError, match=f"its '{state.removeprefix('next_')}' differs"):
        ts.verify_onnx(policy, path)


@pytest.mark.parametrize("bounds", [(-2, 1), (-1, 2)])
def test_godot_refuses_a_range_that_is_too_wide_at_either_end(tmp_path, bounds):
    policy = ts.MaskedPolicy(masked_bandit(spaces.Box(*bounds)))
    with pytest.raises(ts.ExportError, match="cuts every one"):
        ts.export_onnx(policy, tmp_path / "m.onnx", target="godot")


def test_sampling_noise_is_finite_at_both_ends_of_the_uniform(monkeypatch):
    monkeypatch.setattr(torch, "rand_like", lambda value: value)
    uniform = uniform_like(torch.tensor([0.0, 1.0]))
    assert (uniform.log() + (1 - uniform).log()).isfinite().all()
