import math

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from scipy import integrate, stats
from torch.autograd import gradcheck, gradgradcheck
from torch.distributions import kl_divergence
from torch.testing import assert_close

from torchspecs.distributions import normal_slice
from torchspecs.distributions.truncated_normal import TruncatedNormal
from torchspecs.errors import SetupError

INF = math.inf
# loc, scale, low, high
USUAL = [(0.3, 0.6, -1, 1), (1, 0.5, -1, 1), (-2, 1, 0, INF), (5, 2, -INF, 1), (1, 3, -INF, INF)]
HARD = [
    (8.9, 1, -1, 1),
    (9.1, 1, -1, 1),
    (-50, 1, 0, INF),
    (11, 1e-3, -1, 1),
    (-1e3, 1e-3, 0, 1),
    (0, 1, 7, 7.051),
    (0, 1, 7, 7.049),
    (0.5, 1, 0, 1e-9),
    (0, 1e8, -1, 1),
    (0, 1, 100, 100.001),
]


def build(*parameters, dtype=torch.float64):
    return TruncatedNormal(*(torch.tensor([value], dtype=dtype) for value in parameters))


class Reference:
    """Adaptive quadrature of the density, since scipy's truncnorm loses its digits far out."""

    def __init__(self, loc, scale, low, high):
        self.loc, self.scale, self.peak = loc, scale, min(max(loc, low), high)
        reach = 50 * scale / max(5, abs(self.peak - loc) / scale)
        self.ends = max(low - self.peak, -reach), min(high - self.peak, reach)
        self.log_mass = 0
        self.log_mass = math.log(self.mean_of(lambda _: 1))

    def log_density(self, offset):
        return -offset * (offset / 2 + self.peak - self.loc) / self.scale**2 - self.log_mass

    def mean_of(self, function, until=None):
        def weighted(offset):
            return function(offset) * math.exp(self.log_density(offset))

        end = self.ends[1] if until is None else until
        return integrate.quad(weighted, self.ends[0], end, epsabs=0, epsrel=1e-11, full_output=1)[0]


@pytest.mark.parametrize("parameters", USUAL)
def test_it_matches_scipy(parameters):
    loc, scale, low, high = parameters
    theirs = stats.truncnorm((low - loc) / scale, (high - loc) / scale, loc, scale)
    dist = build(*parameters)
    sample = dist.sample((2000,))
    assert stats.kstest(sample[:, 0], theirs.cdf).pvalue > 1e-3
    np.testing.assert_allclose(dist.log_prob(sample), theirs.logpdf(sample[:, 0]), atol=1e-11)
    np.testing.assert_allclose([dist.mean.item(), dist.variance.item()], theirs.stats(), rtol=1e-10)


def assert_matches_quadrature(parameters):
    dist, reference = build(*parameters), Reference(*parameters)
    value = dist.sample()
    assert dist.support.check(value)
    expected = reference.log_density(value.item() - reference.peak)
    assert dist.log_prob(value).item() == pytest.approx(expected, abs=1e-9)
    entropy = -reference.mean_of(reference.log_density)
    assert dist.entropy().item() == pytest.approx(entropy, abs=1e-9)
    loc, scale, low, high = parameters
    other = loc + scale / 2, 1.5 * scale, low, high
    theirs = Reference(*other)
    cross = -reference.mean_of(lambda d: theirs.log_density(d + (reference.peak - theirs.peak)))
    assert kl_divergence(dist, build(*other)).item() == pytest.approx(cross - entropy, abs=1e-9)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("parameters", USUAL + HARD)
def test_far_tails_and_narrow_intervals_keep_nine_digits(parameters, packed, monkeypatch):
    monkeypatch.setattr(normal_slice, "is_eager", lambda: packed)
    assert_matches_quadrature(parameters)


@given(st.floats(-30, 30), st.floats(-3, 2), st.floats(-8, 2))
def test_any_interval_matches_quadrature(loc, log_scale, log_width):
    assert_matches_quadrature((loc, 10**log_scale, 0, 10**log_width))


@pytest.mark.parametrize("parameters", HARD)
def test_samples_follow_the_density_in_hard_cases(parameters):
    reference = Reference(*parameters)
    offsets = build(*parameters).sample((20_000,)) - reference.peak
    for share in 0.1, 0.5, 0.9:
        below = reference.mean_of(lambda _: 1, until=offsets.quantile(share).item())
        assert below == pytest.approx(share, abs=0.015)


@pytest.mark.parametrize("parameters", [*USUAL, *HARD])
def test_a_hard_neighbour_changes_no_result(parameters):
    pair = TruncatedNormal(*torch.tensor([parameters, HARD[2]], dtype=torch.float64).T[..., None])
    alone = build(*parameters)
    value = pair.sample()
    found = pair.log_prob(value)[0], pair.entropy()[0], pair.mean[0]
    assert_close(found, (alone.log_prob(value[0]), alone.entropy(), alone.mean), atol=1e-9, rtol=0)


@pytest.mark.parametrize("hard", [[], [*HARD, (0, 1, 2, 2)]], ids=["easy", "hard"])
@pytest.mark.parametrize("packed", [True, False])
def test_gradients_match_finite_differences(packed, hard, monkeypatch):
    monkeypatch.setattr(normal_slice, "is_eager", lambda: packed)
    loc, scale, low, high = torch.tensor([*USUAL, *hard]).double().T.unsqueeze(-1)
    other = TruncatedNormal(loc + scale, 2 * scale, low, high)
    value = TruncatedNormal(loc, scale, low, high).sample()

    def scores(shift, stretch):
        dist = TruncatedNormal(loc + scale * shift, scale * stretch.exp(), low, high)
        return dist.log_prob(value), dist.entropy(), kl_divergence(dist, other)

    start = tuple(torch.zeros_like(loc, requires_grad=True) for _ in range(2))
    assert gradcheck(scores, start, eps=1e-4, atol=1e-6, rtol=1e-5)
    assert gradgradcheck(scores, start, eps=1e-4, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_low_precision_samples_stay_inside_exact_bounds(dtype):
    loc = torch.tensor([5.0, -5.0, 0.2], dtype=dtype, requires_grad=True)
    low, high = torch.full((3,), 0.1001), torch.full((3,), 0.3003)
    dist = TruncatedNormal(loc, torch.full((3,), 0.01, dtype=dtype), low, high)
    sample = dist.sample((500,))
    assert ((sample >= low) & (sample <= high)).all()
    score = dist.log_prob(sample) + dist.entropy()
    assert score.dtype == dtype
    assert score.isfinite().all()
    assert torch.autograd.grad(score.mean(), loc)[0].isfinite().all()


@pytest.mark.parametrize("uniform", [0, 1 - 2**-53])
def test_the_extremes_of_the_uniform_draw_are_finite_and_inside(uniform, monkeypatch):
    monkeypatch.setattr(torch, "rand", lambda shape, **k: torch.full(shape, uniform, **k))
    for parameters in USUAL + HARD:
        dist = build(*parameters, dtype=torch.float32)
        assert dist.log_prob(dist.sample()).isfinite(), parameters


def test_a_fixed_dimension_adds_nothing():
    loc = torch.tensor([0.3, 9.0], requires_grad=True)
    dist = TruncatedNormal(loc, torch.tensor(0.6), torch.tensor([-1, 2.0]), torch.tensor([1, 2.0]))
    alone, value = build(0.3, 0.6, -1, 1, dtype=torch.float32), dist.sample()
    assert value[1] == dist.mean[1] == dist.mode[1] == 2
    assert_close(dist.log_prob(value), alone.log_prob(value[:1]))
    assert_close(dist.entropy(), alone.entropy())
    assert torch.autograd.grad(dist.entropy(), loc)[0][1] == 0
    assert dist.log_prob([0, 2.5]) == -INF


@pytest.mark.parametrize("value", [-0.5, INF, -INF])
def test_a_value_outside_scores_minus_infinity_and_gives_no_gradient(value):
    loc = torch.zeros(1, requires_grad=True)
    dist = TruncatedNormal(loc, torch.ones(1), torch.zeros(1), torch.tensor([INF]))
    score = dist.log_prob([value])
    assert (score, torch.autograd.grad(score, loc)[0]) == (-INF, 0)


def test_kl_across_intervals():
    narrow, wide = build(0, 1, 0, INF), build(0, 1, -INF, INF)
    assert kl_divergence(narrow, wide).item() == pytest.approx(math.log(2))
    assert kl_divergence(wide, narrow) == INF


def test_kl_from_a_fixed_dimension_to_a_free_one_is_infinite():
    assert kl_divergence(build(0, 1, 0.5, 0.5), build(0, 1, -1, 1)) == INF


def test_it_expands_and_outlives_its_bounds_buffer():
    high = torch.ones(2)
    dist = TruncatedNormal(torch.full((2,), 3.0), torch.ones(2), -high, high)
    high.fill_(9)
    wide = dist.expand((4, 3))
    assert wide.sample().shape == (4, 3, 2)
    assert (wide.mode == 1).all()
    assert_close(wide.entropy(), dist.entropy().expand(4, 3))
    with pytest.raises(SetupError, match=r"expected \[2\]"):
        dist.log_prob(torch.zeros(1))


@pytest.mark.parametrize("spread", [1e-6, 1e-3, 1])
def test_the_entropy_between_open_ends_has_the_curvature_of_a_normals(spread):
    def entropy(scale):
        return TruncatedNormal(0 * scale, scale, *torch.tensor([[-INF], [INF]])).entropy()

    curvature = torch.autograd.functional.hessian(entropy, torch.tensor([spread]).double())
    assert curvature.item() == pytest.approx(-(spread**-2), rel=1e-6)
