"""A recorded graph gives what the function itself gives, on other inputs and weights too."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.nn import functional

from tests.training.set_ups import built
from torchspecs.algorithms.gradient import Gradient, padded_size
from torchspecs.kernels.static_graph import (
    NotStaticError,
    StaticGraph,
    UnexpectedValueError,
    expect_none,
)
from torchspecs.kernels.tanh import tanh_by_exp
from torchspecs.networks.encoder import ImageEncoder
from torchspecs.observations.image_layout import ImageLayout
from torchspecs.spec.batch import Batch
from torchspecs.spec.tensordicts import as_batch
from torchspecs.torchrl.policies.base import actors_of


def changed_in_place(a, b):
    total = torch.zeros(a.shape, dtype=a.dtype)
    before = total + 1
    return total.add_(a).mul_(b) + before


# Each takes two tensors of one shape, `[rows, columns]`, and gives a third.
OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: torch.sub(a, b, alpha=2) / 3,
    lambda a, b: a * b.tanh() - 1,
    lambda a, b: a / (b.square() + 1).sqrt(),
    lambda a, b: (-a.abs()).exp() + b.clamp(max=1).expm1(),
    lambda a, b: (a.square() + 1).log() * b.clamp(-0.5, 0.5),
    lambda a, b: torch.minimum(a, b + 0.1) + a.relu(),
    lambda a, b: torch.where((b > 0.01) & ~(a >= 1.1), a, 0) + a.masked_fill(b < 0.01, 2),
    lambda a, b: torch.where((b > 0.01).any(-1, keepdim=True) | (a <= 0.1), a, b),
    lambda a, b: a.log_softmax(-1) + b.sum(0) / len(b) + b.mean(-1, keepdim=True),
    lambda a, b: torch.cat([a[:, 1:], b[:, :1]], -1) + a[:, 0, None] + b[0],
    lambda a, b: a.gather(-1, torch.zeros_like(b).long()),
    lambda a, b: (a @ b.T.tanh() @ b.tanh()) / a.numel(),
    lambda a, b: (a.T.contiguous() * 2).T + b.T.reshape(b.shape),
    lambda a, b: a.double().sin().to(a.dtype) + torch.tensor([1.0, 2.0]).sum() * b,
    lambda a, b: a[torch.arange(len(a)).flip(0)] + a.sum() / a.numel(),
    lambda a, b: a[:, ::2].sum(-1, keepdim=True) * b + a.sum(-1)[:, None],
    lambda a, b: torch.where((b * 3).long() * 2 - 1 == (a * 3).long(), a, b) + (a.long() + 0.5),
    lambda a, b: a * (b > 0.01).cumprod(0).sum(0) + 0.9 ** b.tanh() * a.mean(),
    lambda a, b: torch.where((a > -1.01).all(-1, keepdim=True), a.nan_to_num(), b),
    lambda a, b: ((b > 0.01).byte() - 0.5).mul_(3) * a + b,
    lambda a, b: a.max(0).values * b + a.max(-1, keepdim=True).indices,
    lambda a, b: (1 - a).sigmoid() * functional.silu(b) + functional.softplus(a) * b.erfc(),
    lambda a, b: functional.gelu(a) + functional.elu(b) + torch.rsub(a, 1, alpha=2),
    lambda a, b: (a.square().log1p() + 1).reciprocal() * (b != 0.5) + b.detach().max(),
    lambda a, b: a.clamp(b - 1.01, b + 0.01) + b.clamp(max=a + 0.01) + (a * 3).long().clamp(-1, 1),
    lambda a, b: (a.double() * b.sign().float()).to(a.dtype) + torch.stack([a, b]).sum(0),
    lambda a, b: (
        a * torch.arange(a.shape[1]).to(a.dtype).cos() + (a[None] @ b.T[None]).tanh()[0, :, :1]
    ),
    changed_in_place,
]


@settings(max_examples=100)
@given(
    program=st.lists(
        st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 9), st.integers(0, 9)),
        min_size=1,
        max_size=6,
    ),
    shape=st.sampled_from([(1, 1), (3, 3), (5, 2), (130, 33), (130, 5)]),
)
def test_any_program_and_its_gradient_equal_torchs(program, shape):
    torch.manual_seed(0)
    weight = torch.randn(shape, dtype=torch.float64, requires_grad=True)

    def function(x):
        values = [x, weight]
        for operation, first, second in program:
            values.append(operation(values[first % len(values)], values[second % len(values)]))
        total = (values[-1] * weight).sum()
        return [values[-1], values[len(values) // 2], *torch.autograd.grad(total, weight)]

    graph = StaticGraph(function, [torch.randn_like(weight)])
    for _ in range(2):
        weight.data.normal_()
        x = torch.randn_like(weight)
        torch.testing.assert_close(graph(x), function(x))


@pytest.mark.parametrize("shape", [(3, 3), (130, 5), (130, 33)])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_operation_equals_torchs_in_float32(operation, shape):
    def function(a, b):
        result = operation(a.requires_grad_(), b.requires_grad_())
        return [result, *torch.autograd.grad(result.square().sum(), [a, b], materialize_grads=True)]

    graph = StaticGraph(function, torch.randn(2, *shape))
    a, b = torch.randn(2, 200, shape[1])
    rows = torch.randint(200, shape[:1])
    torch.testing.assert_close(
        graph.on_rows_of(a, b)(rows), function(a[rows], b[rows]), atol=1e-4, rtol=1e-4
    )


def test_large_products_equal_those_in_float64():
    net = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 96))

    def gradients(net, x):
        return torch.autograd.grad(net(x).square().mean(), list(net.parameters()))

    graph = StaticGraph(lambda x: gradients(net, x), [torch.randn(600, 64)])
    x = torch.randn(600, 64)
    expected = gradients(copy.deepcopy(net).double(), x.double())
    torch.testing.assert_close(graph(x), expected, check_dtype=False, atol=1e-7, rtol=1e-4)


@pytest.mark.parametrize("count", [2, 2000])
def test_nothing_leaks_from_the_side_that_where_does_not_take(count):
    values = torch.tensor([math.nan, math.inf, -math.inf, -0.0, 1.0]).repeat(count)
    flags = torch.rand(len(values)) < 0.5
    graph = StaticGraph(lambda *given: [torch.where(*given)], [~flags, values, values])
    expected = torch.where(flags, values, values.roll(1))
    assert (
        graph(flags, values, values.roll(1))[0].view(torch.int32).equal(expected.view(torch.int32))
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.sum() > 0 else x,
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x + torch.randn(3),
        lambda x: x * expect_none(torch.rand(3) > 2),
        lambda x: x.add_(1),
        lambda x: x.bfloat16(),
    ],
    ids=["branch", "flags", "nonzero", "chance", "branch on a draw", "side effect", "dtype"],
)
def test_what_cannot_be_repeated_is_refused(function):
    with pytest.raises(NotStaticError):
        StaticGraph(lambda x: [function(x)], [torch.ones(3)])


def test_a_formula_for_the_usual_case_is_never_replayed_on_another():
    def root(x):
        return [x.sqrt() if expect_none(x < 0) else x.abs().sqrt()]

    graph = StaticGraph(root, [torch.tensor([-1.0, 1.0])])
    assert graph(torch.tensor([4.0, 9.0]))[0].tolist() == [2, 3]
    with pytest.raises(UnexpectedValueError):
        graph(torch.tensor([4.0, -9.0]))
    assert root(torch.tensor([4.0, -9.0]))[0].tolist() == [2, 3]


def test_a_graph_draws_what_its_function_would_and_recording_draws_nothing(monkeypatch):
    def noisy(x):
        return [x + torch.rand(40, dtype=torch.float64), torch.rand_like(x) * 2]

    x = torch.zeros(40)
    torch.manual_seed(1)
    expected = [noisy(x), noisy(x)]
    torch.manual_seed(1)
    monkeypatch.delattr(torch, "set_rng_state")  # It would rewind the other threads too.
    graph = StaticGraph(noisy, [x])
    for results in expected:
        torch.testing.assert_close(graph(x), results)


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_images_keep_their_pixels_when_their_channels_are_moved_last(channels):
    def planes(images):
        return [images.contiguous(memory_format=torch.channels_last).float()]

    first, second = torch.randint(256, (2, 4, channels, 30, 40), dtype=torch.uint8)
    assert StaticGraph(planes, [first])(second)[0].equal(second.float())


def test_the_quick_tanh_is_within_its_stated_error():
    sizes = torch.cat([torch.logspace(-30, 30, 1000), torch.linspace(0, 12, 200_000)])
    values = torch.cat([sizes, -sizes, torch.tensor([math.inf, -math.inf, math.nan])])
    found = torch.empty_like(values)
    with np.errstate(over="ignore"):
        for step in tanh_by_exp(values.numpy(), found.numpy()):
            step()
    expected = values.double().tanh()
    torch.testing.assert_close(found.double(), expected, atol=2e-7, rtol=0, equal_nan=True)


class Counted:
    """A loss that counts how often its Python code runs."""

    def __init__(self, net):
        self.net = net
        self.runs = 0

    def __call__(self, minibatch):
        self.runs += 1
        return self.net(minibatch["x"]).square().mean(), {}


def minibatch(rows=4):
    return Batch({"x": torch.randn(rows, 3)}, (rows,), {})


def test_plain_layers_are_recorded_once_per_shape_and_their_gradients_add_up():
    net = nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.GELU(), nn.Linear(5, 1))
    twin, loss = copy.deepcopy(net), Counted(net)
    gradient = Gradient(loss, [net])
    for rows in (4, 4, 6, 4):
        gradient.refresh()
        given = minibatch(rows)
        expected, _ = Counted(twin)(given)
        expected.backward()
        torch.testing.assert_close(gradient.backward(given)["loss"], expected)
    assert loss.runs == 2
    torch.testing.assert_close(*([w.grad for w in each.parameters()] for each in (net, twin)))


def test_a_module_of_the_users_runs_every_time():
    class Own(nn.Linear):
        pass

    loss = Counted(Own(3, 1))
    gradient = Gradient(loss, [loss.net])
    for _ in range(3):
        gradient.backward(minibatch())
    assert loss.runs == 3


def test_an_entry_that_a_net_has_computed_passes_its_gradient_back():
    net = nn.Linear(3, 3)
    loss = Counted(nn.Tanh())
    gradient = Gradient(loss, [])
    for _ in range(3):
        net.zero_grad()
        x = torch.randn(4, 3)
        gradient.backward(Batch({"x": net(x)}, (4,), {}))
        (expected,) = torch.autograd.grad(net(x).tanh().square().mean(), net.weight)
        torch.testing.assert_close(net.weight.grad, expected)
    assert loss.runs == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net[0].requires_grad_(False),
        lambda net: net[0].register_forward_hook(lambda module, x, y: 2 * y),
        lambda net: net[0].weight.register_hook(lambda gradient: 2 * gradient),
        lambda net: setattr(net[0].weight, "data", torch.randn(2, 3)),
        lambda net: net.append(nn.Tanh()),
        lambda net: net.share_memory()[0].weight.data.normal_(),
    ],
    ids=["frozen", "hook", "hook on a weight", "replaced", "another layer", "moved"],
)
def test_a_change_between_updates_is_followed(change):
    net = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1))
    gradient, given = Gradient(Counted(net), [net]), minibatch()
    gradient.backward(given)
    change(net)
    net.zero_grad()
    gradient.refresh()
    gradient.backward(given)
    found = [weight.grad for weight in net.parameters()]
    net.zero_grad()
    Counted(net)(given)[0].backward()
    torch.testing.assert_close(found, [weight.grad for weight in net.parameters()])


def test_a_gradient_that_is_moved_between_updates_does_not_stay_as_it_was():
    net = nn.Linear(3, 1).share_memory()
    gradient = Gradient(Counted(net), [net])
    gradient.backward(minibatch())
    net.share_memory()  # The weights stay where they are, and their gradients move.
    net.zero_grad()
    gradient.refresh()
    given = minibatch()
    gradient.backward(given)
    (expected,) = torch.autograd.grad(Counted(net)(given)[0], net.weight)
    torch.testing.assert_close(net.weight.grad, expected)


def test_padding_adds_little_and_leaves_few_sizes():
    assert all(rows <= padded_size(rows) <= max(rows * 9 / 8, rows + 7) for rows in range(1, 5000))
    assert len({padded_size(rows) for rows in range(513, 1025)}) == 8


def test_a_net_for_images_has_the_gradient_of_its_plain_layers_in_float64():
    encoder = ImageEncoder(ImageLayout((3, 48, 48), False, 0.0, 255.0))
    exact = copy.deepcopy(encoder).double()

    def gradients(features, net):
        return torch.autograd.grad(features.square().mean(), list(net.parameters()))

    first, images = torch.randint(256, (2, 16, 3, 48, 48), dtype=torch.uint8)
    graph = StaticGraph(lambda given: gradients(encoder(given), encoder), [first])
    features = exact.dense(exact.convolutions(images.double() / 255 - 0.5).flatten(1)).relu()
    expected = gradients(features, exact)
    torch.testing.assert_close(graph(images), expected, check_dtype=False, atol=1e-4, rtol=1e-3)


def test_no_function_of_a_users_is_recorded():
    env, policy = built("dependent", 2, 0)
    (actor,) = actors_of(policy)
    state = as_batch(env.reset())
    masks = actor.branch_masks(state, actor.constraints_from_env(state))
    with pytest.raises(NotStaticError, match="user's function"):
        StaticGraph(lambda: [masks([])], [])
