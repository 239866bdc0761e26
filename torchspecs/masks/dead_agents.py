"""A dead agent keeps its one action, whatever rules and hooks make of its state."""

import torch
from torch import Tensor

from torchspecs._compat.torch import is_eager
from torchspecs.masks.constraints import Constraints, where_rows
from torchspecs.spec.batch import Batch
from torchspecs.spec.branches import branch_layout, empty_branches
from torchspecs.spec.groups import Group


def with_dead_at_rest(group: Group, state: Batch, constraints: Constraints) -> Constraints:
    """Allow an agent that is not active action 0 alone, in each branch."""
    mask, joint, _ = constraints
    if mask is None:
        return constraints
    _, starts, _ = branch_layout(group.branches, mask.device)
    rest = torch.zeros_like(mask)
    rest[..., starts] = True
    joint_rest = None
    if joint is not None:
        joint_rest = joint.new_zeros(joint.shape)
        joint_rest.flatten(-len(group.branches))[..., 0] = True
    return _where(state[group.active_key], constraints, Constraints(rest, joint_rest))


def without_emptied_inactive(
    group: Group, state: Batch, constraints: Constraints, given: Constraints
) -> Constraints:
    """Go back to `given` where an agent is not active, and `constraints` leave it nothing."""
    active = state.get(group.active_key, None)
    if active is None or constraints.mask is None or given.mask is None or not is_eager():
        return constraints
    if constraints.mask is given.mask:
        return constraints
    has_action = ~empty_branches(constraints.mask, group.branches).any(-1)
    return _where(active.reshape(has_action.shape) | has_action, constraints, given)


def _where(rows: Tensor, constraints: Constraints, others: Constraints) -> Constraints:
    mask = where_rows(rows, constraints.mask, others.mask)
    joint = where_rows(rows, constraints.joint, others.joint)
    return constraints._replace(mask=mask, joint=joint)
