"""Works out which form a simulator's mask has, and reads its masks in that form."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from torchspecs.errors import MaskShapeError, MaskValueError
from torchspecs.masks import layouts
from torchspecs.masks.layouts import MisfitError, Parts, branches_of, numbers
from torchspecs.masks.rules import MAX_JOINT_ENTRIES
from torchspecs.masks.values import read_mask

_SHAPE = attrgetter("shape")
# One mask for each env or agent, as the simulator gives it.
RawMasks = Sequence[object] | np.ndarray


class Layout(NamedTuple):
    """`read(value, parts, inverted)` gives a flat mask, or if `joint` a table of combinations.

    Attributes:
        form: The `mask_form` that chooses it.
        meaning: For messages.
    """

    read: Callable[[object, Parts, bool], np.ndarray]
    form: str
    meaning: str
    joint: bool = False


def _like_a_rule(value: object, parts: Parts, inverted: bool) -> np.ndarray:
    try:
        return read_mask(value, parts, {}, "").cpu().numpy() ^ inverted
    except (MaskShapeError, MaskValueError):
        return layouts.nested(value, parts, inverted)


FLAT = Layout(_like_a_rule, "allowed", "one entry per action")
ROWS = Layout(layouts.nested, "allowed", "one mask per branch")
RESHAPED = Layout(layouts.reshaped, "allowed", "one entry per action, row by row")
SETTABLE = Layout(layouts.may_be_set, "allowed", "1 where a switch may be set")
TERNARY = Layout(layouts.off_on_or_free, "gymnasium", "0 for off, 1 for on and 2 for free")
INDICES = Layout(layouts.indices, "indices", "the allowed actions' numbers, one list per branch")
PADDED = INDICES._replace(read=layouts.padded_indices)
TABLE = Layout(layouts.table, "joint", "one entry per combination of the branches", True)
FLAT_TABLE = TABLE._replace(read=layouts.flat_table)
COMBINATIONS = Layout(layouts.combinations, "joint", "the allowed combinations", True)
# Stored runs and policies name their layout.
LAYOUTS = {
    "flat": FLAT,
    "rows": ROWS,
    "reshaped": RESHAPED,
    "settable": SETTABLE,
    "ternary": TERNARY,
    "indices": INDICES,
    "padded": PADDED,
    "table": TABLE,
    "flat_table": FLAT_TABLE,
    "combinations": COMBINATIONS,
}

# The layouts that each `mask_form` may mean. The first that fits is taken.
FORMS = {
    "allowed": (FLAT, SETTABLE, TABLE, RESHAPED),
    "forbidden": (FLAT, SETTABLE, TABLE, RESHAPED, INDICES, COMBINATIONS),
    "indices": (PADDED, COMBINATIONS),
    "joint": (TABLE, FLAT_TABLE, COMBINATIONS),
    "gymnasium": (TERNARY,),
}


def _fitting(value: object, parts: Parts, candidates: Sequence[Layout]) -> Iterator[Layout]:
    small = math.prod(branches_of(parts)) <= MAX_JOINT_ENTRIES
    for layout in candidates:
        if small or not layout.joint:
            with suppress(MisfitError):
                layout.read(value, parts, False)
                yield layout


def _fits(layout: Layout, value: object, parts: Parts) -> bool:
    return any(_fitting(value, parts, [layout]))


def _is_a_range(value: object) -> bool:
    """Whether it is 0, 1, 2: the switches' numbers, rather than off, on and free."""
    array = numbers(value)
    return array is not None and array.tolist() == [0, 1, 2]


def tables_that_fit(value: object, parts: Parts) -> list[Layout]:
    """The readings of `value` as bools, or 0 and 1."""
    with suppress(MaskShapeError, MaskValueError):
        read_mask(value, parts, {}, "")
        return [FLAT]
    found = list(_fitting(value, parts, (ROWS, TABLE)))
    return found or list(_fitting(value, parts, (SETTABLE, TERNARY)))


def readings(value: object, parts: Parts, form: str | None, *, named_mask: bool) -> list[Layout]:
    """The layouts that `value` may have. With `named_mask`, indices need better evidence."""
    # Tuples in a list are whole actions, even where they happen to hold only 0 and 1.
    tuples = isinstance(value, list | set) and {*map(type, value)} == {tuple} and not named_mask
    if form:
        return _readings_in_form(value, parts, form, are_tuples=tuples)
    found = tables_that_fit(value, parts)
    if not named_mask and _is_a_range(value):
        found = [layout for layout in found if layout != TERNARY]
    if tuples and _fits(COMBINATIONS, value, parts):
        found = [layout for layout in found if layout != TABLE]
    if (found and named_mask) or not _may_be_indices(value, parts, named_mask):
        return found
    return found + list(_fitting(value, parts, (INDICES, COMBINATIONS)))


def _readings_in_form(value: object, parts: Parts, form: str, *, are_tuples: bool) -> list[Layout]:
    if form == "forbidden":  # It does not say whether a table has a row per branch, or is joint.
        tables = tables_that_fit(value, parts)
        if len(tables) > 1 and tables[1].joint:
            return tables
    candidates = list(FORMS[form])
    if are_tuples and COMBINATIONS in candidates and form != "indices":
        candidates.insert(0, COMBINATIONS)
    return list(_fitting(value, parts, candidates))[:1]


def _may_be_indices(value: object, parts: Parts, named_mask: bool) -> bool:
    """Rule out what is more likely a mask of the wrong length, or one of counts."""
    if isinstance(value, set | frozenset | range):
        return True
    array = numbers(value)
    if array is not None and array.ndim == 2 and np.isin(array, (0, 1)).all():
        # A longer row would list an action twice, unless it is one whole combination.
        return not named_mask and (array.shape[1] <= 2 or array.shape[1] == len(branches_of(parts)))
    if array is None or array.ndim != 1 or not array.size:
        return not named_mask
    if np.isin(array, (0, 1)).all():
        return not named_mask and len(set(array.tolist())) == len(array)
    if len(array) == sum(branches_of(parts)):
        return len(set(array.tolist())) == len(array) and not (named_mask and _falls(array))
    return not named_mask or len(set(array.tolist())) == len(array)


def _falls(array: np.ndarray) -> bool:
    return bool((array[1:] < array[:-1]).any())


class MaskReader:
    """Reads the masks from one place of a simulator. The first one settles their layout.

    Args:
        parts: One agent's action space.
        form: The user's `mask_form`.
        source: What messages call the place.
        named_mask: Whether its name has "mask" in it.
        subject: The start of a message, for a mask that is not the env's.
    """

    # For a subclass that reads through a wrapper; see `NativeForm`.
    renumbering: tuple[int, ...] = ()
    simulator_choices = (0, 0)
    # That of the first mask, where there is a `usual_shape`.
    usual_dtype: np.dtype = np.dtype(bool)

    def __init__(
        self, parts: Parts, form: str | None, source: str, *, named_mask: bool, subject: str = ""
    ) -> None:
        self._parts = parts
        self.form = form
        self._named_mask = named_mask
        self._subject = subject or f"the env's {source} has"
        self._branches = branches_of(parts)
        self.layout: Layout | None = None
        # Arrays of this shape need only be stacked and reshaped.
        self.usual_shape: tuple[int, ...] | None = None

    @property
    def is_joint(self) -> bool:
        return self.layout is not None and self.layout.joint

    def readings(self, value: object) -> list[Layout]:
        """The layouts that `value` may have."""
        return readings(value, self._parts, self.form, named_mask=self._named_mask)

    def settle(self, value: object) -> None:
        """Take the layout of `value`; raise if it has none, or could have several."""
        found = self.readings(value)
        if len(found) > 1:
            choices = " or ".join(f'mask_form="{one.form}" for {one.meaning}' for one in found)
            if self.form:
                choices += ", and have the env or a `mask` function give True for allowed"
            raise MaskShapeError(
                f"{self._subject} {_shown(value)}, which can be read in more than one way. Say"
                f" which: pass {choices}."
            )
        if not found:
            raise self.misfit(value)
        self.layout = found[0]
        array = numbers(value)
        self._shape = self._branches if self.is_joint else (sum(self._branches),)
        if self.layout in (FLAT, ROWS, RESHAPED, TABLE, FLAT_TABLE) and array is not None:
            self.usual_shape = array.shape
            self.usual_dtype = array.dtype

    def read(self, masks: RawMasks) -> np.ndarray:
        """One mask per env or agent, as new bools. None allows everything."""
        if type(masks) is np.ndarray:
            stacked = masks.copy() if masks.shape[1:] == self.usual_shape else None
        else:
            alike = {*map(type, masks)} == {np.ndarray}
            alike = alike and {*map(_SHAPE, masks)} == {self.usual_shape}
            stacked = np.array(masks) if alike else None
        if stacked is not None and stacked.dtype.kind in "biuf":
            allowed = stacked.astype(bool, copy=False)
            if allowed is stacked or (allowed == stacked).all():
                if self.usual_shape != self._shape:
                    allowed = allowed.reshape(-1, *self._shape)
                return ~allowed if self.form == "forbidden" else allowed
        return np.stack([self._read_one(mask) for mask in masks])

    def _read_one(self, mask: object) -> np.ndarray:
        if mask is None:
            return np.ones(self._branches if self.is_joint else sum(self._branches), bool)
        if self.layout is None:
            self.settle(mask)
        assert self.layout is not None
        try:
            if self.layout is INDICES:
                return layouts.indices(mask, self._parts, self.form == "forbidden", strict=True)
            return self.layout.read(mask, self._parts, self.form == "forbidden")
        except MisfitError:
            raise self.misfit(mask) from None

    def misfit(self, value: object) -> MaskShapeError | MaskValueError:
        """The error for a value that cannot be read."""
        listed = not self._named_mask and _has_other_numbers(value)
        expected = self.layout or FORMS[self.form or ("indices" if listed else "allowed")][0]
        others = {
            layout.form: layout.meaning
            for layout in _fitting(value, self._parts, (RESHAPED, TABLE, FLAT_TABLE, PADDED))
            if (self.layout is None and layout.form != self.form)
            or (layout is PADDED and self.layout is INDICES)
        }
        hint = "".join(f' If it holds {m}, pass mask_form="{f}".' for f, m in others.items())
        if self.layout is INDICES and tables_that_fit(value, self._parts):
            hint = (
                " This looks like one entry per action. Give the mask in one form in every state."
            )
        named = [part for part in self._parts if part.branches and part.path]
        keys = list(dict.fromkeys(p.path[0] for p in named if isinstance(p.path[0], str)))
        may_be_lists = expected.form == "indices" or not (self._named_mask or self.layout)
        if len(keys) > 1 and may_be_lists and not isinstance(value, Mapping):
            by_name = ", ".join(f'"{key}": [...]' for key in keys[:12])
            return MaskValueError(
                f"{self._subject} {_shown(value)}; expected a dict, since the action is a Dict."
                f" Give the allowed actions' numbers by name: {{{by_name}}}."
            )
        if expected in (FLAT, ROWS, RESHAPED):
            try:
                read_mask(value, self._parts, {}, self._subject)
            except (MaskShapeError, MaskValueError) as error:
                return type(error)(f"{error}{hint}")
        reason = f'as mask_form="{self.form}" says' if self.form else "as its name says"
        reason = "as in its first state" if self.layout else reason
        starts = [start for part in self._parts for start in part.start]
        return (MaskValueError if expected.form == "indices" else MaskShapeError)(
            f"{self._subject} {_shown(value)}; expected {expected.meaning}, {reason}. The action's"
            f" branches have the sizes {list(self._branches)!r:.80}, and count from"
            f" {starts or 0!r:.80}.{hint}"
        )


def _has_other_numbers(value: object) -> bool:
    array = numbers(value)
    return array is not None and not np.isin(array, (0, 1)).all()


def _shown(value: object) -> str:
    array = numbers(value)
    if array is None or array.size <= 12:
        return f"{value if array is None else array.tolist()!r:.80}"
    return f"shape {list(array.shape)}, with values from {array.min()} to {array.max()}"


def marginals(joint: np.ndarray) -> np.ndarray:
    """The flat masks of `[rows, *branches]` joint masks: each choice that some combination has."""
    axes = range(1, joint.ndim)
    return np.hstack([joint.any(tuple(other for other in axes if other != axis)) for axis in axes])
