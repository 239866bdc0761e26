"""The internals of torch that the distributions rely on."""

import pytest
import torch

from torchspecs._compat.torch import is_batched_gradient


@pytest.mark.parametrize("batched", [False, True])
def test_a_batched_gradient_is_recognised_inside_a_backward_pass(batched):
    x, seen = torch.zeros(3, requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda grad: seen.append(is_batched_gradient(grad)))
    torch.autograd.grad(y, x, torch.eye(3) if batched else torch.ones(3), is_grads_batched=batched)
    assert seen == [batched]


def test_a_missing_gradient_is_not_batched():
    assert not is_batched_gradient(None)
