import math

import pytest
import torch
from torch.distributions import kl_divergence
from torch.testing import assert_close

from torchspecs.distributions.branch_order import Path
from torchspecs.distributions.dependent import DependentCategorical
from torchspecs.errors import SetupError

BRANCHES = (3, 3, 2)


class Masks:
    """The second choice differs from the first; the third is free only after a row's favourite."""

    def __init__(self, batch):
        self.batch, self.calls = batch, 0
        self.favourite = (torch.arange(math.prod(batch)) % 3).view(batch)

    def __call__(self, chosen):
        self.calls += 1
        assert all(choice.shape == self.batch for choice in chosen)
        if not chosen:
            return torch.ones(*self.batch, 3, dtype=torch.bool)
        if len(chosen) == 1:
            return torch.arange(3) != chosen[0][..., None]
        return (chosen[0] == self.favourite)[..., None] | torch.tensor([True, False])

    def along(self, choices):
        return torch.cat([self(choices.unbind(-1)[:k]) for k in range(3)], -1)


def build(batch=(2,)):
    logits = torch.randn(*batch, 8, dtype=torch.float64, requires_grad=True)
    return DependentCategorical(logits, BRANCHES, Masks(batch)), logits


def test_log_prob_is_the_product_of_the_conditionals():
    dist, x = build(())
    second, third = x[[4, 5]].log_softmax(0), x[6:].log_softmax(0)
    assert_close(dist.log_prob([0, 2, 1]), x[:3].log_softmax(0)[0] + second[1] + third[1])
    for value in [0, 0, 0], [1, 0, 1], [3, 0, 0], [0, -1, 0], [0.5, 1, 0]:
        assert dist.log_prob(value) == -math.inf


def test_probabilities_sum_to_one_and_frequencies_match():
    dist, _ = build((3000,))
    probs = dist.log_prob(dist.enumerate_support()).exp()
    assert_close(probs.sum(0), torch.ones(3000).double())
    numbers = (dist.sample((8,)) * torch.tensor([6, 2, 1])).sum(-1)
    assert (probs.gather(0, numbers) > 0).all()
    frequencies = numbers.flatten().bincount(minlength=18).double() / numbers.numel()
    assert_close(frequencies, probs.mean(1), atol=0.01, rtol=0)


def test_entropy_and_kl_along_a_path_average_to_the_joint_ones():
    (p, x), (q, _) = build(), build()
    entropy = kl = joint_entropy = joint_kl = 0
    for action in p.enumerate_support():
        ours, theirs = (dist.log_prob(action).nan_to_num(neginf=-1e4) for dist in (p, q))
        taken = DependentCategorical(
            x, BRANCHES, Masks((2,)), Path(action, Masks((2,)).along(action))
        )
        entropy += ours.exp() * taken.entropy()
        kl += ours.exp() * kl_divergence(taken, q)
        joint_entropy -= ours.exp() * ours
        joint_kl += ours.exp() * (ours - theirs)
    assert_close(entropy, joint_entropy)
    assert_close(kl, joint_kl)


def test_the_taken_action_replays_its_stored_masks_whatever_happens_to_the_buffers():
    masks = Masks((2,))
    dist = DependentCategorical(torch.randn(2, 8), BRANCHES, masks)
    path = dist.take(greedy=False)
    action, calls = path.choices.clone(), masks.calls
    before = dist.log_prob(action), dist.entropy()
    path.mask.fill_(True)
    path.choices.zero_()
    assert_close((dist.log_prob(action), dist.entropy()), before)
    assert masks.calls == calls
    assert dist.log_prob(path.choices).isneginf().all()


@pytest.mark.parametrize(("batch", "wider"), [((), (3,)), ((2,), (3, 2)), ((2, 1), (4, 2, 3))])
def test_an_expanded_distribution_asks_for_masks_in_the_states_own_shape(batch, wider):
    dist, _ = build(batch)
    wide = dist.expand(wider)
    sample = wide.sample((2,))
    assert sample.shape == (2, *wider, 3)
    assert wide.log_prob(sample).isfinite().all()
    assert torch.equal(wide.mode, dist.mode.expand(*wider, 3))
    assert_close(wide.log_prob(dist.mode), dist.log_prob(dist.mode).expand(wider))
    assert kl_divergence(dist, wide).shape == wide.entropy().shape == wider
    assert dist.log_prob(dist.sample((0,))).shape == (0, *batch)


def test_kl_is_infinite_where_the_second_meets_a_dead_end():
    class DeadEnd(Masks):
        def __call__(self, chosen):
            return super().__call__(chosen) & (len(chosen) < 2)

    p, x = build()
    assert kl_divergence(p, DependentCategorical(x, BRANCHES, DeadEnd((2,)))).isposinf().all()


def test_a_broken_logit_is_named():
    with pytest.raises(SetupError, match="is nan"):
        DependentCategorical(torch.full((8,), math.nan), BRANCHES, Masks(())).sample()


@pytest.mark.slow
def test_it_compiles_to_one_graph():
    def score(x, path):
        dist = DependentCategorical(x, BRANCHES, Masks((2,)), path)
        return dist.log_prob(path.choices) + dist.entropy(), dist.sample()

    dist, x = build()
    path = dist.choose_branches(lambda branch: branch.sample())
    value, drawn = torch.compile(score, fullgraph=True, backend="eager")(x, path)
    assert_close(value, score(x, path)[0])
    assert dist.log_prob(drawn).isfinite().all()
