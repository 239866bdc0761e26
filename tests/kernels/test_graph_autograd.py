"""A replayed function has the results and the gradients that autograd gives the function itself."""

import pytest
import torch
from torch import nn

from torchspecs.kernels.graph_autograd import ReplayedFunction
from torchspecs.kernels.static_graph import expect_none


@pytest.fixture
def nets():
    return nn.ModuleList(
        nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)) for _ in range(2)
    )


def plain_and_replayed(nets):
    def function(x):
        first, second = (net(x) for net in nets)
        return [first.square().sum(), second.exp(), first.detach().max()]

    return function, ReplayedFunction(function, nets.parameters())


def gradients(total, nets, **options):
    return torch.autograd.grad(total, list(nets.parameters()), allow_unused=True, **options)


@pytest.mark.parametrize(
    "total",
    [
        lambda out: out[0] + out[1].sum(),
        lambda out: out[0] * out[1][2, 1] * out[2],
        lambda out: -3 * out[1].mean(),
    ],
)
def test_any_use_of_the_results_has_autograds_gradient(nets, total):
    function, replayed = plain_and_replayed(nets)
    optimiser = torch.optim.SGD(nets.parameters(), 0.01)
    kept = []
    for _ in range(5):
        x = torch.randn(5, 3)
        results = replayed(x)
        assert [each.requires_grad for each in results] == [True, True, False]
        found = [[each.detach() for each in results], gradients(total(results), nets)]
        kept.append((found, [function(x), gradients(total(function(x)), nets)]))
        optimiser.zero_grad()
        total(results).backward()
        optimiser.step()
    for found, expected in kept:
        torch.testing.assert_close(found, expected)


def test_calls_that_wait_for_their_backward_pass_keep_their_own_values(nets):
    function, replayed = plain_and_replayed(nets)
    inputs = torch.randn(6, 5, 3)
    results = [replayed(x) for x in inputs]
    assert [each is None for each in results] == [False] * 3 + [True] * 3
    found = gradients(sum(each[0] for each in results[:3]), nets)
    torch.testing.assert_close(found, gradients(sum(function(x)[0] for x in inputs[:3]), nets))


def test_a_gradient_can_be_differentiated_again(nets):
    x = torch.randn(5, 3)
    found = []
    for function in plain_and_replayed(nets):
        slope = gradients(function(x)[0], nets, create_graph=True)[0]
        found.append(gradients(slope.square().sum(), nets))
    torch.testing.assert_close(*found)


def test_a_step_before_the_backward_pass_is_refused_for_the_weights_that_it_changed(nets):
    _, replayed = plain_and_replayed(nets)
    first, second, _ = replayed(torch.randn(5, 3))
    first.backward()
    torch.optim.SGD(nets.parameters(), 0.01).step()
    second.sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        first.backward()


def test_a_function_with_its_own_backward_pass_is_not_replayed(nets):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = 2 * x
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.slope

    replayed = ReplayedFunction(lambda x: [Square.apply(nets[0](x))], nets.parameters())
    assert replayed(torch.randn(5, 3)) is None


def test_a_formula_is_not_replayed_where_it_does_not_hold(nets):
    def function(x):
        return [nets[0](x if expect_none(x < 0) else -x).sum()]

    replayed = ReplayedFunction(function, nets.parameters())
    x = torch.rand(5, 3)
    assert [replayed(each) is None for each in (-x, x, -x, x)] == [True, False, True, False]


def test_a_saved_tensor_that_is_changed_in_place_is_left_to_autograd_to_refuse(nets):
    def function(x):
        hidden = nets[0](x).tanh()
        hidden += 1
        return [hidden.sum()]

    assert ReplayedFunction(function, nets.parameters())(torch.randn(4, 3)) is None


def test_weights_that_move_before_the_backward_pass_are_followed(nets):
    function, replayed = plain_and_replayed(nets)
    x = torch.randn(4, 3)
    expected = gradients(function(x)[0], nets)
    gradients(replayed(x)[0], nets)
    total = replayed(x)[0]
    for weight in nets.parameters():
        before = weight.data
        weight.data = before.clone()
        before.fill_(9)
    torch.testing.assert_close(gradients(total, nets), expected)
