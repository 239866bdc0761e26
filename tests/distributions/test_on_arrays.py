"""The NumPy choosers, against softmaxes in float64."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from scipy.stats import chisquare

from torchspecs.kernels.gumbel import GumbelChooser, gumbel_noise

CASES = st.tuples(
    st.integers(0, 2**31),
    st.lists(st.sampled_from([1, 2, 3, 7, 40]), min_size=1, max_size=5).map(tuple),
    st.sampled_from([1, 5, 400]),
    st.sampled_from([0.05, 0.7]),
    st.sampled_from([1, 30]),
)


def drawn(seed, branches, rows, density, spread):
    random = np.random.default_rng(seed)
    mask = random.random((rows, sum(branches))) < density
    choices = random.integers(branches, size=(rows, len(branches)))
    np.put_along_axis(mask, choices + np.cumsum(branches) - branches, True, 1)
    logits = spread * random.standard_normal(mask.shape, np.float32)
    return np.where(mask, logits, np.float32(math.nan)), mask, choices


def reference(logits, mask, choices, branches):
    """The log-probability, the entropy and the greedy choices."""
    masked = torch.where(torch.from_numpy(mask), logits, -1e9)
    logs = [part.log_softmax(1) for part in masked.split(branches, 1)]
    log_prob = sum(log[range(len(log)), own] for log, own in zip(logs, choices.T, strict=True))
    entropy = -sum((log.exp() * log).sum(1) for log in logs)
    return log_prob, entropy, torch.stack([log.argmax(1) for log in logs], 1)


@given(CASES, st.booleans())
def test_a_choice_is_allowed_and_has_its_exact_log_probability(case, greedy):
    (logits, mask, _), (_, branches, rows, *_) = drawn(*case), case
    noise = None if greedy else gumbel_noise((mask.size,))
    choices, log_prob = GumbelChooser(branches, rows).choose(logits, mask, noise)
    choices = choices.reshape(rows, -1)
    expected, _, best = reference(torch.from_numpy(logits).double(), mask, choices, branches)
    np.testing.assert_allclose(log_prob, expected, rtol=1e-6, atol=1e-7)
    assert not greedy or (choices == best.numpy()).all()


def test_branches_are_drawn_independently_with_their_probabilities():
    rows, first, second = 20_000, [0.7, 0.3], [0.1, 0.6, 0.3]
    logits = np.tile(np.log([*first, 0.1, 5, 0.6, 0.3]), (rows, 1))
    mask = np.tile(np.arange(6) != 3, (rows, 1))
    choices, _ = GumbelChooser((2, 4), rows).choose(logits, mask, gumbel_noise((mask.size,)))
    counts = np.bincount(choices.reshape(rows, 2) @ [4, 1]).reshape(2, 4)[:, [0, 2, 3]]
    assert chisquare(counts.ravel(), rows * np.outer(first, second).ravel()).pvalue > 0.001


@pytest.mark.parametrize(
    ("row", "allowed"),
    [([0, 0], [0, 0]), ([0, math.nan], [1, 1]), ([0, math.inf], [1, 1]), ([-math.inf, 0], [1, 0])],
)
def test_a_row_that_has_no_distribution_is_left_to_the_checked_code(row, allowed):
    logits, mask = np.array([[0, 0, *row]], np.float32), np.array([[1, 1, *allowed]], bool)
    for noise in (None, gumbel_noise((4,))):
        assert GumbelChooser((2, 2), 1).choose(logits, mask, noise) is None
