"""Masks of branches that depend on the choices made before them."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchspecs._compat.torch import is_eager
from torchspecs.actions.groups import Group
from torchspecs.actions.limits import Limits, first_without_action
from torchspecs.actions.rules import Rule, describe_rule
from torchspecs.actions.values import as_bool, fit_shape
from torchspecs.errors import NoLegalActionError


class NextBranchMask:
    """Gives the mask of each branch in one state, from the choices made in those before it."""

    def __init__(
        self,
        group: Group,
        td: TensorDictBase,
        limits: Limits,
        functions: Sequence[Rule],
        *,
        validate: bool = True,
    ) -> None:
        assert limits.mask is not None
        self._group, self._td, self.functions = group, td, functions
        self._own_masks = limits.mask.split(list(group.branches), dim=-1)
        self._joint = limits.joint
        self._validate = validate

    def __call__(self, chosen: Sequence[Tensor], *, strict: bool = True) -> Tensor:
        """The `[*batch, n_agents, n]` mask of branch `len(chosen)`.

        An empty row raises if the agent has to act, and is otherwise opened. Without `strict`,
        for checking choices that may be illegal, it stays empty.
        """
        group, branch = self._group, len(chosen)
        mask = self._own_masks[branch]
        if self._joint is not None:
            mask = mask & self._joint_options(self._joint, chosen)
        for rule in self.functions:
            subject = f"{describe_rule(rule, 'function', group)}, for branch {branch},"
            size = group.branches[branch]
            value = rule.fn(self._td, tuple(chosen))
            given = as_bool(value, subject, size, may_wait=self._validate).to(mask.device)
            advice = "Dependent returns the mask of one branch: number len(chosen)."
            mask = mask & fit_shape(given, group.axes(self._td), (size,), subject, advice)
        if not strict:
            return mask
        empty = ~mask.any(-1, keepdim=True)
        checked = self._validate and is_eager()
        if checked and (stuck := first_without_action(group, self._td, empty)):
            earlier = [int(choice[tuple(stuck[:-1])]) for choice in chosen]
            names = ", ".join(repr(rule.name) for rule in self.functions)
            raise NoLegalActionError(
                f"{group.locate(stuck[:-1])} has no allowed action{group.describe_branch(branch)}"
                f" after choosing {earlier}. Make {names} forbid an earlier choice that leads"
                " nowhere, or use ts.Joint, which does that by itself."
            )
        return mask | empty

    def _joint_options(self, joint: Tensor, chosen: Sequence[Tensor]) -> Tensor:
        branches, leading = self._group.branches, self._own_masks[0].shape[:-1]
        rest = joint.reshape(*leading, -1)
        for size, choice in zip(branches, chosen, strict=False):
            rest = rest.reshape(*leading, size, -1)
            index = choice.reshape(*leading, 1, 1).expand(*leading, 1, rest.shape[-1])
            rest = rest.gather(-2, index)
        return rest.reshape(*leading, branches[len(chosen)], -1).any(-1)

    def along(self, choices: Tensor) -> Tensor:
        """Each branch's mask on the way to `[..., branches]` choices, as `[..., sum(branches)]`."""
        branches = self._group.branches
        chosen = [c.clamp(0, n - 1) for c, n in zip(choices.unbind(-1), branches, strict=True)]
        return torch.cat([self(chosen[:k], strict=False) for k in range(len(branches))], dim=-1)


def branch_masks(
    group: Group,
    td: TensorDictBase,
    limits: Limits,
    functions: Sequence[Rule],
    *,
    validate: bool = True,
) -> NextBranchMask | None:
    """The masks that a walk over the branches needs; None if the branches are independent."""
    if not functions and limits.joint is None:
        return None
    return NextBranchMask(group, td, limits, functions, validate=validate)
