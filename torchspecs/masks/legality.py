"""The check that stops an illegal action before the simulator sees it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchrl.envs import Compose, EnvBase, Transform

from torchspecs._compat.torch import is_plain_cpu
from torchspecs.errors import IllegalActionError, listed
from torchspecs.kernels.branch_arrays import quick_tests
from torchspecs.masks.constraints import Constraints
from torchspecs.masks.dependent import NextBranchMask
from torchspecs.masks.rules import Rule
from torchspecs.spec.batch import Batch
from torchspecs.spec.branches import is_allowed
from torchspecs.spec.groups import Group
from torchspecs.torchrl.envs.wrapped import OnArrays
from torchspecs.torchrl.internals.stack import callers
from torchspecs.torchrl.masking.lost_mask import lost_mask

_ADVICE = "Sample with ts.MaskedPolicy or env.rand_action()."
_DEPENDENT_ADVICE = (
    " The policy runs a Dependent rule on the observations that it gets, so apply with_mask after"
    " any transform that changes them."
)


def check_actions(
    group: Group,
    actions: Batch,
    state: Batch,
    constraints: Constraints,
    dependent: Sequence[Rule],
    advice: str | None = None,
) -> None:
    """Raise if an action lies outside `constraints`, those of the env's own `state`."""
    if group.spec.continuous_size:
        _refuse_nan(group, actions, state)
    if constraints.mask is None and constraints.bounds is None:
        return
    if not dependent and _plainly_legal(group, actions, constraints):
        return
    continuous, discrete = group.read_actions(actions)
    if constraints.mask is not None:
        masks = NextBranchMask(group, state, constraints, dependent)
        mask = masks.along(discrete) if masks else constraints.mask
        legal = is_allowed(mask, discrete, group.branches)
        if index := _first_illegal(group, actions, state, legal):
            *row, branch = index
            options = mask[tuple(row)].split(list(group.branches))[branch].nonzero()[:, 0].tolist()
            choice = discrete[tuple(index)]
            doubt = ", or a value that is not a single action" if choice == -1 else ""
            advice = advice or _advice(group) + (_DEPENDENT_ADVICE if dependent else "")
            raise IllegalActionError(
                f"{group.locate(row)} took action {choice}{doubt}{group.describe_branch(branch)};"
                f" allowed: {listed(options, 20)}. {advice}"
            )
    if constraints.bounds is not None:
        low, high = constraints.bounds.unbind(-1)
        if index := _first_illegal(
            group, actions, state, (continuous >= low) & (continuous <= high)
        ):
            at = tuple(index)
            raise IllegalActionError(
                f"{group.locate(index[:-1])} took {continuous[at]:g} in continuous dimension"
                f" {index[-1]}; allowed: {low[at]:g} to {high[at]:g}. {advice or _advice(group)}"
            )


def _refuse_nan(group: Group, actions: Batch, state: Batch) -> None:
    values = (actions.get(key, None) for key in group.action_keys)
    if not any(isinstance(value, Tensor) and value.isnan().any() for value in values):
        return
    continuous, _ = group.read_actions(actions)
    if index := _first_illegal(group, actions, state, ~continuous.isnan()):
        raise IllegalActionError(
            f"{group.locate(index[:-1])} took nan in continuous dimension {index[-1]}; expected a"
            " number. Look for a NaN in the observations, or in the policy's weights, which a lower"
            " learning rate may prevent."
        )


def _advice(group: Group) -> str:
    """How to avoid an illegal action, for which the layers above the check may be to blame."""
    for transform in callers(Transform):
        if not isinstance(transform, Compose | OnArrays):
            return (
                f"{type(transform).__name__} took this step by itself. Leave that transform out, or"
                " make it choose under the mask of each state that it steps from."
            )
    return (lost_mask(callers(EnvBase), group) if group.branches else None) or _ADVICE


def _plainly_legal(group: Group, actions: Batch, constraints: Constraints) -> bool:
    """A quick yes for an action of one discrete part, under a small mask alone."""
    (mask, joint, bounds), (part, *others) = constraints, group.parts
    if mask is None or others or not (joint is bounds is None and group.stores_indices):
        return False
    action, tests = actions.get(group.action_keys[0], None), quick_tests(mask, group.branches)
    if not (tests and is_plain_cpu(action) and action.shape == mask.shape[:-1] + part.shape):
        return False
    return not action.is_floating_point() and tests.all_are_allowed(mask.numpy(), action.numpy())


def check_stored_actions(
    group: Group, mask: Tensor, choices: Tensor, counted: Tensor | None
) -> Tensor | None:
    """Raise if a batch's mask forbids a counted action; return the other such rows, if any."""
    forbidden = ~is_allowed(mask, choices, group.branches)
    if not forbidden.any():
        return None
    illegal = forbidden if counted is None else forbidden & counted.unsqueeze(-1)
    for *at, branch in illegal.nonzero()[:1].tolist():
        raise IllegalActionError(
            f"the stored action {choices[(*at, branch)]}{group.describe_branch(branch)} at index"
            f" {at} is forbidden by its stored mask {group.mask_key!r}. Store the mask that the"
            " action was chosen under. Random actions obey it on an env from ts.with_mask."
        )
    return forbidden.any(-1, keepdim=True)


def _first_illegal(group: Group, actions: Batch, state: Batch, legal: Tensor) -> list[int]:
    """The first illegal entry among those that the simulator will act on."""
    if legal.all():
        return []
    acted_on = torch.ones_like(legal[..., 0])
    if (active := state.get(group.active_key, None)) is not None:
        acted_on = acted_on & active.reshape(acted_on.shape)
    if (stepped := actions.get("_step", None)) is not None:
        acted_on = acted_on & stepped.reshape(*actions.batch_size, *(1,) * len(group.agent_shape))
    illegal = (~legal & acted_on.unsqueeze(-1)).nonzero()
    return illegal[0].tolist() if len(illegal) else []
