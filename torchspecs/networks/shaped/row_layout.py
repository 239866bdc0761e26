"""Finds, from the specs alone, the observations that have one row per action."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import torch
from torchrl import data as specs

from torchspecs.networks.inputs import category_sizes
from torchspecs.spec.batch import Key

Inputs = Mapping[Key, specs.TensorSpec]
# Beyond these, equal sizes are more likely a coincidence, unless the user names the key.
_MOST_EXTRA_ACTIONS = 3
_FEWEST_ROWS = 3
_FEW = 5
_MOST_INDICES = 4


class Table(NamedTuple):
    """An observation whose `axis` runs over the rows, and is `gap` longer than their number.

    With `categories`, each of its values gets that many columns.
    """

    key: Key
    axis: int
    gap: int
    categories: int


class RowSet(NamedTuple):
    """The observations of one kind of thing, such as jobs. It holds no sizes, so it fits more.

    Attributes:
        indices: The observations that hold the number of a row.
        branches: The branches that choose a row. With none, every row has branches of its own.
    """

    tables: tuple[Table, ...]
    indices: tuple[Key, ...]
    branches: tuple[int, ...]

    @property
    def keys(self) -> set[Key]:
        return {*self.indices, *(table.key for table in self.tables)}

    def size(self, inputs: Inputs) -> int:
        """The number of rows."""
        key, axis, gap, _ = self.tables[0]
        return int(inputs[key].shape[axis]) - gap


class RowsLayout(TypedDict):
    """A `CandidateNet`'s `RowSet`s as plain tuples, and whether its rows attend to each other."""

    rows: list[tuple[Any, ...]]
    attention: bool


def row_sets(layout: RowsLayout) -> list[RowSet]:
    """The sets in a `CandidateNet`'s layout."""
    return [RowSet(tuple(Table(*t) for t in tables), *rest) for tables, *rest in layout["rows"]]


def find_rows(
    inputs: Inputs, branches: Sequence[int], named: Sequence[Key] = (), *, sure: bool = False
) -> list[RowSet]:
    """The sets of rows that the actions choose from: among `named`, if there are any.

    With `sure`, only those that are unlikely to be a coincidence of sizes.
    """
    free = {key: spec for key, spec in inputs.items() if spec.ndim and key in (named or inputs)}
    unclaimed = dict(enumerate(branches))
    found: list[RowSet] = []
    while votes := _votes(free, branches, unclaimed, sure):
        count = max(votes, key=lambda n: (votes[n], n in branches))
        chosen = [at for at, size in unclaimed.items() if _chooses(size, count, sure)]
        # A branch that matches another table exactly is that table's.
        own = [at for at in chosen if branches[at] == count or branches[at] not in votes]
        chosen = own or chosen
        if repeats(branches, count) and not found:
            chosen = []
        gaps = [gap for gap in (*(branches[at] - count for at in chosen), -1) if gap]
        gaps = [gap for gap in gaps if count + gap not in votes or len(unclaimed) == len(chosen)]
        tables = [table for key, spec in free.items() for table in _table(key, spec, count, gaps)]
        taken = {table.key for table in tables}
        if not sure or _is_convincing(tables, inputs, count, [branches[at] for at in chosen]):
            used = taken.union(*(each.keys for each in found))
            indices = [k for k, spec in inputs.items() if k not in used and _points(spec, count)]
            found.append(RowSet(tuple(tables), tuple(indices), tuple(chosen)))
            unclaimed = {at: n for at, n in unclaimed.items() if chosen and at not in chosen}
        used = taken.union(*(each.keys for each in found))
        free = {key: spec for key, spec in free.items() if key not in used}
    return found


def _votes(
    free: Inputs, branches: Sequence[int], unclaimed: Mapping[int, int], sure: bool
) -> Counter[int]:
    """For each possible number of rows, how many observed values it would explain."""
    votes: Counter[int] = Counter()
    for spec in free.values() if unclaimed else ():
        lengths = [int(spec.shape[axis]) for axis in _axes(spec)]
        # Rows come first by custom, so [6, 7] with 7 actions is 6 rows and a no-op.
        close = [n for n in lengths if {n, n + 1} & {*unclaimed.values()}]
        close += [n for n in lengths if repeats(branches, n) and len(unclaimed) == len(branches)]
        loose = [n for n in lengths[:1] if any(_chooses(b, n, sure) for b in unclaimed.values())]
        candidates = close + loose if spec.ndim > 1 else close
        fitting = [n for n in candidates if n >= (_FEWEST_ROWS if sure else 2)]
        if fitting:
            votes[fitting[0]] += math.prod(spec.shape)
    return votes


def _axes(spec: specs.TensorSpec) -> range:
    return range(2 if spec.ndim == 2 else 1)


def _chooses(size: int, count: int, sure: bool) -> bool:
    """Whether a branch of this size may be these rows and a few extra actions."""
    return 0 <= size - count <= (min(_MOST_EXTRA_ACTIONS, count // 2) if sure else 2 * count)


def repeats(branches: Sequence[int], count: int) -> bool:
    """Whether these are the same few branches, once for each row."""
    if count < _FEWEST_ROWS:
        return False
    own = list(branches[: len(branches) // count])
    return bool(own) and own * count == list(branches)


def _table(key: Key, spec: specs.TensorSpec, count: int, gaps: list[int]) -> list[Table]:
    """The observation as a table of this many rows, if it can be one."""
    sizes = set(category_sizes(spec))
    # Categories that number the rows would differ on more rows, so they count as numbers.
    coded = max(sizes) if len(sizes) == 1 and not sizes & {1, 2, count, count + 1} else 0
    exact = [Table(key, axis, 0, coded) for axis in _axes(spec) if spec.shape[axis] == count]
    near = [Table(key, 0, gap, coded) for gap in gaps if spec.shape[0] == count + gap]
    # With few rows, a small vector of context would often pass for a column with a gap.
    if count <= _FEW and not is_flag(spec):
        near = []
    return (exact + near)[:1]


def _is_convincing(tables: list[Table], inputs: Inputs, count: int, sizes: list[int]) -> bool:
    """Small sizes often agree by chance. `sizes` are those of the branches that choose a row."""
    exact = [(table, inputs[table.key]) for table in tables if not table.gap]
    wide = [(table, spec) for table, spec in exact if math.prod(spec.shape) > count]
    if len(exact) == 1 and tuple(exact[0][1].shape) == (count, count):
        return count > _FEW and bool(sizes)  # Otherwise it is more likely a small board.
    if count < _FEW:
        return any(not table.axis for table, _ in wide) and count in (sizes or [count])
    # A lone vector may be anything, and flags may be a copy of the mask.
    return bool(wide) or (len(exact) > 1 and not all(is_flag(spec) for _, spec in exact))


def is_flag(spec: specs.TensorSpec) -> bool:
    """Whether an observation holds only 0 and 1."""
    return spec.dtype == torch.bool or isinstance(spec, specs.Binary) or value_range(spec) == (0, 1)


def value_range(spec: specs.TensorSpec) -> tuple[int, int] | None:
    """The lowest and the highest value of an observation of whole numbers, if they are known."""
    if spec.dtype == torch.bool or isinstance(spec, specs.Binary | specs.OneHot):
        return 0, 1
    if sizes := category_sizes(spec):
        return 0, max(sizes) - 1
    if isinstance(spec, specs.Bounded) and not spec.dtype.is_floating_point:
        return int(spec.low.min()), int(spec.high.max())
    return None


def _points(spec: specs.TensorSpec, count: int) -> bool:
    """Whether an observation's values are the rows' numbers, perhaps with one for "none"."""
    ranges = (0, count - 1), (0, count), (-1, count - 1)
    is_small = count >= _FEWEST_ROWS and math.prod(spec.shape) <= _MOST_INDICES
    return is_small and value_range(spec) in ranges
