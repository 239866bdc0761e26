"""Every code path against one float64 reference, and under torch's transforms."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings, strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from torchspecs import MaskedCategorical, MaskedMultiCategorical, NoLegalActionError
from torchspecs.distributions.truncated_normal import TruncatedNormal

BRANCHES = (3, 1, 20, 2)


def random_mask(shape, density=0.5):
    mask = torch.rand(shape) < density
    return mask.scatter(-1, torch.randint(shape[-1], (*shape[:-1], 1)), True)


def single(x, mask, **options):
    return MaskedCategorical(x, mask, **options)


def multi(x, mask, **options):
    return MaskedMultiCategorical(x, mask, BRANCHES, **options)


def inputs(batch=(2,), dtype=torch.float32):
    mask = torch.cat([random_mask((*batch, n)) for n in BRANCHES], -1)
    return torch.randn(mask.shape, dtype=dtype, requires_grad=True), mask


def assert_matches_reference(x, mask):
    dist = MaskedCategorical(x, mask)
    action, weights = dist.sample(), torch.randn(2, *x.shape[:-1], dtype=x.dtype)
    assert mask.gather(-1, action[..., None]).all()
    wide = x.detach().double().requires_grad_()
    reference = Categorical(logits=wide.masked_fill(~mask, -1e30))
    ours, theirs = (torch.stack([d.log_prob(action), d.entropy()]) for d in (dist, reference))
    tolerance = dict.fromkeys(["atol", "rtol"], 100 * torch.finfo(x.dtype).eps)
    assert_close(ours.double(), theirs, **tolerance)
    (slope,) = torch.autograd.grad((ours * weights).sum(), x)
    assert_close(slope.double(), *torch.autograd.grad((theirs * weights).sum(), wide), **tolerance)
    assert (slope[~mask] == 0).all()
    assert torch.equal(dist.mode, reference.logits.argmax(-1))
    assert torch.equal(dist.mask, mask)
    assert_close(dist.probs.double(), reference.probs, **tolerance)
    assert_close(MaskedCategorical(x.detach(), mask).entropy().double(), theirs[1], **tolerance)


@settings(suppress_health_check=list(HealthCheck), max_examples=20)
@given(
    batch=st.lists(st.integers(1, 5), max_size=3),
    n=st.integers(1, 128),
    density=st.floats(0, 1),
    spread=st.sampled_from([0.0, 1.0, 50.0]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    stride=st.integers(1, 2),
)
def test_every_path_matches_the_reference(path, batch, n, density, spread, dtype, stride):
    torch.manual_seed(n)
    x = (spread * torch.randn(*batch, n * stride, dtype=dtype))[..., ::stride]
    assert_matches_reference(x.requires_grad_(), random_mask(x.shape, density))


@pytest.mark.parametrize(
    ("shape", "density", "layout"),
    [((2048, 4, 9), 0.7, "Columns"), ((16, 4672), 0.007, "Packed"), ((2, 30_000), 0.9, "Rows")],
)
def test_large_shapes_take_their_own_layout_and_match_the_reference(shape, density, layout):
    x, mask = torch.randn(shape, requires_grad=True), random_mask(shape, density)
    assert type(MaskedCategorical(x, mask)._softmax._layout).__name__ == layout
    assert_matches_reference(x, mask)


@pytest.mark.parametrize("row", [0, 7, 15])
def test_an_empty_row_in_a_large_sparse_mask_is_found(row):
    mask = random_mask((16, 500), 0.01).index_fill(0, torch.tensor(row), False)
    with pytest.raises(NoLegalActionError, match=rf"row \[{row}\]"):
        MaskedCategorical(torch.zeros(16, 500), mask)


def test_a_transposed_batch_works(path):
    x = torch.randn(7, 3, 5).permute(2, 1, 0).requires_grad_()
    assert_matches_reference(x, random_mask((3, 5, 7)).transpose(0, 1))


def test_a_long_row_does_not_swallow_its_rare_actions():
    x = torch.full((400_001,), math.log(2.5e-8)).index_fill(0, torch.tensor(0), 0)
    sample = MaskedCategorical(x, torch.ones(len(x), dtype=torch.bool)).sample((50_000,))
    rare = sample[sample > 0]
    assert len(rare) == pytest.approx(495, rel=0.15)
    assert (rare % 4).bincount().min() > 80


def test_frequencies_match_in_long_rows():
    x, mask = 3 * torch.randn(2, 1000), random_mask((2, 1000), 0.8)
    x[0, -1], mask[0, -1] = 9, True
    dist = MaskedCategorical(x, mask)
    for _ in range(2):
        counts = torch.stack([row.bincount(minlength=1000) for row in dist.sample((30_000,)).T])
        assert_close(counts / 30_000, dist.probs, atol=0.01, rtol=0)
        assert (counts[~mask] == 0).all()


@pytest.mark.parametrize("tops", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize(("dtype", "low"), [(torch.float32, -103), (torch.float64, -744)])
def test_the_extremes_of_both_draws_in_a_long_row_are_legal(tops, dtype, low, monkeypatch):
    x, mask = torch.full((4, 1000), low, dtype=dtype), random_mask((4, 1000), 0.6)
    x[:, 500], mask[:, 500], mask[:, :30], mask[:, -5:] = 0, True, False, False
    dist, draws = MaskedCategorical(x, mask), iter(tops)
    monkeypatch.setattr(
        torch, "rand", lambda s, **k: torch.full(s, next(draws) * (1 - 2**-53), **k)
    )
    assert dist.support.check(dist.sample()).all()
    assert next(draws, None) is None


@pytest.mark.parametrize("build", [single, multi])
def test_first_and_second_derivatives_match_finite_differences(path, build):
    x, mask = inputs(dtype=torch.float64)
    other = build(torch.randn_like(x), mask)
    action = other.sample()

    def scores(x):
        dist = build(x, mask)
        return dist.log_prob(action), dist.entropy(), kl_divergence(dist, other), dist.probs

    assert gradcheck(scores, x, fast_mode=True, check_batched_grad=True, check_forward_ad=True)
    assert gradgradcheck(scores, x, fast_mode=True)
    total = sum(score.square().sum() for score in scores(x))
    differentiable = torch.autograd.grad(total, x, create_graph=True)
    assert_close(differentiable, torch.autograd.grad(total, x))


@pytest.mark.parametrize("build", [single, multi])
def test_vmap_scores_as_a_batch_does(path, build):
    x, mask = inputs((4, 2))
    dist = build(x, mask)
    action = dist.sample()

    def score(x, mask, action):
        dist = build(x, mask)
        return (dist.log_prob(action) + dist.entropy()).sum()

    slope, value = torch.vmap(torch.func.grad_and_value(score))(x, mask.float(), action)
    expected = (dist.log_prob(action) + dist.entropy()).sum(-1)
    assert_close(value, expected)
    assert_close(slope, *torch.autograd.grad(expected.sum(), x, retain_graph=True))
    draws = dist.sample((3,))
    assert_close(torch.vmap(dist.log_prob)(draws), dist.log_prob(draws))
    drawn = torch.vmap(lambda x, m: build(x, m).sample(), randomness="different")(x, mask)
    assert dist.support.check(drawn).all()


def every_call(x, mask):
    """Acts and scores with each distribution, on checks that need no values."""
    bound = torch.ones_like(x)
    normal = TruncatedNormal(8 * x, bound / 2, -bound, bound)
    first = single(x, mask, validate_args=False)
    dists = [first, normal, multi(x, mask, validate_args=False)]
    drawn = [dist.log_prob(dist.sample()) for dist in dists]
    scores = [d.log_prob(d.mode) + d.entropy() + kl_divergence(d, d) for d in dists]
    return torch.stack(drawn), torch.stack(scores)


def assert_same_as_eager(function, x, mask):
    drawn, scores = function(x, mask)
    expected = every_call(x.cpu(), mask.cpu())[1].to(x.device)
    assert drawn.isfinite().all()
    assert_close(scores, expected, atol=1e-4, rtol=1e-4)
    slopes = [torch.autograd.grad(value.sum(), x) for value in (scores, expected)]
    assert_close(*slopes, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_everything_compiles_to_one_graph():
    compiled = torch.compile(every_call, fullgraph=True, backend="aot_eager")
    assert_same_as_eager(compiled, *inputs())


@pytest.mark.parametrize("build", [single, multi])
def test_the_categoricals_compile_with_checks_left_on(build):
    def score(x, mask):
        dist = build(x, mask)
        return dist.log_prob(dist.mode) + dist.entropy(), dist.sample()

    x, mask = inputs()
    value, drawn = torch.compile(score, fullgraph=True, backend="eager")(x, mask.to(torch.int8))
    assert_close(value, score(x, mask)[0])
    assert build(x, mask).support.check(drawn).all()


def test_unchecked_nothing_reads_a_value_off_the_cpu():
    # A meta tensor has no values, so whatever would wait for one raises.
    x, mask = inputs()
    x = x.detach().to("meta").requires_grad_()
    drawn, scores = every_call(x, mask.to("meta", torch.int8))
    (drawn + scores).sum().backward()
    assert x.grad.is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_matches_the_cpu_and_never_waits():
    x, mask = (tensor.cuda() for tensor in inputs((64,)))
    assert_same_as_eager(every_call, x, mask)
    torch.cuda.set_sync_debug_mode("error")
    try:
        every_call(x, mask)[1].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
