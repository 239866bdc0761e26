import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch.distributions import kl_divergence
from torch.testing import assert_close

import torchspecs as ts
from tests.toys import Bandit


def hybrid(location):
    space = spaces.Dict(aim=spaces.Box(-1, 1, (1,), "float64"), move=spaces.Discrete(3))
    env, net = ts.with_mask(Bandit(space), lambda td: [1, 0, 1]), torch.nn.Linear(2, 5)
    net.weight.data.zero_()
    net.bias.data[3] = location
    return ts.MaskedPolicy(env, net.double().requires_grad_(False)).get_dist(env.reset())


def test_mass_entropy_and_kl_match_a_sum_over_the_joint_space():
    p, q = hybrid(0.4), hybrid(-2.0)
    middles = (torch.arange(4000).double() + 0.5) / 2000 - 1
    grid = TensorDict(aim=middles.view(-1, 1, 1), move=torch.tensor([0, 2]))
    mass = p.log_prob(grid).exp() / 2000
    assert mass.sum().item() == pytest.approx(1)
    assert_close(p.entropy(), -(mass * p.log_prob(grid)).sum(), atol=1e-6, rtol=0)
    kl = (mass * (p.log_prob(grid) - q.log_prob(grid))).sum()
    assert_close(kl_divergence(p, q), kl, atol=1e-6, rtol=0)


def test_samples_are_legal_and_have_the_envs_form():
    dist = hybrid(3.0)
    drawn = dist.sample((50, 4))
    assert (drawn["aim"].shape, drawn["move"].shape) == ((50, 4, 1), (50, 4))
    assert dist.log_prob(drawn).isfinite().all()
    assert dist.log_prob(drawn.clone().fill_("move", 1)).isneginf().all()
    assert dist.mode["aim"] == 1
    assert_close(torch.vmap(dist.log_prob)(drawn), dist.log_prob(drawn))
