"""The check that stops an illegal action before the simulator sees it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchspecs.errors import IllegalActionError, listed
from torchspecs.kernels.branch_arrays import are_all_allowed
from torchspecs.masks.constraints import Constraints
from torchspecs.masks.dependent import NextBranchMask
from torchspecs.masks.rules import Rule
from torchspecs.spec.batch import Batch
from torchspecs.spec.branches import is_allowed
from torchspecs.spec.groups import Group

ADVICE = "Sample with ts.MaskedPolicy or env.rand_action()."
DEPENDENT_ADVICE = (
    " The policy runs a Dependent rule on the observations that it gets, so apply with_mask after"
    " any transform that changes them."
)


def illegal_action(
    group: Group,
    actions: Batch,
    state: Batch,
    constraints: Constraints,
    dependent: Sequence[Rule] = (),
) -> str | None:
    """A sentence on the first action outside `constraints`, those of the env's own `state`.

    Raises:
        IllegalActionError: An action is missing, has the wrong shape, or is NaN.
    """
    mask, joint, bounds = constraints
    if group.spec.continuous_size:
        _refuse_nan(group, actions, state)
    if mask is not None:
        if dependent or joint is not None:
            masks = NextBranchMask(group, state, constraints, dependent)
            mask = masks.along(group.read_actions(actions).discrete)
        if not are_all_allowed(mask, stored_choices(group, actions), group.branches):
            problem = _illegal_choice(group, actions, state, mask)
            if problem:
                return problem
    return None if bounds is None else _value_out_of_bounds(group, actions, state, bounds)


def stored_choices(group: Group, actions: Batch) -> Tensor:
    """The `[*batch, n_agents, branches]` choices in that order, though not always in that shape."""
    if not group.stores_indices:
        return group.read_actions(actions).discrete
    leading = actions.batch_size + group.agent_shape
    values: list[Tensor] = []
    for index, part in enumerate(group.parts):
        value = actions.get(group.action_keys[index], None)
        if value is None or value.dtype is not torch.int64 or value.shape != leading + part.shape:
            return group.read_actions(actions).discrete
        values.append(value)
    if len(values) == 1:
        return values[0]
    return torch.cat([value.reshape(*leading, -1) for value in values], -1)


def _illegal_choice(group: Group, actions: Batch, state: Batch, mask: Tensor) -> str | None:
    choices = group.read_actions(actions).discrete
    index = _first_illegal(group, actions, state, is_allowed(mask, choices, group.branches))
    if not index:
        return None
    *row, branch = index
    options = mask[tuple(row)].split(list(group.branches))[branch].nonzero()[:, 0].tolist()
    choice = choices[tuple(index)]
    doubt = ", or a value that is not a single action" if choice == -1 else ""
    return (
        f"{group.locate(row)} took action {choice}{doubt}{group.describe_branch(branch)};"
        f" allowed: {listed(options, 20)}."
    )


def _value_out_of_bounds(group: Group, actions: Batch, state: Batch, bounds: Tensor) -> str | None:
    values = group.read_actions(actions).continuous
    low, high = bounds.unbind(-1)
    index = _first_illegal(group, actions, state, (values >= low) & (values <= high))
    if not index:
        return None
    at = tuple(index)
    return (
        f"{group.locate(index[:-1])} took {values[at]:g} in continuous dimension {index[-1]};"
        f" allowed: {low[at]:g} to {high[at]:g}."
    )


def _refuse_nan(group: Group, actions: Batch, state: Batch) -> None:
    values = [actions.get(key, None) for key in group.action_keys]
    # Only a NaN differs from itself, and this takes a third of the time of `isnan().any()`.
    if all(value.equal(value) for value in values if isinstance(value, Tensor)):
        return
    continuous = group.read_actions(actions).continuous
    index = _first_illegal(group, actions, state, ~continuous.isnan())
    if index:
        raise IllegalActionError(
            f"{group.locate(index[:-1])} took nan in continuous dimension {index[-1]}; expected a"
            " number. Look for a NaN in the observations, or in the policy's weights, which a lower"
            " learning rate may prevent."
        )


def _first_illegal(group: Group, actions: Batch, state: Batch, legal: Tensor) -> list[int]:
    """The index of the first illegal entry among those that the simulator will act on."""
    if legal.all():
        return []
    acted_on = torch.ones_like(legal[..., 0])
    active = state.get(group.active_key, None)
    if active is not None:
        acted_on = acted_on & active.reshape(acted_on.shape)
    stepped = actions.get("_step", None)
    if stepped is not None:
        acted_on = acted_on & stepped.reshape((*actions.batch_size, *(1,) * len(group.agent_shape)))
    illegal = (~legal & acted_on.unsqueeze(-1)).nonzero()
    return illegal[0].tolist() if len(illegal) else []


def check_stored_actions(
    group: Group, mask: Tensor, choices: Tensor, counted: Tensor | None
) -> Tensor | None:
    """Raise if a batch's mask forbids a counted action; return the other such rows, if any."""
    forbidden = ~is_allowed(mask, choices, group.branches)
    if not forbidden.any():
        return None
    illegal = forbidden if counted is None else forbidden & counted.unsqueeze(-1)
    if illegal.any():
        *at, branch = illegal.nonzero()[0].tolist()
        raise IllegalActionError(
            f"the stored action {choices[(*at, branch)]}{group.describe_branch(branch)} at index"
            f" {at} is forbidden by its stored mask {group.mask_key!r}. Store the mask that the"
            " action was chosen under. Random actions obey it on an env from ts.with_mask."
        )
    return forbidden.any(-1, keepdim=True)
