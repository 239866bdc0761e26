"""Stops the program where something may limit an env's actions, and nothing is known to obey it."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from torchspecs.errors import MaskShapeError, MaskValueError
from torchspecs.masks.constraints import Constraints
from torchspecs.masks.discovery.names import suggests_forbidden
from torchspecs.masks.discovery.request import SILENCE, Doubt, Suspect, refusal
from torchspecs.masks.discovery.rows import as_constraints
from torchspecs.masks.discovery.rule_names import names_used
from torchspecs.masks.forms import MaskReader, RawMasks
from torchspecs.masks.legality import illegal_action
from torchspecs.masks.rules import Rule
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import Group

# For each suspect, its value for each env and agent, which is None where it does not show. There
# is no list if it cannot be split into those.
Sightings = dict[Suspect, RawMasks | None]
# What shows of one group's suspects in the present state. It is cheap where nothing does.
Lookout = Callable[[Batch], Sightings]

LATE_ON_SPEC = Suspect(
    Doubt.NAME,
    "The env puts a mask on its action spec in step(), and none in reset().",
    f"Update the spec's mask in reset() too. {SILENCE}",
)
# Its values are `[size, 2]` bounds, and not masks.
CHANGED_BOX = Suspect(
    Doubt.NAME,
    "The env's action_space has changed.",
    "Keep action_space fixed, and give each state's limits as a rule: ts.with_mask(env,"
    " ts.Bounds(fn)). If the env takes every action all the same, pass mask=False.",
)
_CANNOT_COMPARE = "A rule or hook cannot be compared with it; if yours obeys it, pass mask=False."


def refuse_at_once(suspects: Iterable[Suspect], group: str, rules: Sequence[Rule]) -> None:
    """Raise for the surest suspect that the rules neither use nor can be compared with."""
    used = names_used(rules)
    for suspect in sorted(suspects, key=lambda one: -one.doubt):
        is_compared = bool(rules) and suspect.place is not None
        if suspect.stops_the_program and not is_compared and suspect.name not in used:
            may_stand_in = bool(rules) and suspect.doubt is Doubt.NAME
            raise refusal(suspect, group, _CANNOT_COMPARE if may_stand_in else "")


def sightings_of(lookouts: Iterable[Lookout], state: Batch) -> Sightings:
    """All that these lookouts see."""
    seen: Sightings = {}
    for lookout in lookouts:
        seen.update(lookout(state))
    return seen


class Guard:
    """Compares a group's actions, before each step, with what may limit them and is not adopted.

    That takes a mask, a rule or a hook, which may keep the actions within it. With none, the first
    sign of it stops the program. Where it cannot be read, only a rule that uses it by name will do.

    Args:
        lookouts: They read the suspects in each state, and find those that appear later.
        suspects: Those of the first state.
        is_masked: Whether a mask of the env's own has been adopted.
    """

    def __init__(
        self,
        group: Group,
        lookouts: Sequence[Lookout],
        suspects: Iterable[Suspect] = (),
        *,
        is_masked: bool = False,
    ) -> None:
        self._group = group
        self._lookouts = lookouts
        self._first = [suspect for suspect in suspects if suspect.stops_the_program]
        self._is_masked = is_masked
        self._used: set[str] = set()
        self._readers: dict[Suspect, MaskReader] = {}
        self._inverted: dict[Suspect, bool] = {}

    def note_rules(self, rules: Sequence[Rule], *, may_have_hook: bool) -> None:
        """Count in the rules of this `with_mask`, or of one above it."""
        self._is_masked |= bool(rules) or may_have_hook
        self._used |= names_used(rules)

    def check(self, actions: Batch, state: Batch, own: Constraints) -> None:
        """Raise before a step with these actions, given the group's `own` limits in `state`."""
        seen = sightings_of(self._lookouts, state)
        if not (seen or self._first):
            return
        if "reward" not in state and self._group.key("reward") not in state:
            seen.pop(LATE_ON_SPEC, None)  # After a reset, it is left over from the episode before.
        for suspect in dict.fromkeys([*self._first, *seen]):
            constraints = self._constraints(suspect, seen.get(suspect), state, own)
            problem = illegal_action(self._group, actions, state, constraints)
            if problem:
                raise refusal(suspect, self._group.name, f"Nothing obeys it: {problem}")

    def _constraints(
        self, suspect: Suspect, rows: RawMasks | None, state: Batch, own: Constraints
    ) -> Constraints:
        """What a suspect allows in this state, or no limits if it need not be compared."""
        if rows is None:
            return self._excused(suspect)
        if suspect == CHANGED_BOX:
            return _as_bounds(rows, self._group, state)
        if not self._is_masked:
            raise refusal(suspect, self._group.name)
        shown = [row is not None for row in rows]
        if not any(shown):
            was_never_read = suspect in self._first and suspect not in self._inverted
            return self._excused(suspect) if was_never_read else Constraints()
        allowed = self._read(suspect, rows)
        if allowed is None:
            return self._excused(suspect)
        if suspect not in self._inverted:  # A rule that is its exact opposite says what True means.
            assert own.mask is not None
            mask = own.mask.reshape(len(rows), -1).numpy(force=True)
            self._inverted[suspect] = np.array_equal(mask[shown], ~allowed[shown])
        if self._inverted[suspect]:
            allowed[shown] = ~allowed[shown]
        return as_constraints(allowed, self._group, state)

    def _excused(self, suspect: Suspect) -> Constraints:
        """For a suspect that cannot be read: raise, unless a rule uses it."""
        if suspect.name not in self._used:
            remark = _CANNOT_COMPARE if suspect.doubt is Doubt.NAME else ""
            raise refusal(suspect, self._group.name, remark)
        return Constraints()

    def _read(self, suspect: Suspect, rows: RawMasks) -> np.ndarray | None:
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


def _as_bounds(rows: RawMasks, group: Group, state: Batch) -> Constraints:
    unlimited = np.tile([-np.inf, np.inf], (group.spec.continuous_size, 1))
    ends = np.array([unlimited if row is None else row for row in rows], group.parts[0].dtype)
    bounds = torch.from_numpy(ends).reshape(*group.leading_shape(state), -1, 2)
    return Constraints(bounds=bounds.to(state.device))
