"""Stops the program where something may be an env's mask, and nothing is known to obey it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import EnvBase

from torchspecs.actions.calls import names_used
from torchspecs.actions.forms import MaskReader, marginals
from torchspecs.actions.groups import Group, groups_of
from torchspecs.actions.limits import Limits, device_of
from torchspecs.actions.rules import Rule
from torchspecs.envs.masks.names import suggests_forbidden
from torchspecs.envs.masks.request import SILENCE, Doubt, Suspect
from torchspecs.envs.masks.rows import rows_of
from torchspecs.envs.masks.watch import Watch
from torchspecs.envs.registry import simulation_of
from torchspecs.errors import IllegalActionError, MaskShapeError, MaskValueError, SetupError
from torchspecs.masking.adopted import FromPlace, FromSpec, spec_masks
from torchspecs.masking.legality import check_actions

_CANNOT_COMPARE = "A rule or hook cannot be compared with it; if yours obeys it, pass mask=False."
_LATE_ON_SPEC = Suspect(
    Doubt.NAME,
    "The env puts a mask on its action spec in step(), and none in reset().",
    f"Update the spec's mask in reset() too. {SILENCE}",
)


class UnadoptedMaskError(SetupError):
    """Carries the suspect and its group, so that `check` can report them."""

    suspect: Suspect
    group: str


class AmbiguousMaskError(UnadoptedMaskError, MaskShapeError):
    """The same for a mask that can be read in several ways."""


def refusal(suspect: Suspect, group: str, remark: str = "") -> UnadoptedMaskError:
    """The error for a suspect, with a remark on why no rule stands in for it."""
    suspect = suspect._replace(problem=f"{suspect.problem} {remark}".strip())
    kind = AmbiguousMaskError if suspect.doubt is Doubt.AMBIGUOUS else UnadoptedMaskError
    error = kind(f"in group {group!r}: {suspect}" if group else str(suspect))
    error.suspect = suspect
    error.group = group
    return error


def refuse_at_once(suspects: Sequence[Suspect], group: str, rules: Sequence[Rule]) -> None:
    """Raise for the surest suspect that the rules neither use nor can be compared with."""
    used = names_used(rules)
    for suspect in sorted(suspects, key=lambda one: -one.doubt):
        if (
            suspect.doubt >= Doubt.NAME
            and not (rules and suspect.place)
            and suspect.name not in used
        ):
            may_stand_in = rules and suspect.doubt is Doubt.NAME
            raise refusal(suspect, group, _CANNOT_COMPARE if may_stand_in else "")


class _Inner(NamedTuple):
    """What a guard looks at in the env below it, or in each worker of a serial env."""

    watches: list[Watch]
    spec_holders: list[tuple[EnvBase, Group]]


class Guard:
    """Compares a group's actions, before each step, with what may be a mask and is not adopted.

    That takes a mask, a rule or a hook, which may keep the actions within it. With none, the first
    sign of it stops the program. Where it cannot be read, only a rule that uses it by name will do.
    """

    def __init__(self, group: Group, watch: Watch | None, *, is_masked: bool) -> None:
        self._group = group
        self._watch = watch
        self._is_masked = is_masked
        self._used: set[str] = set()
        self._first: Sequence[Suspect] = ()
        self._unreadable: list[Suspect] = []
        self._in_state: dict[Suspect, FromPlace] = {}
        self._members: tuple[Watch, Any] | None = None
        self._base: EnvBase | None = None
        self._inner: _Inner | None = None
        self._readers: dict[Suspect, MaskReader] = {}
        self._inverted: dict[Suspect, bool] = {}

    def note_rules(self, rules: Sequence[Rule], *, may_have_hook: bool) -> None:
        """Count in the rules of this `with_mask`, or of one above it."""
        self._is_masked |= bool(rules) or may_have_hook
        self._used |= names_used(rules)

    def follow(self, suspects: Sequence[Suspect], in_state: Mapping[Suspect, FromPlace]) -> None:
        """Follow the suspects of the first state. `in_state` reads those of a TorchRL env."""
        self._first = [one for one in suspects if one.doubt >= Doubt.NAME]
        for suspect in self._first:
            if suspect in in_state:
                self._in_state[suspect] = in_state[suspect]
            elif suspect.place and self._watch:
                self._watch.add(suspect)
            else:
                self._unreadable.append(suspect)

    def follow_torchrl_env(self, base: EnvBase, members: tuple[Watch, Any] | None) -> None:
        """Follow the action spec of `base`, and an object's attributes with the watch beside it."""
        self._base = base
        self._members = members

    @property
    def has_work(self) -> bool:
        """Whether `check` has anything to look at."""
        inner = self._inner or self._find_inner()
        for watch in inner.watches:
            if watch.followed:
                return True
        return bool(self._unreadable or self._in_state or self._members or inner.spec_holders)

    def check(self, actions: TensorDictBase, state: TensorDictBase, own: Limits) -> None:
        """Raise before a step with these actions, given its state and the group's limits there."""
        group = self._group
        for suspect in self._unreadable:
            self._require_use(suspect)
        leading = group.leading_shape(state)
        watches = self._find_inner().watches
        for suspect in dict.fromkeys(one for watch in watches for one in watch.followed):
            own_rows = range(math.prod(leading) // len(watches))
            rows = [
                watch.followed.get(suspect, {}).get(row) for watch in watches for row in own_rows
            ]
            self._compare(suspect, rows, actions, state, own)
        for suspect, place in self._in_state.items():
            try:
                rows = place.rows(group, state)
            except (MaskShapeError, MaskValueError):
                self._require_use(suspect)
                continue
            self._compare(suspect, rows, actions, state, own)
        if self._members:
            watch, holder = self._members
            watch.look_for_masks(0, None, None, holder, done=False)
            for suspect, values in watch.followed.items():
                try:
                    rows = rows_of(values.get(0), leading, suspect.place)
                except MaskShapeError:
                    self._require_use(suspect)
                    continue
                self._compare(suspect, rows, actions, state, own)
        # What is on a spec after a reset is left over from the episode before.
        if state.get("reward", state.get(group.key("reward"), None)) is not None:
            self._compare_with_specs(actions, state, own)

    def _require_use(self, suspect: Suspect) -> None:
        if suspect.name not in self._used:
            remark = _CANNOT_COMPARE if suspect.doubt is Doubt.NAME else ""
            raise refusal(suspect, self._group.name, remark) from None

    def _find_inner(self) -> _Inner:
        """Asked at the first step, since a serial env has no workers before it starts."""
        if self._inner is not None:
            return self._inner
        self._inner = inner = _Inner([self._watch] if self._watch else [], [])
        if self._base is None:
            return inner
        workers = simulation_of(self._base).workers
        for env in workers.running() if workers else [self._base]:
            simulation = simulation_of(env)
            if workers and (native := simulation.native_masks.get(self._group.name)):
                inner.watches.append(native.watch)
            own = groups_of(env).get(self._group.name)
            if own and own.spec == self._group.spec and simulation.is_opaque:
                inner.spec_holders.append((env, own))
        return inner

    def _compare_with_specs(
        self, actions: TensorDictBase, state: TensorDictBase, own: Limits
    ) -> None:
        holders = self._find_inner().spec_holders
        masks = [mask for env, group in holders for mask in spec_masks(env, group)]
        if all(mask is None for mask in masks):
            return
        rows = []
        for env, group in holders:
            allowed = FromSpec(env, group).limits(group, TensorDict(batch_size=env.batch_size)).mask
            assert allowed is not None
            rows += list(allowed.reshape(-1, group.spec.mask_size))
        self._compare(_LATE_ON_SPEC, rows, actions, state, own)

    def _compare(
        self,
        suspect: Suspect,
        rows: Sequence[Any],
        actions: TensorDictBase,
        state: TensorDictBase,
        own: Limits,
    ) -> None:
        group = self._group
        if not self._is_masked:
            raise refusal(suspect, group.name)
        shown = [row is not None for row in rows]
        if not any(shown) and (suspect in self._inverted or suspect not in self._first):
            return
        allowed = self._read(suspect, rows) if any(shown) else None
        if allowed is None:
            self._require_use(suspect)
            return
        if suspect not in self._inverted:  # A rule that is its exact opposite says what True means.
            assert own.mask is not None
            mask = own.mask.reshape(len(rows), -1).numpy(force=True)[shown]
            self._inverted[suspect] = np.array_equal(mask, ~allowed[shown])
        if self._inverted[suspect]:
            allowed[shown] = ~allowed[shown]
        try:
            check_actions(group, actions, state, _as_limits(allowed, group, state), (), " ")
        except IllegalActionError as error:
            remark = f"Nothing obeys it: {str(error).strip()}"
            raise refusal(suspect, group.name, remark) from None

    def _read(self, suspect: Suspect, rows: Sequence[Any]) -> np.ndarray | None:
        if suspect not in self._readers:
            name = suspect.name or "mask"
            form = "forbidden" if suggests_forbidden(name) else None
            named_mask = "mask" in name.lower()
            self._readers[suspect] = MaskReader(self._group.parts, form, "", named_mask=named_mask)
        reader = self._readers[suspect]
        try:
            if reader.layout is None:
                reader.settle(next(row for row in rows if row is not None))
            return reader.read(rows)
        except (MaskShapeError, MaskValueError):
            return None


def _as_limits(allowed: np.ndarray, group: Group, state: TensorDictBase) -> Limits:
    leading = group.leading_shape(state)
    arrays = (marginals(allowed), allowed) if allowed.ndim > 2 else (allowed,)
    tensors = (torch.from_numpy(one.reshape(leading + one.shape[1:])) for one in arrays)
    return Limits(*(tensor.to(device_of(state)) for tensor in tensors))
