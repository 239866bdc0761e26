import pytest
import torch
from torch.distributions import kl_divergence
from torch.testing import assert_close

from torchspecs import MaskedCategorical
from torchspecs.distributions.hybrid import Hybrid
from torchspecs.distributions.truncated_normal import TruncatedNormal
from torchspecs.errors import SetupError


def hybrid(loc):
    normal = TruncatedNormal(*torch.tensor([[loc], [0.7], [-1], [1]], dtype=torch.float64))
    return Hybrid(normal, MaskedCategorical(torch.randn(3).double(), [True, False, True]))


def test_mass_entropy_and_kl_match_a_sum_over_the_joint_space():
    p, q = hybrid(0.4), hybrid(-2.0)
    middles = (torch.arange(4000).double() + 0.5) / 2000 - 1
    grid = middles.view(-1, 1, 1), torch.tensor([0, 2])
    mass = p.log_prob(grid).exp() / 2000
    assert mass.sum().item() == pytest.approx(1)
    assert_close(p.entropy(), -(mass * p.log_prob(grid)).sum(), atol=1e-6, rtol=0)
    kl = (mass * (p.log_prob(grid) - q.log_prob(grid))).sum()
    assert_close(kl_divergence(p, q), kl, atol=1e-6, rtol=0)


def test_samples_are_legal_pairs_of_the_expanded_shape():
    dist = hybrid(3.0).expand((4,))
    continuous, discrete = dist.sample((50,))
    assert (continuous.shape, discrete.shape) == ((50, 4, 1), (50, 4))
    assert dist.log_prob((continuous, discrete)).isfinite().all()
    assert dist.log_prob((continuous, torch.ones_like(discrete))).isneginf().all()
    assert (dist.mode[0] == 1).all()


def test_parts_and_values_that_do_not_fit_are_refused():
    dist = hybrid(0.0)
    with pytest.raises(SetupError, match="batch shape"):
        Hybrid(dist.continuous, dist.discrete.expand((2,)))
    with pytest.raises(SetupError, match="the pair"):
        dist.log_prob(torch.zeros(2, 1))
