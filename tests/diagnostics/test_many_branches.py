"""A report does not grow with the action space."""

import torch
from gymnasium import spaces

import torchspecs as ts
from tests.toys import Bandit

CELL = [6, 4, 4, 4, 4, 7, 49]


def test_unused_actions_of_many_branches_are_one_finding_with_a_count():
    idle_cell = torch.cat([torch.arange(size) == 0 for size in CELL])
    mask = torch.cat([torch.ones_like(idle_cell), idle_cell.repeat(255)])
    env = ts.with_mask(Bandit(spaces.MultiDiscrete(CELL * 256)), lambda td: mask)
    (finding,) = ts.check(env, ts.MaskedPolicy(env), steps=2).findings
    assert finding.problem.startswith("Actions 1, 2, 3, 4, 5 in branch 7 were never allowed")
    assert finding.problem.endswith(f"{255 * 71} actions in {255 * 7} branches never were.")
