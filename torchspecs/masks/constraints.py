"""What a group may do in one state, and how rules and hooks narrow it."""

import math
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchspecs._compat.torch import is_eager
from torchspecs.errors import MaskValueError, NoLegalActionError
from torchspecs.kernels.branch_arrays import has_no_empty_branch
from torchspecs.masks.calls import ask
from torchspecs.masks.rules import Bounds, Dependent, Joint, Rule, describe_rule
from torchspecs.masks.values import Axes, as_bool, as_tensor, fit_shape, read_mask, require_names
from torchspecs.spec.actions import bounds_of
from torchspecs.spec.batch import Batch, Key
from torchspecs.spec.branches import branch_layout, empty_branches, open_branches
from torchspecs.spec.groups import Group
from torchspecs.spec.tensordicts import as_tensordict

# A policy overwrites these entries, so a network that read them could not be replayed.
CONSTRAINT_NAMES = {"action_mask", "joint_mask", "action_bounds"}


class Constraints(NamedTuple):
    """A group's mask, joint mask and bounds. None means that nothing of that kind limits it."""

    mask: Tensor | None = None
    joint: Tensor | None = None
    bounds: Tensor | None = None

    def cloned(self) -> "Constraints":
        """A copy that shares no memory with this one."""
        dense = torch.contiguous_format
        return Constraints(
            *[None if part is None else part.clone(memory_format=dense) for part in self]
        )


def keys_written(group: Group, rules: Collection[Rule]) -> list[Key]:
    """The keys that hold a group's limits under these rules."""
    needed = (
        bool(group.branches),
        any(isinstance(rule, Joint) for rule in rules),
        any(isinstance(rule, Bounds) for rule in rules),
    )
    return [key for key, need in zip(group.limit_keys, needed, strict=True) if need]


def read_constraints(
    group: Group, state: Batch, keys: Collection[Key] | None = None
) -> Constraints:
    """The limits that a state holds, from `keys` alone if given."""
    entries = state if keys is None else {key: state.get(key, None) for key in keys}
    bounds = entries.get(group.bounds_key, None)
    if not group.branches:
        return Constraints(bounds=bounds)
    mask = entries.get(group.mask_key, None)
    ready = isinstance(mask, Tensor) and mask.dtype == torch.bool
    if mask is not None and not (ready and mask.shape == group.mask_shape(state)):
        mask = read_mask(mask, group.parts, group.axes(state), f"the entry {group.mask_key!r} has")
    return Constraints(mask, entries.get(group.joint_key, None), bounds)


def write_constraints(group: Group, state: Batch, constraints: Constraints) -> None:
    """Store limits in a state."""
    for key, value in zip(group.limit_keys, constraints, strict=True):
        if value is not None:
            state[key] = value


def where_rows(rows: Any, chosen: object, other: object) -> Any:
    """`torch.where` by a condition on the leading axes. What is not two tensors gives `chosen`."""
    if not isinstance(chosen, Tensor) or not isinstance(other, Tensor):
        return chosen
    return torch.where(rows.reshape(rows.shape + (1,) * (chosen.ndim - rows.ndim)), chosen, other)


def all_allowed(group: Group, state: Batch) -> Tensor:
    """A mask that forbids nothing."""
    return torch.ones(group.mask_shape(state), dtype=torch.bool, device=state.device)


def spec_bounds(group: Group, state: Batch) -> Tensor:
    """The action spec's bounds, as `[*batch, n_agents, size, 2]`."""
    return bounds_of(group.spec, state.device).expand(*group.leading_shape(state), -1, -1)


def narrow(
    group: Group,
    state: Batch,
    constraints: Constraints,
    rules: Iterable[Rule],
    role: str,
    validate: bool = True,
) -> Constraints:
    """Intersect `constraints` with what each function allows in `state`.

    The result shares no memory with what a function returned. `Dependent` functions are left for
    the moment of choice. `role` is "rule" or "hook", for messages. Without `validate`, values on a
    GPU are not checked.
    """
    mask, joint, bounds = constraints
    if mask is None and group.branches:
        mask = all_allowed(group, state)
    for rule in rules:
        if isinstance(rule, Dependent):
            continue
        # Copies, so that a function that edits a limit in place cannot widen ours.
        shown = state.copy()
        write_constraints(group, shown, Constraints(mask, joint, bounds).cloned())
        view = as_tensordict(shown)
        subject = describe_rule(rule, role, group)
        if isinstance(rule, Bounds):
            bounds = spec_bounds(group, state) if bounds is None else bounds
            read = partial(_narrowed_bounds, group, bounds, subject, validate)
            bounds = ask(rule, role, group, view, read)
            continue
        assert mask is not None
        read = partial(_given_mask, group, isinstance(rule, Joint), subject, validate)
        given = ask(rule, role, group, view, read).to(mask.device)
        if isinstance(rule, Joint):
            joint = given.clone() if joint is None else joint & given
        else:
            mask = mask & given
    if joint is not None and mask is not None:
        mask, joint = narrow_joint(mask, joint, group.branches)
    return Constraints(mask, joint, bounds)


def _given_mask(
    group: Group, is_joint: bool, subject: str, validate: bool, value: object, axes: Axes
) -> Tensor:
    if not validate and isinstance(value, Tensor) and not value.is_cpu:
        value = value.bool()
    if not is_joint:
        mask = read_mask(value, group.parts, axes, subject)
        if group.needs_names:
            require_names(value, mask, group.parts, subject)
        return mask
    advice = "A joint mask has one axis per branch."
    return fit_shape(as_bool(value, subject), axes, group.branches, subject, advice)


def _narrowed_bounds(
    group: Group, bounds: Tensor, subject: str, validate: bool, value: object, axes: Axes
) -> Tensor:
    if not isinstance(value, tuple | list) or len(value) != 2:
        found = "None" if value is None else f"a {type(value).__name__}"
        raise MaskValueError(f"{subject} {found}; Bounds needs the pair `(low, high)`.")
    ends = []
    for given in value:
        end = as_tensor(given, subject).detach().to(bounds)
        if end.ndim:
            advice = "A bound is a number, or has one entry per continuous dimension."
            end = fit_shape(end, axes, (group.spec.continuous_size,), subject, advice)
        if (validate or end.is_cpu) and is_eager() and end.isnan().any():
            raise MaskValueError(f"{subject} a bound that is NaN. Use inf for an open end.")
        ends.append(end)
    low = torch.maximum(bounds[..., 0], ends[0])
    high = torch.minimum(bounds[..., 1], ends[1])
    return torch.stack([low, high], dim=-1)


def narrow_joint(mask: Tensor, joint: Tensor, branches: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Cut the joint mask by each branch's mask, and each branch's mask to what the joint leaves."""
    leading = mask.shape[:-1]
    for branch, own in enumerate(mask.split(list(branches), dim=-1)):
        shape = [size if axis == branch else 1 for axis, size in enumerate(branches)]
        joint = joint & own.reshape(*leading, *shape)
    marginals = [
        joint.reshape(*leading, math.prod(branches[:branch]), size, -1).any(-1).any(-2)
        for branch, size in enumerate(branches)
    ]
    return torch.cat(marginals, dim=-1), joint


def idled(group: Group, constraints: Constraints, given: Constraints) -> Constraints:
    """Allow action 0 alone in each empty branch, unless `given` allows only others there."""
    mask, joint, bounds = constraints
    if mask is None:
        return constraints
    branches = group.branches
    _, first, owner = branch_layout(branches, mask.device)
    empty = empty_branches(mask, branches)
    if given.mask is not None:
        empty = empty & (given.mask.index_select(-1, first) | empty_branches(given.mask, branches))
    # No write in place, which an export could not trace.
    if joint is not None:  # It leaves all branches empty, or none.
        all_empty = empty.all(-1, keepdim=True)
        all_zeros = torch.arange(math.prod(branches), device=mask.device) == 0
        joint = joint | (all_empty & all_zeros).reshape(joint.shape)
        empty = empty & all_empty
    is_first = torch.arange(sum(branches), device=mask.device) == first[owner]
    return Constraints(mask | (empty.index_select(-1, owner) & is_first), joint, bounds)


def inactive_rows(group: Group, state: Batch) -> Tensor:
    """Dead and waiting agents, and those of finished envs, as `[*batch, n_agents]`."""
    leading = group.leading_shape(state)
    inactive = torch.zeros(leading, dtype=torch.bool, device=state.device)
    active = state.get(group.active_key, None)
    # An agent may end one episode and act in the next on the same step; "active" knows.
    for key in dict.fromkeys(["done", group.key("done") if active is None else "done"]):
        done = state.get(key, None)
        if done is None:
            continue
        if done.ndim > len(state.batch_size) and done.shape[-1] == 1:
            done = done.squeeze(-1)
        inactive = inactive | done.reshape(done.shape + (1,) * (len(leading) - done.ndim))
    return inactive if active is None else inactive | ~active.reshape(leading)


def resolve_empty_rows(
    group: Group, state: Batch, constraints: Constraints, *, validate: bool = True
) -> Constraints:
    """Open the rows in which nothing is allowed; with `validate`, raise if one has to act."""
    mask, joint, bounds = constraints
    may_be_empty = mask is not None and not has_no_empty_branch(mask, group.branches)
    if not may_be_empty and bounds is None:
        return constraints
    validate = validate and is_eager()
    if mask is not None and may_be_empty:
        empty = empty_branches(mask, group.branches)
        if not validate or empty.any():
            if validate:
                _refuse_empty_branch(group, state, empty, is_joint=joint is not None)
            mask = open_branches(mask, empty, group.branches)
            if joint is not None:
                joint = joint | empty[..., 0].reshape(empty.shape[:-1] + (1,) * empty.shape[-1])
    if bounds is not None:
        empty = bounds[..., 0] > bounds[..., 1]
        if validate:
            _refuse_empty_interval(group, state, empty, bounds)
        bounds = torch.where(empty.unsqueeze(-1), spec_bounds(group, state), bounds)
    return Constraints(mask, joint, bounds)


def _refuse_empty_branch(group: Group, state: Batch, empty: Tensor, *, is_joint: bool) -> None:
    stuck = first_without_action(group, state, empty)
    if stuck:
        branch = "" if is_joint else group.describe_branch(stuck[-1])
        raise NoLegalActionError(
            f"{group.locate(stuck[:-1])} has no allowed action{branch}. The env's own mask, the"
            " rule and the hook must leave one between them: keep a fallback such as a no-op"
            " allowed, or end the episode. If the env ignores a branch in which nothing is allowed,"
            " pass idle_branches=True to ts.with_mask. If its own mask (env.mask_source) marks what"
            ' is forbidden, pass mask_form="forbidden"; mask=False sets it aside.'
        )


def _refuse_empty_interval(group: Group, state: Batch, empty: Tensor, bounds: Tensor) -> None:
    stuck = first_without_action(group, state, empty)
    if stuck:
        low, high = bounds[tuple(stuck)].tolist()
        raise NoLegalActionError(
            f"{group.locate(stuck[:-1])} has no allowed value in continuous dimension {stuck[-1]}:"
            f" low {low:g} is above high {high:g}. The bounds of the spec, the rule and the hook"
            " must overlap."
        )


def first_without_action(group: Group, state: Batch, empty: Tensor) -> list[int]:
    """The first index at which `empty`, `[*batch, n_agents, k]`, marks an agent that must act."""
    if not empty.any():
        return []
    stuck = (empty & ~inactive_rows(group, state).unsqueeze(-1)).nonzero()
    return stuck[0].tolist() if len(stuck) else []
