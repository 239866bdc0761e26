"""The quick tests of masks and choices say what the torch definitions say."""

import torch
from hypothesis import given, strategies as st

from torchspecs.kernels.branch_arrays import any_set, are_all_allowed, has_no_empty_branch
from torchspecs.spec.branches import empty_branches, is_allowed


@given(
    leading=st.lists(st.integers(1, 3), max_size=2),
    branches=st.lists(st.integers(1, 4), min_size=1, max_size=3).map(tuple),
    share=st.sampled_from([0.0, 0.5, 0.9, 1.0]),
    offset=st.sampled_from([0, 0, -1, 1]),
    seed=st.integers(0, 999),
)
def test_they_agree_with_torch(leading, branches, share, offset, seed):
    random = torch.Generator().manual_seed(seed)
    mask = torch.rand(*leading, sum(branches), generator=random) < share
    choices = torch.stack([torch.randint(n, leading, generator=random) for n in branches], -1)
    choices += offset
    assert any_set(mask) == mask.any()
    assert has_no_empty_branch(mask, branches) == (not empty_branches(mask, branches).any())
    assert are_all_allowed(mask, choices, branches) == is_allowed(mask, choices, branches).all()
