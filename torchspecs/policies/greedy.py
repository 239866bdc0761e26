"""The allowed action of the highest value. An action's value is the sum over its branches."""

import math

import torch
from torch import Tensor

from torchspecs.actions.branches import branch_layout
from torchspecs.actions.dependent import NextBranchMask
from torchspecs.actions.limits import Limits
from torchspecs.actions.walk import Path, best_combination, walk


def value_of(values: Tensor, choices: Tensor, branches: tuple[int, ...]) -> Tensor:
    """The value of `[..., branches]` choices under `[..., sum(branches)]` values, as `[...]`."""
    if len(branches) == 1:
        return values.gather(-1, choices).squeeze(-1)
    return values.gather(-1, choices + branch_layout(branches, values.device)[1]).sum(-1)


def best_choices(
    values: Tensor,
    branches: tuple[int, ...],
    limits: Limits,
    masks: NextBranchMask | None,
    explores: Tensor | None = None,
) -> Path:
    """The best `[..., branches]` choices within `limits`, which have no empty row, and their mask.

    Ties go to the lowest index. Where `explores`, `[..., 1]`, is True, the choice is uniform.
    `Dependent` functions cannot be searched, so under them each branch takes its best in turn.
    """
    assert limits.mask is not None
    if masks is None and len(branches) == 1:
        return Path(_argmax(values, limits.mask, explores).unsqueeze(-1), limits.mask)
    by_branch = values.split(list(branches), -1)
    if masks is not None and limits.joint is not None and not masks.functions:
        joint = limits.joint.flatten(-len(branches))
        best = best_combination(by_branch, lambda table: _argmax(table, joint, explores))
        choices = torch.stack(best, -1)
        return Path(choices, masks.along(choices))
    own = limits.mask.split(list(branches), -1)
    return walk(
        branches,
        masks or (lambda chosen: own[len(chosen)]),
        lambda branch, mask: _argmax(by_branch[branch], mask, explores),
    )


def _argmax(values: Tensor, mask: Tensor, explores: Tensor | None) -> Tensor:
    if explores is not None:
        values = torch.where(explores, torch.rand(values.shape, device=values.device), values)
    # Several times faster than `where`. Made finite, an allowed -inf stays above the forbidden.
    ceiling = (mask.byte() - 0.5).mul_(math.inf)
    return torch.minimum(values.nan_to_num(nan=math.inf), ceiling).max(-1).indices
