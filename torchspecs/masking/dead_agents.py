"""A dead agent keeps its one action, whatever rules and hooks make of its state."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchspecs._compat.torch import is_eager
from torchspecs.actions.branches import branch_layout, empty_branches
from torchspecs.actions.groups import Group
from torchspecs.actions.limits import Limits, where_rows


def with_dead_at_rest(group: Group, td: TensorDictBase, limits: Limits) -> Limits:
    """Allow an agent that is not active action 0 alone, in each branch."""
    mask, joint, _ = limits
    if mask is None:
        return limits
    rest = Limits(torch.zeros_like(mask))
    rest.mask[..., branch_layout(group.branches, mask.device)[1]] = True  # type: ignore[index]
    if joint is not None:
        first = joint.new_zeros(joint.shape)
        first.flatten(-len(group.branches))[..., 0] = True
        rest = rest._replace(joint=first)
    return _where(td.get(group.active_key), limits, rest)


def without_emptied_inactive(
    group: Group, td: TensorDictBase, limits: Limits, given: Limits
) -> Limits:
    """Go back to `given` where an agent is not active, and `limits` leave it nothing."""
    active = td.get(group.active_key, None)
    if active is None or limits.mask is None or given.mask is None or not is_eager():
        return limits
    if limits.mask is given.mask:
        return limits
    has_action = ~empty_branches(limits.mask, group.branches).any(-1)
    return _where(active.reshape(has_action.shape) | has_action, limits, given)


def _where(rows: Tensor, limits: Limits, others: Limits) -> Limits:
    mask, joint = (
        own if other is None else where_rows(rows, own, other)
        for own, other in zip(limits[:2], others[:2], strict=True)
    )
    return limits._replace(mask=mask, joint=joint)
