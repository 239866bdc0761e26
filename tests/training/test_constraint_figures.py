"""The count of illegal actions that a run reports."""

import pytest
import torch
from gymnasium import spaces

import torchspecs as ts
from tests.toys import Bandit
from torchspecs.evaluation.constraint_figures import illegal_actions
from torchspecs.spec.groups import groups_of
from torchspecs.spec.tensordicts import as_batch

PAIR = spaces.Dict(first=spaces.Discrete(3), second=spaces.Discrete(3))


@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.MultiDiscrete([3, 3]), PAIR])
def test_a_forbidden_choice_in_the_last_branch_is_counted(space):
    env = ts.with_mask(Bandit(space, length=9), mask=False)
    (group,) = groups_of(env).values()
    batch = as_batch(env.rollout(4))
    for key in group.action_keys:
        batch[key] = torch.zeros_like(batch[key])
    batch[group.mask_key] = torch.ones(4, group.spec.mask_size, dtype=torch.bool)
    assert illegal_actions(group, batch) == 0
    batch[group.mask_key][2, -3] = False
    assert illegal_actions(group, batch) == 1
