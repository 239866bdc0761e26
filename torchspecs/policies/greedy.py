"""The allowed action of the highest value. An action is worth the sum of its branches' values."""

import math
from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchspecs.actions.branches import branch_layout
from torchspecs.actions.dependent import NextBranchMask
from torchspecs.actions.groups import Group
from torchspecs.actions.limits import Limits
from torchspecs.actions.rules import Rule


def value_of(values: Tensor, choices: Tensor, branches: tuple[int, ...]) -> Tensor:
    """The worth of `[..., branches]` choices under `[..., sum(branches)]` values, as `[...]`."""
    if len(branches) == 1:
        return values.gather(-1, choices).squeeze(-1)
    return values.gather(-1, choices + branch_layout(branches, values.device)[1]).sum(-1)


def best_choices(
    group: Group,
    td: TensorDictBase,
    values: Tensor,
    limits: Limits,
    dependent: Sequence[Rule],
    *,
    at_random: Tensor | None = None,
    validate: bool = True,
) -> tuple[Tensor, Tensor]:
    """The best `[..., branches]` choices within settled `limits`, and their mask.

    Ties go to the lowest index. Where `at_random`, `[..., 1]`, is True, the choice is uniform.
    `Dependent` functions cannot be searched, so under them each branch takes its best in turn.
    """
    assert limits.mask is not None
    branches = list(group.branches)
    if len(branches) == 1 and not dependent:
        return _best(values, limits.mask, at_random).unsqueeze(-1), limits.mask
    by_branch = values.split(branches, -1)
    if limits.joint is None and not dependent:
        pairs = zip(by_branch, limits.mask.split(branches, -1), strict=True)
        return torch.stack([_best(*pair, at_random) for pair in pairs], -1), limits.mask
    next_mask = NextBranchMask(group, td, limits, dependent, validate=validate)
    if limits.joint is not None and not dependent:
        choices = _best_combination(by_branch, limits.joint, at_random)
        return choices, next_mask.along(choices)
    chosen: list[Tensor] = []
    masks = []
    for branch_values in by_branch:
        masks.append(next_mask(chosen))
        chosen.append(_best(branch_values, masks[-1], at_random))
    return torch.stack(chosen, -1), torch.cat(masks, -1)


def _best(values: Tensor, mask: Tensor, at_random: Tensor | None) -> Tensor:
    if at_random is not None:
        values = torch.where(at_random, torch.rand(values.shape, device=values.device), values)
    # Several times quicker than `where`. Made finite, an allowed -inf stays above the forbidden.
    ceiling = (mask.byte() - 0.5).mul_(math.inf)
    return torch.minimum(values.nan_to_num(nan=math.inf), ceiling).max(-1).indices


def _best_combination(
    by_branch: Sequence[Tensor], joint: Tensor, at_random: Tensor | None
) -> Tensor:
    table = by_branch[0]
    for values in by_branch[1:]:
        table = (table.unsqueeze(-1) + values.unsqueeze(-2)).flatten(-2)
    index = _best(table, joint.flatten(-len(by_branch)), at_random)
    choices = []
    for values in reversed(by_branch):
        choices.append(index % values.shape[-1])
        index = index // values.shape[-1]
    return torch.stack(choices[::-1], -1)
