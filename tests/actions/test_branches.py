import math

import pytest
import torch
from hypothesis import given, strategies as st

from torchspecs.spec import branches as ops


@given(st.lists(st.integers(1, 5), min_size=1, max_size=5).map(tuple))
def test_the_vectorised_operations_equal_a_loop_over_branches(branches):
    torch.manual_seed(0)
    mask = torch.rand(20, sum(branches)) < 0.4
    pieces = mask.split(branches, -1)
    empty = ops.empty_branches(mask, branches)
    assert torch.equal(empty, torch.stack([~piece.any(-1) for piece in pieces], -1))
    opened = ops.open_branches(mask, empty, branches)
    assert torch.equal(opened, torch.cat([p | ~p.any(-1, keepdim=True) for p in pieces], -1))
    choices = torch.randint(-1, 6, empty.shape)
    assert ops.is_allowed(mask, choices, branches).tolist() == [
        [0 <= c < len(p[row]) and bool(p[row, c]) for p, c in zip(pieces, action, strict=True)]
        for row, action in enumerate(choices.tolist())
    ]
    assert ops.is_allowed(opened, ops.draw_allowed(opened, branches), branches).all()


@pytest.mark.parametrize(("uniform", "expected"), [(0, [1, 0]), (1 - 2**-24, [2, 0])])
def test_the_extremes_of_the_uniform_draw_are_allowed(uniform, expected, monkeypatch):
    monkeypatch.setattr(torch, "rand", lambda shape, **_: torch.full(shape, float(uniform)))
    assert ops.draw_allowed(torch.tensor([0, 1, 1, 0, 1, 0]).bool(), (4, 2)).tolist() == expected


def test_draws_lie_within_open_fixed_and_huge_bounds():
    bounds = torch.tensor(
        [[-math.inf, math.inf], [2, math.inf], [-math.inf, -2], [3, 3], [-3e38, 3e38]]
    )
    drawn = ops.draw_within(bounds.expand(500, -1, -1))
    assert (drawn.isfinite() & (drawn >= bounds[:, 0]) & (drawn <= bounds[:, 1])).all()
    assert (drawn.amin(0) < drawn.amax(0)).tolist() == [True, True, True, False, True]
