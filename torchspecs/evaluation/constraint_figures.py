"""What a batch shows of a group's limits: the actions that broke them, and how much they allow."""

import torch
from torch import Tensor

from torchspecs.algorithms.returns.advantage import active_agents
from torchspecs.kernels.branch_arrays import are_all_allowed
from torchspecs.masks.constraints import read_constraints
from torchspecs.masks.legality import stored_choices
from torchspecs.spec.actions import bounds_of
from torchspecs.spec.batch import Batch
from torchspecs.spec.branches import is_allowed
from torchspecs.spec.groups import Group


def illegal_actions(group: Group, batch: Batch) -> int:
    """How many of the actions in `batch` its mask, its joint mask or its bounds forbid."""
    mask, joint, bounds = read_constraints(group, batch)
    if mask is None and bounds is None:
        return 0
    has_other_limits = joint is not None or bounds is not None
    if mask is not None and not has_other_limits:
        choices = stored_choices(group, batch)
        if are_all_allowed(mask, choices, group.branches):
            return 0
    continuous, discrete = group.read_actions(batch)
    legal = torch.ones(discrete.shape[:-1], dtype=torch.bool, device=discrete.device)
    if mask is not None:
        legal &= is_allowed(mask, discrete, group.branches).all(-1)
    if joint is not None:
        legal &= _in_joint(group, joint, discrete * legal.unsqueeze(-1))
    if bounds is not None:
        low, high = bounds.unbind(-1)
        legal &= ((continuous >= low) & (continuous <= high)).all(-1)
    return int(_of_those_who_act(group, batch, ~legal).sum())


def allowed_share(group: Group, batch: Batch) -> float | None:
    """The mean share of the actions that was allowed; None if no agent acts in `batch`.

    It is the share of the mask's entries, or of the joint mask's, times that of the box's volume.
    """
    mask, joint, bounds = read_constraints(group, batch)
    if joint is not None:
        mask = joint.flatten(-len(group.branches))
    if bounds is None:
        if mask is None:
            return 1.0
        rows = _of_those_who_act(group, batch, mask)
        return int(rows.count_nonzero()) / rows.numel() if rows.numel() else None
    share = _volume_share(group, bounds)
    if mask is not None:
        share = share * mask.sum(-1) / mask.shape[-1]
    share = _of_those_who_act(group, batch, share)
    return float(share.mean()) if share.numel() else None


def _in_joint(group: Group, joint: Tensor, discrete: Tensor) -> Tensor:
    index = torch.zeros_like(discrete[..., 0])
    for size, choice in zip(group.branches, discrete.unbind(-1), strict=True):
        index = index * size + choice
    return joint.flatten(-len(group.branches)).gather(-1, index.unsqueeze(-1)).squeeze(-1)


def _volume_share(group: Group, bounds: Tensor) -> Tensor:
    # Halves, so that the width of a range of the largest floats is finite.
    width = (bounds / 2).diff().squeeze(-1)
    whole = (bounds_of(group.spec, bounds.device) / 2).diff().squeeze(-1)
    # A dimension of one value, or one that stays unbounded, has no ratio.
    return (width / whole).nan_to_num(nan=1.0).prod(-1).float()


def _of_those_who_act(group: Group, batch: Batch, values: Tensor) -> Tensor:
    acts = active_agents(group, batch)
    return values if acts is None else values[acts]
