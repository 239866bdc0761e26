"""A torch without the TorchScript exporter is named, and no file of another opset is written."""

import sys

import onnx
import pytest
import torch
from gymnasium import spaces

import torchspecs as ts
from tests.toys import Bandit

OPSETS = {"generic": 17, "unity": 15, "godot": 17}


def export(tmp_path, target):
    policy = ts.MaskedPolicy(ts.with_mask(Bandit(spaces.Discrete(3))))
    return ts.export_onnx(policy, tmp_path / "model.onnx", target=target)


@pytest.mark.parametrize("target", OPSETS)
def test_a_model_has_its_targets_opset(tmp_path, target):
    imports = onnx.load(export(tmp_path, target)).opset_import
    assert [(entry.domain, entry.version) for entry in imports] == [("", OPSETS[target])]


def test_a_torch_without_the_exporter_is_named_with_the_fix(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.onnx._internal.torchscript_exporter.utils", None)
    with pytest.raises(ts.ExportError, match=r"opset 15.*TorchScript exporter.*pip install"):
        export(tmp_path, "unity")


@pytest.mark.parametrize("only_large_models", [False, True])
def test_an_exporter_that_writes_another_opset_leaves_no_file(
    tmp_path, monkeypatch, only_large_models
):
    real = torch.onnx.export

    def newer(*arguments, opset_version, **options):
        obeys = only_large_models and "input_names" not in options
        return real(*arguments, opset_version=opset_version if obeys else 18, **options)

    monkeypatch.setattr(torch.onnx, "export", newer)
    with pytest.raises(ts.ExportError, match=r"opset 17.*it wrote opset 18.*pip install"):
        export(tmp_path, "godot")
    assert not list(tmp_path.iterdir())
