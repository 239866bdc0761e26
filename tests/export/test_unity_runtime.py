"""A Unity model holds only what Sentis runs, and runs as ONNX says."""

from functools import partial

import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from hypothesis import example, given, settings, strategies as st
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from torch import nn

import torchspecs as ts
from tests.export.models import Model, Watcher, opinionated
from tests.stored.runs_v2 import FOLDER
from torchspecs.export.targets.sentis import OPERATORS

SEEN = spaces.Box(-3, 3, (3,))


class Cast(OpRun):
    """Sentis has float32 and int32 alone, and a bool is an int: 0.5 becomes 0, and 2 is not 1."""

    def _run(self, value, to=None, **_):
        if to == onnx.TensorProto.BOOL:
            return (np.trunc(value.astype(np.float64)) == 1,)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(to)
        return (value.astype(np.float32 if dtype.kind == "f" else dtype),)


def export(tmp_path, hook=None, net=None, seen=SEEN):
    env = ts.with_mask(Watcher(seen, spaces.Discrete(4)))
    policy = opinionated(ts.MaskedPolicy(env, net, mask_hook=hook))
    return ts.export_onnx(policy, tmp_path / "model.onnx", target="unity")


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


# Each hook, and what it allows in plain NumPy.
CASTS = {
    "bool": (lambda x: x.bool(), lambda x: x != 0),
    "integers": (lambda x: x.long().bool(), lambda x: abs(x) >= 1),
    "logical_not": (torch.logical_not, lambda x: x == 0),
    "logical_and": (lambda x: x.logical_and(x[..., :1]), lambda x: (x != 0) & (x[0] != 0)),
}


@pytest.mark.parametrize("name", CASTS)
def test_a_cast_to_bool_means_the_same_under_truncation(tmp_path, name):
    cast, reference = CASTS[name]

    def hook(td):
        return torch.cat([cast(td["observation"]), td["observation"][..., :1] < 9], -1)

    net = nn.Linear(3, 4)
    net.weight.data[:], net.bias.data[:] = 0, torch.tensor([300.0, 200, 100, 0])
    path = export(tmp_path, hook, net)
    sentis, runtime = ReferenceEvaluator(onnx.load(path), new_ops=[Cast]), Model(path)
    values = st.sampled_from([0, 1]) | st.floats(-3, 3, width=32, allow_subnormal=False)

    @settings(max_examples=25, deadline=None, derandomize=True, database=None)
    @given(st.lists(values, min_size=3, max_size=3))
    @example([0.5, -0.5, 0])
    @example([2, 0, 0])
    def check(row):
        seen, mask = np.float32([row]), np.ones((1, 4), np.float32)
        first_allowed = [*reference(seen[0]), True].index(True)
        (in_unity,) = sentis.run(["discrete_actions"], {"obs_0": seen, "action_masks": mask})
        by_onnx = runtime(obs_0=torch.from_numpy(seen), action_masks=torch.from_numpy(mask))
        assert in_unity.item() == by_onnx["discrete_actions"].item() == first_allowed

    check()


def test_the_list_names_operators_of_onnx():
    assert all(map(onnx.defs.has, OPERATORS))


def test_an_operator_that_unity_lacks_is_named(tmp_path):
    def hook(td):
        square = td["observation"][..., :1, None] + torch.eye(2)
        return (torch.arange(4) > 0) | (torch.linalg.det(square)[..., None] > 0)

    with pytest.raises(ts.ExportError, match=r'operator Det, which Unity.*target="generic"'):
        export(tmp_path, hook)
    assert not list(tmp_path.iterdir())


def test_an_identity_matrix_and_a_product_of_integers_are_rewritten(tmp_path):
    def hook(td):
        return (td["observation"] > 0).long() @ torch.eye(3, 4, dtype=torch.long) == 0

    path = export(tmp_path, hook)
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    products = [types[node.output[0]] for node in graph.node if node.op_type == "MatMul"]
    assert set(products) == {onnx.TensorProto.FLOAT}
    found = Model(path)(obs_0=torch.ones(1, 3), action_masks=torch.ones(1, 4))
    assert found["discrete_actions"].item() == 3


@pytest.mark.parametrize(
    ("pool", "ignored"),
    [
        (nn.MaxPool1d(2, ceil_mode=True), None),  # The length is even.
        (nn.AvgPool1d(2), None),
        (nn.MaxPool1d(4, ceil_mode=True), "ceil_mode of MaxPool"),
        (nn.MaxPool1d(2, dilation=2), "dilations of MaxPool"),
        (nn.AvgPool1d(3, padding=1), "count_include_pad of AveragePool"),
    ],
)
def test_a_setting_that_unity_ignores_is_refused_if_it_matters(tmp_path, pool, ignored):
    layers = nn.Sequential(nn.Unflatten(-1, (1, 6)), pool, nn.Flatten())
    net = layers.append(nn.Linear(layers(torch.zeros(1, 6)).shape[1], 4))
    run = partial(export, tmp_path, net=net, seen=spaces.Box(-3, 3, (6,)))
    if ignored is None:
        assert operators(run()) & {"MaxPool", "AveragePool"}
    else:
        with pytest.raises(ts.ExportError, match=f'ignores {ignored}.*target="generic"'):
            run()


@pytest.mark.parametrize("name", ["candidates", "grid", "dqn", "sac"])
def test_our_own_networks_need_no_other_operator(tmp_path, name):
    path = ts.export_onnx(ts.load(FOLDER / name), tmp_path / "model.onnx", target="unity")
    assert operators(path) <= OPERATORS


def test_the_choice_of_a_combination_needs_no_float64(tmp_path):
    env = ts.with_mask(Watcher(SEEN, spaces.MultiDiscrete([2, 2])))
    policy = ts.MaskedPolicy(env, mask_hook=ts.Joint(lambda td: [[True, True], [False, True]]))
    graph = onnx.load(ts.export_onnx(policy, tmp_path / "model.onnx", target="unity")).graph
    casts = {node.attribute[0].i for node in graph.node if node.op_type == "Cast"}
    assert onnx.TensorProto.DOUBLE not in casts
