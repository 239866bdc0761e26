"""What a model does where nothing is allowed, since a graph cannot raise an error.

It drops the policy's hooks first, then the env's Joint, Dependent and Bounds rules, and last an
empty mask of the game's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from torchspecs.masks.constraints import Constraints, idled, narrow, narrow_joint
from torchspecs.masks.dependent import NextBranchMask
from torchspecs.policy.actor import Actor
from torchspecs.spec.actions import bounds_of
from torchspecs.spec.batch import Batch


def may_leave_nothing(actor: Actor) -> bool:
    """Whether the model has constraints of its own, so the game cannot tell when none is left."""
    return bool(actor.hooks or actor.dependent or actor.net.takes_tensordict)


@dataclass
class _FirstNotEmpty(NextBranchMask):
    """Gives each branch the mask of the strictest of `levels` that allows something in it."""

    levels: Sequence[NextBranchMask] = ()

    def __bool__(self) -> bool:
        return True  # Even independent branches fall back one by one.

    def __call__(self, chosen: Sequence[Tensor], *, strict: bool = True) -> Tensor:
        return _first_not_empty([level(chosen, strict=False) for level in self.levels])


class Fallbacks:
    """Runs an actor's hooks and net on a state, and keeps their constraints, strictest first.

    Attributes:
        scores: The net's output.
        strictest: The constraints and `Dependent` functions that the policy itself acts under.
    """

    def __init__(self, actor: Actor, state: Batch) -> None:
        group = actor.group
        self._group = group
        self._state = state
        given = actor.constraints_from_env(state)
        self._empty_as_given: list[Tensor] = []
        if given.mask is not None and actor.idle:
            given = given._replace(mask=idled(group, Constraints(given.mask), Constraints()).mask)
        elif given.mask is not None:
            masks = given.mask.split(list(group.branches), -1)
            self._empty_as_given = [_is_empty(mask) for mask in masks]
            opened = map(torch.logical_or, masks, self._empty_as_given)
            given = given._replace(mask=torch.cat(list(opened), -1))

        self.scores, narrowed = actor.scores_and_constraints(state, given)
        if actor.idle:
            narrowed = idled(group, narrowed, given)
        self.strictest = NextBranchMask(group, state, narrowed, actor.dependent)
        self._levels = [self.strictest]
        rules = [rule for rule in actor.dependent if rule not in actor.hooks]
        if actor.hooks or actor.net.takes_tensordict:
            of_env = narrow(group, state, given, (), "hook")
            self._levels.append(NextBranchMask(group, state, of_env, rules))
        if rules or given.joint is not None:
            self._levels.append(NextBranchMask(group, state, given._replace(joint=None), ()))

    def branch_masks(self) -> NextBranchMask:
        """The masks to choose under. Neither they nor its joint mask are ever empty."""
        widest = Constraints(self._levels[-1].constraints.mask, self._joint())
        functions = self.strictest.functions
        return _FirstNotEmpty(self._group, self._state, widest, functions, levels=self._levels)

    def _joint(self) -> Tensor | None:
        strictest = self.strictest.constraints.joint
        if strictest is None:
            return None
        branches = self._group.branches
        joints = []
        for level in self._levels:
            mask, joint, _ = level.constraints
            if joint is None:
                assert mask is not None
                _, joint = narrow_joint(mask, strictest | ~strictest, branches)
            joints.append(joint.flatten(-len(branches)))
        return _first_not_empty(joints).reshape(strictest.shape)

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The low and the high end of each continuous dimension, which are never crossed."""
        low, high = bounds_of(self._group.spec).unbind(-1)
        for level in reversed(self._levels):
            if level.constraints.bounds is not None:
                own_low, own_high = level.constraints.bounds.unbind(-1)
                empty = own_low > own_high
                low = torch.where(empty, low, own_low)
                high = torch.where(empty, high, own_high)
        return low, high

    def no_legal_action(self, choices: Tensor | None) -> Tensor:
        """`[envs, n_agents]`: where the policy would raise, on its way to `choices`."""
        empty = list(self._empty_as_given)
        if choices is not None:
            chosen = choices.unbind(-1)
            for branch in range(len(chosen)):
                empty.append(_is_empty(self.strictest(chosen[:branch], strict=False)))
        bounds = self.strictest.constraints.bounds
        if bounds is not None:
            low, high = bounds.unbind(-1)
            empty.append(~_is_empty(low > high))
        active = self._state[self._group.active_key]
        if not empty:
            return active & ~active
        return active & reduce(torch.logical_or, empty).squeeze(-1)


def _first_not_empty(masks: Sequence[Tensor]) -> Tensor:
    """In each row, the first of these `[..., n]` masks that allows something."""
    *stricter, result = masks
    for mask in reversed(stricter):
        result = mask | (result & _is_empty(mask))
    return result


def _is_empty(mask: Tensor) -> Tensor:
    """`[..., 1]`, by a reduction that every engine has."""
    return mask.float().amax(-1, keepdim=True) < 0.5
