"""Stacks of products, small convolutions and their reductions give what torch gives."""

import pytest
import torch
from torch.nn import functional

from torchspecs.kernels.static_graph import StaticGraph


def assert_replayed(function, *shapes):
    def with_gradients(*inputs):
        inputs = [each.detach().requires_grad_() for each in inputs]
        result = function(*inputs)
        return [result, *torch.autograd.grad(result.square().sum(), inputs)]

    def drawn():
        return [torch.randn(shape, dtype=torch.float64) for shape in shapes]

    graph = StaticGraph(with_gradients, drawn())
    inputs = drawn()
    torch.testing.assert_close(graph(*inputs), with_gradients(*inputs))


@pytest.mark.parametrize("beta", [1, 0.5])
@pytest.mark.parametrize("count", [1, 3, 70])
def test_attention(count, beta):
    def attention(bias, queries, keys, values):
        scores = torch.baddbmm(bias, queries, keys.mT, alpha=0.3, beta=beta)
        mixed = scores.softmax(-1) @ values + scores.amax(-1, keepdim=True)
        return torch.stack([mixed.amin(1), mixed.mean((0, 1)).expand(count, -1)], -1)

    assert_replayed(attention, (count, 1, 9), (count, 9, 4), (count, 9, 4), (count, 9, 10))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "options", [{}, {"padding": 1}, {"padding": (2, 0), "stride": (2, 3)}, {"dilation": 2}]
)
def test_a_small_convolution(options, layout):
    def convolved(images, weight, bias):
        return functional.conv2d(images.contiguous(memory_format=layout), weight, bias, **options)

    assert_replayed(convolved, (2, 3, 6, 7), (4, 3, 3, 2), (4,))


@pytest.mark.parametrize(("inputs", "outputs"), [(64, 9), (18, 64)])
def test_a_narrow_layer_on_many_rows(inputs, outputs):
    assert_replayed(functional.linear, (400, inputs), (outputs, inputs), (outputs,))


@pytest.mark.parametrize("keepdim", [False, True])
def test_the_largest_of_each_row(keepdim):
    assert_replayed(lambda values: values.max(-1, keepdim).values, (4, 3, 5))
