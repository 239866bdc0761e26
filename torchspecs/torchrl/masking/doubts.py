"""Stops the program where something may be an env's mask, and nothing is known to obey it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from torchspecs.errors import MaskShapeError, MaskValueError
from torchspecs.masks.constraints import Constraints
from torchspecs.masks.discovery.names import suggests_forbidden
from torchspecs.masks.discovery.request import Doubt, Suspect, refusal
from torchspecs.masks.forms import MaskReader
from torchspecs.masks.legality import illegal_action
from torchspecs.masks.rules import Rule
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import Group
from torchspecs.torchrl.masking.adopted import FromPlace, as_limits
from torchspecs.torchrl.masking.lookouts import LATE_ON_SPEC, Lookout
from torchspecs.torchrl.masking.rule_names import names_used

_CANNOT_COMPARE = "A rule or hook cannot be compared with it; if yours obeys it, pass mask=False."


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


class Guard:
    """Compares a group's actions, before each step, with what may be a mask and is not adopted.

    That takes a mask, a rule or a hook, which may keep the actions within it. With none, the first
    sign of it stops the program. Where it cannot be read, only a rule that uses it by name will do.

    Args:
        suspects: Those of the first state.
        in_state: What reads those that show only on a TorchRL env. The lookout follows the others.
    """

    def __init__(
        self,
        group: Group,
        lookout: Lookout | None,
        suspects: Sequence[Suspect],
        in_state: Mapping[Suspect, FromPlace],
        *,
        is_masked: bool,
    ) -> None:
        self._group = group
        self._lookout = lookout
        self._is_masked = is_masked
        self._first = [one for one in suspects if one.doubt >= Doubt.NAME]
        self._in_state = {one: in_state[one] for one in self._first if one in in_state}
        self._shows = False
        self._used: set[str] = set()
        self._readers: dict[Suspect, MaskReader] = {}
        self._inverted: dict[Suspect, bool] = {}

    def note_rules(self, rules: Sequence[Rule], *, may_have_hook: bool) -> None:
        """Count in the rules of this `with_mask`, or of one above it."""
        self._is_masked |= bool(rules) or may_have_hook
        self._used |= names_used(rules)

    def look(self) -> bool:
        """Whether `check` has anything to compare in the present state."""
        self._shows = self._lookout.look() if self._lookout else False
        return self._shows or bool(self._first)

    def check(self, actions: Batch, state: Batch, own: Constraints) -> None:
        """After `look`: raise before a step with these actions, given the group's `own` limits."""
        group = self._group
        seen = {}
        if self._lookout and self._shows:
            seen = self._lookout.sightings(group.leading_shape(state))
        # What is on a spec after a reset is left over from the episode before.
        if state.get("reward", state.get(group.key("reward"), None)) is None:
            seen.pop(LATE_ON_SPEC, None)
        for suspect, place in self._in_state.items():
            with suppress(MaskShapeError, MaskValueError):
                seen[suspect] = place.rows(group, state)
        for suspect in dict.fromkeys([*self._first, *seen]):
            if (rows := seen.get(suspect)) is None:
                self._require_use(suspect)
            else:
                self._compare(suspect, rows, actions, state, own)

    def _require_use(self, suspect: Suspect) -> None:
        if suspect.name not in self._used:
            remark = _CANNOT_COMPARE if suspect.doubt is Doubt.NAME else ""
            raise refusal(suspect, self._group.name, remark) from None

    def _compare(
        self,
        suspect: Suspect,
        rows: Sequence[Any],
        actions: Batch,
        state: Batch,
        own: Constraints,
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
        constraints = as_limits(allowed, group, state, is_joint=allowed.ndim > 2)
        problem = illegal_action(group, actions, state, constraints)
        if problem:
            raise refusal(suspect, group.name, f"Nothing obeys it: {problem}")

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
