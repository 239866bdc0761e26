"""The allowed action of the highest value, and the value of an action. All on plain tensors."""

import math
from functools import partial

import torch
from torch import Tensor

from torchspecs._compat.torch import is_eager
from torchspecs.distributions.branch_order import Path, choose_branches
from torchspecs.distributions.chunks import in_chunks
from torchspecs.distributions.joint import choices_of, combination_values
from torchspecs.distributions.plain_softmax import allowed_first
from torchspecs.masks.constraints import Constraints
from torchspecs.masks.dependent import NextBranchMask
from torchspecs.spec.branches import branch_layout

# Above this many, one pass over all branches is faster than a walk.
_MOST_BRANCHES_WALKED = 8


def value_of(values: Tensor, choices: Tensor, branches: tuple[int, ...]) -> Tensor:
    """The value of `[..., branches]` choices under `[..., sum(branches)]` values, as `[...]`."""
    if len(branches) == 1:
        return values.gather(-1, choices).squeeze(-1)
    _, first, _ = branch_layout(branches, values.device)
    return values.gather(-1, choices + first).sum(-1)


def best_choices(
    values: Tensor,
    branches: tuple[int, ...],
    constraints: Constraints,
    masks: NextBranchMask | None,
    explores: Tensor | None = None,
) -> Path:
    """The best `[..., branches]` choices, and their mask. `constraints` have no empty row.

    Ties go to the lowest index. Where `explores`, `[..., 1]`, is True, the choice is uniform.
    `Dependent` functions cannot be searched, so under them each branch takes its best in turn.
    """
    mask = constraints.mask
    assert mask is not None
    if masks is None and len(branches) == 1:
        return Path(_argmax(values, mask, explores).unsqueeze(-1), mask)
    if masks is None and len(branches) > _MOST_BRANCHES_WALKED and is_eager():
        return Path(_argmax_by_branch(values, mask, explores, branches), mask)
    if masks is not None and constraints.joint is not None and not masks.functions:
        joint = constraints.joint.flatten(-len(branches))
        tensors = [values, joint] if explores is None else [values, joint, explores]
        choices = in_chunks(partial(_best_combination, branches), *tensors)
        return Path(choices, masks.along(choices))
    branch_values = values.split(list(branches), -1)
    branch_masks = mask.split(list(branches), -1)
    return choose_branches(
        branches,
        masks or (lambda chosen: branch_masks[len(chosen)]),
        lambda branch, allowed: _argmax(branch_values[branch], allowed, explores),
    )


def _best_combination(
    branches: tuple[int, ...], values: Tensor, joint: Tensor, explores: Tensor | None = None
) -> Tensor:
    table = combination_values(values.split(list(branches), -1))
    return torch.stack(choices_of(_argmax(table, joint, explores), branches), -1)


def _argmax(values: Tensor, mask: Tensor, explores: Tensor | None) -> Tensor:
    return _ranked(values, mask, explores).max(-1).indices


def _argmax_by_branch(
    values: Tensor, mask: Tensor, explores: Tensor | None, branches: tuple[int, ...]
) -> Tensor:
    ranked = _ranked(values, mask, explores)
    _, first, owner = branch_layout(branches, values.device)
    owners = owner.expand_as(ranked)
    shape = (*ranked.shape[:-1], len(branches))
    best = ranked.new_full(shape, -math.inf).scatter_reduce(-1, owners, ranked, "amax")
    size = len(owner)
    columns = torch.where(ranked == best[..., owner], torch.arange(size, device=owner.device), size)
    return columns.new_full(shape, size).scatter_reduce(-1, owners, columns, "amin") - first


def _ranked(values: Tensor, mask: Tensor, explores: Tensor | None) -> Tensor:
    """Values in which every allowed action is above every forbidden one."""
    if explores is not None:
        noise = torch.rand_like(values, dtype=torch.float32)
        values = torch.where(explores, noise, values)
    if torch.jit.is_tracing():
        return allowed_first(values, mask)
    # Several times faster than its `where`. Made finite, an allowed -inf stays above the forbidden.
    ceiling = (mask.byte() - 0.5).mul_(math.inf)
    return torch.minimum(values.nan_to_num(nan=math.inf), ceiling)
