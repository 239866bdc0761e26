import math

import pytest
import torch
from hypothesis import given, strategies as st

from torchspecs.kernels.scan import scan_backward, scan_forward


def by_loop(terms, carry, last):
    return [last := term + share * last for term, share in zip(terms, carry, strict=True)]


@given(
    st.lists(
        st.tuples(st.floats(-9, 9), st.sampled_from([0, 0.5, 0.99, 1])), min_size=1, max_size=70
    )
)
def test_a_scan_equals_the_loop(steps):
    terms, carry = torch.tensor(steps, dtype=torch.float64).T
    forward = by_loop(terms.tolist(), carry.tolist(), 0.1)
    backward = by_loop(terms.tolist()[::-1], carry.tolist()[::-1], 0)[::-1]
    assert scan_forward(terms, carry, 0.1).tolist() == pytest.approx(forward, abs=1e-10)
    assert scan_backward(terms, carry).tolist() == pytest.approx(backward, abs=1e-10)


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=40), st.booleans())
def test_bools_scan_with_or_and_and(steps, first):
    terms, carry = torch.tensor(steps).T
    expected = [bool(x) for x in by_loop(terms.tolist(), carry.tolist(), first)]
    assert scan_forward(terms, carry, first).tolist() == expected


def test_a_nan_stays_in_its_own_episode():
    found = scan_forward(torch.tensor([math.nan, 1, 1, 1]), torch.tensor([1, 1, 0, 1]))
    assert found.nan_to_num(-1).tolist() == [-1, -1, 1, 2]
