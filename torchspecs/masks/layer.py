"""The layer that writes each state's limits, and stops any action that lies outside them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor
from torchrl.data import Binary, Composite, TensorSpec, Unbounded

from torchspecs._pickling import SharedByIdentity
from torchspecs.envs.base import Layer, with_rows
from torchspecs.errors import IllegalActionError
from torchspecs.masks.constraints import (
    Constraints,
    idled,
    keys_written,
    narrow,
    resolve_empty_rows,
    where_rows,
    write_constraints,
)
from torchspecs.masks.dead_agents import with_dead_at_rest, without_emptied_inactive
from torchspecs.masks.discovery.guard import Guard
from torchspecs.masks.history import constraints_before_policy
from torchspecs.masks.legality import DEPENDENT_ADVICE, illegal_action
from torchspecs.masks.rules import Rule
from torchspecs.spec.actions import bounds_of
from torchspecs.spec.batch import Batch, Key
from torchspecs.spec.groups import Group


class CurrentState(SharedByIdentity):
    """The state that an env is about to act in, shared with the copies of its action spec.

    Attributes:
        state: It has private copies of the limits, which no caller can widen.
        number: Counts the states.
    """

    state: Batch | None = None
    number = 0

    def __getstate__(self) -> None:
        """Only a copy of the env restores `state`: a spec copied alone would never see it move."""


class OwnMask(Protocol):
    """Puts the env's own limits beside a group's actions, as bools that the env will not refill.

    Attributes:
        in_state: Whether they follow from the state alone, even one that has been through `write`.
    """

    in_state: bool

    def write(self, group: Group, state: Batch) -> None: ...


@dataclass
class GroupMask:
    """Where one group's limits come from.

    Attributes:
        group: The agents.
        offered: The keys of the limits that the env below gives.
        own: Reads those, unless they come from one of our adapters, ready for use.
        rules: They narrow those limits.
        dependent: The `Dependent` rules, those of the env below included.
        idle: Whether an empty branch takes action 0.
        has_deaths: Whether an agent that is not active has action 0 alone.
        guard: Follows what was not adopted.
        keys: The keys of the limits that are written.
    """

    group: Group
    offered: Collection[Key]
    own: OwnMask | None
    rules: Sequence[Rule]
    dependent: Sequence[Rule]
    idle: bool
    has_deaths: bool
    guard: Guard | None = None
    keys: list[Key] = field(init=False)

    def __post_init__(self) -> None:
        written = {*self.offered, *keys_written(self.group, self.rules)}
        self.keys = [key for key in self.group.limit_keys if key in written]
        self._offered_fields = self._fields(self.offered)
        self._written_fields = self._fields(written)
        self._written = [(key, self.group.limit_keys.index(key)) for key in self.keys]

    @property
    def is_plain(self) -> bool:
        """Whether an adapter's limits are the only ones, and no function reads the state."""
        return not (self.own or self.rules or self.dependent)

    def _fields(self, keys: Collection[Key]) -> list[Key]:
        """A key for each field of `Constraints`; for those left out, one that no state has."""
        return [key if key in keys else "" for key in self.group.limit_keys]

    def narrowed(self, state: Batch, *, validate: bool) -> Constraints:
        """The limits that the env below gives in `state`, narrowed by the rules."""
        group = self.group
        constraints = given = Constraints._make(map(state.get, self._offered_fields))
        if self.rules or given.mask is None or given.joint is not None:
            constraints = narrow(group, state, given, self.rules, "rule", validate)
        if self.idle:
            constraints = idled(group, constraints, given)
        if self.has_deaths:
            return with_dead_at_rest(group, state, constraints)
        if constraints is given:
            return given
        return without_emptied_inactive(group, state, constraints, given)

    def write(self, constraints: Constraints, shown: Batch, kept: Batch) -> None:
        """Put the limits into the state that is `shown`, and copies into the one that is `kept`."""
        for key, position in self._written:
            limit = constraints[position]
            if limit is not None:
                shown[key] = limit
                kept[key] = limit.clone()

    def written(self, state: Batch) -> Constraints:
        """The limits that the layer has put into a state."""
        return Constraints._make(map(state.get, self._written_fields))


class MaskLayer(Layer):
    """Narrows the limits of the env below it by its rules, and checks actions against them.

    Args:
        masks: One for each group.
        checked: Whether an illegal action, or an agent with nothing allowed, is an error.
        stateless: Whether a step starts from the state that is passed, and not the newest one.
        state_keys: The entries that make up such a state, if the env declares them.
        advise: Says how a group is to avoid an illegal action.
    """

    def __init__(
        self,
        masks: Sequence[GroupMask],
        current: CurrentState,
        *,
        checked: bool,
        stateless: bool,
        state_keys: Sequence[Key],
        advise: Callable[[Group], str],
    ) -> None:
        self.masks = masks
        self.current = current
        self.checked = checked
        self._stateless = stateless
        self._state_keys = state_keys
        self._advise = advise

    def __getstate__(self) -> tuple[dict[str, object], Batch | None]:
        return vars(self), self.current.state

    def __setstate__(self, stored: tuple[Mapping[str, object], Batch | None]) -> None:
        attributes, newest = stored
        vars(self).update(attributes)
        self.current.state = newest

    def transform_observation_spec(self, spec: Composite) -> Composite:
        for mask in self.masks:
            for key in mask.keys:
                mask.group.add_spec(spec, key, _limit_spec(mask.group, key))
        return spec

    def after_step(self, state: Batch, which: Tensor | None) -> Batch:
        """Write the limits. The envs that `which` leaves out keep those that they had."""
        for mask in self.masks:
            if mask.own:
                mask.own.write(mask.group, state)
        kept = state.copy()
        previous = self.current.state
        validate = self.checked
        if which is None or which.all():
            which = previous = None
        elif previous is None:
            validate = False  # The envs left out have no state yet to be stuck in.
        else:
            kept.update(with_rows(previous, self._read_part(state), which))

        for mask in self.masks:
            constraints = mask.narrowed(kept, validate=self.checked)
            if which is not None and previous is not None and mask.rules:
                # A random rule must not give an env that goes on a second mask.
                pairs = zip(constraints, mask.written(previous), strict=True)
                constraints = Constraints(*(where_rows(which, new, old) for new, old in pairs))
            constraints = resolve_empty_rows(mask.group, kept, constraints, validate=validate)
            mask.write(constraints, state, kept)
        for key in self._state_keys:  # The caller may edit these, to step from another state.
            if key in kept:
                kept[key] = kept[key].clone()

        self.current.state = kept
        self.current.number += 1
        return state

    after_reset = after_step

    def _read_part(self, state: Batch) -> Batch:
        """The entries that must be kept for the envs left out, where the env may report zeros."""
        if not all(mask.is_plain for mask in self.masks):
            return state
        return state.select(key for mask in self.masks for key in mask.keys)

    def before_step(self, actions: Batch) -> Batch:
        if not self.checked:
            return actions
        state = self.current.state
        if state is None or self._stateless:
            state = self._state_in(actions)
        for mask in self.masks:
            constraints = mask.written(state)
            problem = illegal_action(mask.group, actions, state, constraints, mask.dependent)
            if problem:
                advice = self._advise(mask.group) + (DEPENDENT_ADVICE if mask.dependent else "")
                raise IllegalActionError(f"{problem} {advice}")
            if mask.guard:
                mask.guard.check(actions, state, constraints)
        return actions

    def _state_in(self, actions: Batch) -> Batch:
        """The state that a stateless env is passed, with the env's own limits."""
        passed = actions.copy()
        for mask in self.masks:
            constraints = constraints_before_policy(mask.group, actions, mask.keys)
            write_constraints(mask.group, passed, constraints)
        if not self._state_keys:
            return passed
        newest = self.current.state
        if newest is not None and _is_same_state(passed, newest, self._state_keys):
            return newest
        # The caller may have built or edited this state, so the rules are asked about it.
        for mask in self.masks:
            if mask.own and mask.own.in_state:
                mask.own.write(mask.group, passed)
        for mask in self.masks:
            constraints = mask.narrowed(passed, validate=True)
            constraints = resolve_empty_rows(mask.group, passed, constraints)
            write_constraints(mask.group, passed, constraints)
        return passed


def _limit_spec(group: Group, key: Key) -> TensorSpec:
    if key == group.bounds_key:
        return Unbounded((group.spec.continuous_size, 2), dtype=bounds_of(group.spec).dtype)
    shape = group.branches if key == group.joint_key else [group.spec.mask_size]
    return Binary(shape=torch.Size(shape), dtype=torch.bool)


def _is_same_state(first: Batch, second: Batch, keys: Sequence[Key]) -> bool:
    if first.batch_size != second.batch_size:
        return False
    pairs = ((first[key], second[key]) for key in keys if key in first and key in second)
    # An entry may be no tensor, such as a board as text.
    return all(
        one.equal(other) if isinstance(one, Tensor) else one.tolist() == other.tolist()
        for one, other in pairs
    )
