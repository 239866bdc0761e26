"""Runs a policy for `check`, and compares its actions and masks with the env's."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from torchspecs.diagnostics import spec_checks
from torchspecs.diagnostics.report import Findings
from torchspecs.errors import IllegalActionError
from torchspecs.masks.constraints import (
    Constraints,
    inactive_rows,
    read_constraints,
    resolve_empty_rows,
    write_constraints,
)
from torchspecs.masks.history import Stage, mask_at
from torchspecs.masks.legality import illegal_action
from torchspecs.spec.actions import Actions
from torchspecs.spec.batch import Batch
from torchspecs.spec.branches import draw_allowed
from torchspecs.spec.groups import Group
from torchspecs.spec.tensordicts import as_batch
from torchspecs.torchrl.masking.action_spec import mask_info
from torchspecs.torchrl.policies.base import Policy, PolicyBase

_USE_MASK = (
    "policy = ts.MaskedPolicy(env, net), or ts.MaskedQPolicy(env, net). In a ProbabilisticActor,"
    ' use ts.MaskedCategorical with in_keys={{"logits": ..., "mask": {key!r}}}.'
)


def first_extra(group: Group, state: Batch, mask: Tensor, other: Tensor) -> str | None:
    """Describe the first action that `mask` allows an acting agent, and that `other` forbids."""
    extra = (mask & ~other.to(mask) & ~inactive_rows(group, state).unsqueeze(-1)).nonzero()
    if not len(extra):
        return None
    *row, action = extra[0].tolist()
    return f"action {action} to {group.locate(row)}"


class _Violation(NamedTuple):
    """What is illegal about an action. It is not `usable` if it is missing, misshapen or NaN."""

    text: str
    usable: bool


class CheckedActions:
    """Actions in one state, from a policy or at random without one. Illegal ones are replaced."""

    def __init__(
        self,
        env: EnvBase,
        td: TensorDictBase,
        constraints: Mapping[Group, Constraints],
        found: Findings,
    ) -> None:
        self._env = env
        self._td = td
        self._state = as_batch(td)
        self._constraints = constraints
        self._found = found

    def act(self, policy: Policy | None) -> tuple[TensorDictBase, dict[Group, Tensor]]:
        """The state with legal actions, and the mask that each group chose under."""
        given = self._constraints.items()
        masks = {group: mask for group, (mask, _, _) in given if mask is not None}
        if policy is None:
            return self._random(self._td.clone()), masks
        td, written = self._call(policy, ExplorationType.RANDOM)
        if not self._is_legal(td, written, "The policy"):
            return self._random(td), masks | written
        # Not every distribution has a mode.
        with suppress(NotImplementedError):
            greedy, again = self._call(policy, ExplorationType.DETERMINISTIC)
            self._is_legal(greedy, again, "The greedy policy")
            self._compare(written, again)
        return td, masks | written

    def _call(
        self, policy: Policy, exploration: ExplorationType
    ) -> tuple[TensorDictBase, dict[Group, Tensor]]:
        """The policy's output, and a copy of each group's mask as the policy left it."""
        td = self._td.clone()
        groups = list(self._constraints)
        with set_exploration_type(exploration):
            result = policy(td)
        if isinstance(result, TensorDictBase) and result is not td:
            td = td.update(result)
        for key in spec_checks.stray_keys(self._env, groups, td):
            if key not in self._state:
                spec_checks.note_stray_key(key, groups, self._found)
        acted = as_batch(td)
        masks = {}
        for group in groups:
            mask = acted.get(group.mask_key) if group.branches else None
            if mask is None:
                continue
            has_spec = group.mask_key in spec_checks.specified_keys(self._env)
            if not has_spec and not (isinstance(policy, PolicyBase) and mask.all()):
                self._note_missing_spec(group)
            if spec_checks.check_form(self._env, group, mask, "The policy's mask", self._found):
                read = read_constraints(group, acted, [group.mask_key])
                write_constraints(group, acted, resolve_empty_rows(group, self._state, read))
                # Under Joint and Dependent the stored mask follows the choices, so it varies.
                masks[group] = mask_at(group, acted, Stage.HOOKS).clone()
                self._check_narrows(group, masks[group])
        return td, masks

    def _note_missing_spec(self, group: Group) -> None:
        self._found.fault(
            "no-spec",
            group.mask_key,
            f"The model writes the mask {group.mask_key!r}, and the env has no spec for it."
            ' BenchMARL ignores such a mask, and "next" has none for a target to use.',
            "env = ts.with_mask(env), before the policy is built. In BenchMARL,"
            " torchspecs.benchmarl.masked_task(task).",
        )

    def _check_narrows(self, group: Group, mask: Tensor) -> None:
        given = self._constraints[group].mask
        extra = None if given is None else first_extra(group, self._state, mask, given)
        if extra:
            self._found.fault(
                "widened-mask",
                group.mask_key,
                f"The policy overwrites {group.mask_key!r} where it should narrow it: it allows"
                f" {extra}, which the env forbids.",
                "Write td[key] & mask, or let ts.MaskHook(env, fn) do that.",
            )

    def _compare(self, masks: Mapping[Group, Tensor], again: Mapping[Group, Tensor]) -> None:
        for group in masks.keys() & again.keys():
            if not masks[group].equal(again[group]):
                self._found.warn(
                    "not-repeatable",
                    ("policy", group.mask_key),
                    f"The policy's mask {group.mask_key!r} is not repeatable: it differed between"
                    " two calls on one state.",
                    "If it is meant to be random, have losses replay the stored mask, as"
                    " ts.MaskedPolicy(env, mask_hook=fn) does.",
                )

    def _violation(
        self, group: Group, td: TensorDictBase, constraints: Constraints
    ) -> _Violation | None:
        """What is illegal about a group's actions in `td`, if anything."""
        actions = as_batch(td)
        for key in group.action_keys:
            shape = self._env.full_action_spec[key].shape
            # TorchRL's envs overlook an axis of size one.
            if key in actions and actions[key].numel() == shape.numel():
                actions[key] = actions[key].reshape(shape)
        dependent = mask_info(self._env).dependent.get(group.name, [])
        try:
            problem = illegal_action(group, actions, self._state, constraints, dependent)
        except IllegalActionError as error:
            return _Violation(str(error), usable=False)
        return None if problem is None else _Violation(problem, usable=True)

    def _is_legal(self, td: TensorDictBase, written: Mapping[Group, Tensor], who: str) -> bool:
        """Report actions that either mask forbids, and return whether the env allows them."""
        legal = True
        for group, constraints in self._constraints.items():
            violation = self._violation(group, td, constraints)
            whose = "the env's"
            if violation:
                legal = False
            elif group in written:
                violation = self._violation(group, td, Constraints(written[group]))
                whose = "its own"
            if violation:
                cause = f"ignores {whose} mask" if violation.usable else "gives no usable action"
                problem = f"{who} {cause}: {violation.text}"
                fix = _USE_MASK.format(key=group.mask_key)
                self._found.fault("illegal-action", group.mask_key, problem, fix)
        return legal

    def _random(self, td: TensorDictBase) -> TensorDictBase:
        drawn = self._env.rand_action(self._td.clone())
        actions = as_batch(drawn)
        for group, allowed in self._constraints.items():
            violation = self._violation(group, drawn, allowed)
            if violation and allowed.mask is not None:
                self._found.warn(
                    "random-actions",
                    group.mask_key,
                    "env.rand_action() ignores the mask, and so will warm-up frames:"
                    f" {violation.text}",
                    "env = ts.with_mask(env)",
                )
                discrete = draw_allowed(allowed.mask, group.branches)
                continuous = group.read_actions(actions).continuous
                group.write_actions(actions, Actions(continuous, discrete))
        return td.update(actions.select(self._env.action_keys))
