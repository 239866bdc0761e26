import math

import numpy as np
import pytest
import torch
from hypothesis import example, given, strategies as st
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

import torchspecs as ts
from torchspecs import MaskedMultiCategorical
from torchspecs.distributions.buckets import Buckets
from torchspecs.errors import SetupError, SpecError

T, F = True, False
FLAT = [T, T, F, F, F, T]


def random_mask(batch, branches):
    masks = [torch.rand(*batch, n) < 0.5 for n in branches]
    return torch.cat([m.scatter(-1, torch.randint(m.shape[-1], (*batch, 1)), T) for m in masks], -1)


@given(st.lists(st.integers(1, 70), min_size=1, max_size=7), st.sampled_from([(), (2, 3), (200,)]))
@example([20, 2, 20], ())
def test_it_equals_one_categorical_per_branch(branches, batch):
    torch.manual_seed(0)
    mask = random_mask(batch, branches)
    x, y = torch.randn(2, *mask.shape, dtype=torch.float64, requires_grad=True)
    p, q = (MaskedMultiCategorical(logits, mask, branches) for logits in (x, y))
    ps, qs = (
        [Categorical(logits=part) for part in logits.masked_fill(~mask, -1e30).split(branches, -1)]
        for logits in (x, y)
    )
    action = p.sample((2,))
    ours = p.log_prob(action) + 2 * p.entropy() + 3 * kl_divergence(p, q)
    theirs = sum(
        a.log_prob(choice) + 2 * a.entropy() + 3 * (a.probs * (a.logits - b.logits)).sum(-1)
        for a, b, choice in zip(ps, qs, action.unbind(-1), strict=True)
    )
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(value.sum(), (x, y)) for value in (ours, theirs)))
    assert_close(p.probs, torch.cat([a.probs for a in ps], -1))
    assert_close(p.logits.exp(), p.probs)
    assert torch.equal(p.mode, torch.stack([a.mode for a in ps], -1))
    assert torch.equal(p.mask, mask)


def test_probabilities_sum_to_one_and_frequencies_match(path):
    branches = (2, 20, 3)
    dist = MaskedMultiCategorical(torch.randn(25), random_mask((), branches), branches)
    actions = dist.enumerate_support()
    probs = dist.log_prob(actions).exp()
    assert_close(probs.sum(), torch.tensor(1.0))
    assert_close(torch.special.entr(probs).sum(), dist.entropy())
    assert torch.equal(dist.support.check(actions), probs > 0)
    numbers = (dist.sample((20_000,)) * torch.tensor([60, 3, 1])).sum(-1)
    assert_close(numbers.bincount(minlength=120) / 20_000, probs, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "mask",
    [
        np.array(FLAT, np.int8),
        [[T, T, F, F], [F, T]],
        (torch.tensor([[1, 1, 0, 0]] * 3), np.array([0.0, 1.0])),
    ],
)
def test_a_mask_may_be_flat_or_one_per_branch(mask):
    assert MaskedMultiCategorical(torch.zeros(3, 6), mask, (4, 2)).mask.tolist() == [FLAT] * 3


@pytest.mark.parametrize(
    ("mask", "branches", "error", "message"),
    [
        ([FLAT, [T, T, F, F, F, F]], (4, 2), ts.NoLegalActionError, r"branch 1 of row \[1\]"),
        (np.ones((2, 4)), (4, 2), ts.MaskShapeError, "flat mask of length 6.*not padded"),
        ([[T, T], [T, T, T, T]], (4, 2), ts.MaskShapeError, r"lengths \[2, 4\]"),
        ([FLAT] * 3, (4, 2), ts.MaskShapeError, r"\[3, 6\].*\[2, 6\]"),
        (FLAT, (4, 3), SetupError, "last axis of 7"),
        (FLAT, (6, 0), SpecError, "1 or more"),
        (FLAT, (), SpecError, "one size or more"),
        (FLAT, 6, SpecError, "sequence of whole numbers"),
    ],
)
def test_a_mistake_is_named(mask, branches, error, message):
    with pytest.raises(error, match=message):
        MaskedMultiCategorical(torch.zeros(2, 6), mask, branches)


def test_a_broken_logit_is_placed_in_its_own_branch():
    x = torch.zeros(25).index_fill(0, torch.tensor(24), math.nan)
    with pytest.raises(SetupError, match="action 1 in branch 2 of the only row is nan"):
        MaskedMultiCategorical(x, [T] * 25, np.array([3, 20, 2]))


def test_unchecked_an_empty_branch_opens_and_its_padding_does_not(path):
    dist = MaskedMultiCategorical(torch.zeros(6), [T, F, F, F, F, F], (4, 2), validate_args=False)
    assert dist.mask.tolist() == [T, F, F, F, T, T]
    assert dist.sample((100,)).unique(dim=0).tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize("value", [[2, 1], [0, 0], [0, 2], [0, 3], [5, 1], [-1, 1], [0.5, 1]])
def test_one_impossible_choice_makes_the_action_impossible(path, value):
    dist = MaskedMultiCategorical(torch.zeros(6), FLAT, (4, 2))
    assert dist.log_prob(value) == -math.inf
    assert not dist.support.check(torch.tensor(value))


@pytest.mark.parametrize("value", [1, [1], [0, 1, 1]])
def test_a_value_needs_one_choice_per_branch(value):
    with pytest.raises(SetupError, match=r"expected \[2\]"):
        MaskedMultiCategorical(torch.zeros(6), FLAT, (4, 2)).log_prob(value)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_once_after_the_sum(dtype):
    dist = MaskedMultiCategorical(torch.zeros(3000, dtype=dtype), [T] * 3000, (3,) * 1000)
    assert_close(dist.entropy(), torch.tensor(1000 * math.log(3), dtype=dtype), atol=0, rtol=0)
    assert dist.expand((2,)).log_prob(dist.mode).dtype == dtype


@pytest.mark.parametrize("branches", [(4, 2), (3, 3)])
def test_it_expands_and_outlives_its_mask_buffer(path, branches):
    buffer = torch.tensor(FLAT)
    dist = MaskedMultiCategorical(torch.zeros(1, 6), buffer, branches)
    buffer.fill_(T)
    wide = dist.expand((3, 2))
    assert wide.sample((5,)).shape == (5, 3, 2, 2)
    assert_close(wide.entropy(), torch.full((3, 2), math.log(2)))
    assert wide.enumerate_support(expand=False).shape == (math.prod(branches), 1, 1, 2)


def test_kl_refuses_other_branches_of_the_same_total():
    p, q = (MaskedMultiCategorical(torch.zeros(6), [T] * 6, sizes) for sizes in ((4, 2), (2, 4)))
    with pytest.raises(SetupError, match=r"\(4, 2\) and \(2, 4\)"):
        kl_divergence(p, q)


def test_it_learns_after_its_first_use_was_in_inference_mode():
    branches = (71, 2, 3)  # Used nowhere else, so that its buckets are not cached yet.
    x = torch.zeros(76, requires_grad=True)
    with torch.inference_mode():
        MaskedMultiCategorical(x, [T] * 76, branches)
    MaskedMultiCategorical(x, [T] * 76, branches).log_prob([0, 0, 0]).backward()
    assert x.grad[71:73].tolist() == pytest.approx([0.5, -0.5])


def test_an_empty_batch_works():
    dist = MaskedMultiCategorical(torch.zeros(0, 6), FLAT, (4, 2))
    assert dist.log_prob(dist.sample()).shape == dist.entropy().shape == (0,)


def test_many_unequal_branches_need_few_blocks_and_at_most_double_the_memory():
    branches = tuple(range(1, 601))
    buckets, logits = Buckets(branches, torch.device("cpu")), torch.zeros(sum(branches))
    blocks = [buckets.block(logits, number) for number in range(len(buckets.members))]
    assert len(blocks) <= 8
    assert sum(block.numel() for block in blocks) <= 2 * sum(branches)


def test_a_space_too_large_to_list_says_so():
    dist = MaskedMultiCategorical(torch.zeros(200), [T] * 200, (2,) * 100)
    with pytest.raises(SetupError, match="1,000,000 combinations"):
        dist.enumerate_support()
