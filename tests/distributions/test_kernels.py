"""The kernels for acting, against plain torch in float64."""

import copy
import math

import pytest
import torch
from hypothesis import given, strategies as st
from scipy.stats import chisquare
from torch import nn
from torch.testing import assert_close

from torchspecs.kernels.gumbel import Noise, choices_alone, epsilon_greedy_choices, softmax_choices
from torchspecs.kernels.layers import run_layers

CASES = st.tuples(
    st.integers(0, 2**31),
    st.lists(st.sampled_from([1, 2, 3, 7, 40]), min_size=1, max_size=5).map(tuple),
    st.sampled_from([(), (1,), (5,), (4, 3)]),
    st.sampled_from([0.05, 0.7]),
    st.sampled_from([1, 30]),
)


def drawn(seed, branches, leading, density, spread):
    """Scores, and a mask that leaves each branch something."""
    torch.manual_seed(seed)
    masks = [torch.rand(*leading, size) < density for size in branches]
    masks = [own.scatter(-1, torch.randint(own.shape[-1], (*leading, 1)), True) for own in masks]
    mask = torch.cat(masks, -1)
    return spread * torch.randn(mask.shape), mask


def by_branch(scores, mask, branches):
    return torch.where(mask, scores.double(), -math.inf).split(branches, -1)


@given(CASES, st.booleans())
def test_a_choice_is_allowed_and_has_its_exact_log_probability(case, greedy):
    (logits, mask), branches = drawn(*case), case[1]
    logits = logits.masked_fill(~mask, math.nan)
    choices, log_prob = softmax_choices(logits, mask, branches, greedy=greedy, noise=Noise())
    choices = choices.reshape(*log_prob.shape, -1)
    logs = [part.log_softmax(-1) for part in by_branch(logits, mask, branches)]
    expected = sum(log.gather(-1, choices[..., k, None])[..., 0] for k, log in enumerate(logs))
    assert_close(log_prob, expected.float())
    assert log_prob.isfinite().all()
    assert not greedy or choices.equal(torch.stack([log.argmax(-1) for log in logs], -1))


@given(CASES, st.booleans())
def test_a_choice_is_the_same_without_its_log_probability(case, greedy):
    (logits, mask), branches = drawn(*case), case[1]
    torch.manual_seed(0)
    expected, _ = softmax_choices(logits, mask, branches, greedy=greedy, noise=Noise())
    torch.manual_seed(0)
    assert choices_alone(logits, mask, branches, None if greedy else Noise()).equal(expected)


@given(CASES)
def test_without_exploration_each_branch_takes_its_best_allowed_value(case):
    (values, mask), branches = drawn(*case), case[1]
    best = torch.stack([part.argmax(-1) for part in by_branch(values, mask, branches)], -1)
    choices, value = epsilon_greedy_choices(values, mask, branches, 0, Noise())
    assert choices.reshape(best.shape).equal(best)
    expected = sum(part.amax(-1, keepdim=True) for part in by_branch(values, mask, branches))
    assert_close(value, expected.float())


@pytest.mark.parametrize("kind", ["softmax", "drawn ahead", "epsilon"])
def test_choices_come_with_their_probabilities(kind):
    torch.manual_seed(0)
    scores = torch.tensor([0.7, 0.3, 0.1, 5, 0.6, 0.3]).log().expand(500, -1)
    mask = (torch.arange(6) != 3).expand(500, -1)
    if kind != "epsilon":
        noise = Noise.ahead() if kind == "drawn ahead" else Noise()
        draws = [
            softmax_choices(scores, mask, (2, 4), greedy=False, noise=noise)[0] for _ in range(40)
        ]
        expected = torch.outer(torch.tensor([7, 3]), torch.tensor([1, 6, 3])).double() / 100
    else:
        noise = Noise.ahead()
        draws = [epsilon_greedy_choices(scores, mask, (2, 4), 0.6, noise)[0] for _ in range(40)]
        expected = torch.tensor([[1, 5, 1], [1, 1, 1]]).double() / 10
    counts = (torch.cat(draws) @ torch.tensor([4, 1])).bincount().reshape(2, 4)[:, [0, 2, 3]]
    assert chisquare(counts.flatten(), 20_000 * expected.flatten()).pvalue > 0.001


@pytest.mark.parametrize(
    ("row", "allowed"),
    [([0, 0], [0, 0]), ([0, math.nan], [1, 1]), ([0, math.inf], [1, 1]), ([-math.inf, 0], [1, 0])],
)
def test_a_row_that_has_no_distribution_is_left_to_the_checked_code(row, allowed):
    scores, mask = torch.tensor([[0.0, 0, *row]]), torch.tensor([[1, 1, *allowed]]).bool()
    for greedy in (True, False):
        assert softmax_choices(scores, mask, (2, 2), greedy=greedy, noise=Noise()) is None
        assert choices_alone(scores, mask, (2, 2), None if greedy else Noise()) is None
        assert epsilon_greedy_choices(scores, mask, (2, 2), 1 - greedy, Noise()) is None


@given(
    st.lists(st.sampled_from([nn.Tanh, nn.ReLU, nn.Linear]), min_size=1, max_size=4),
    st.sampled_from([(), (0,), (1,), (3, 2), (3000,)]),
)
def test_layers_give_what_their_modules_do_and_leave_the_input_alone(kinds, leading):
    layers = nn.Sequential(*(kind(8, 8) if kind is nn.Linear else kind() for kind in kinds))
    inputs = torch.randn(*leading, 8)
    exact = inputs.double()
    with torch.no_grad():
        assert_close(run_layers(layers, inputs), copy.deepcopy(layers).double()(exact).float())
    assert inputs.double().equal(exact)
