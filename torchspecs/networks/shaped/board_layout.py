"""Finds, from the specs alone, the observations that are a board, and its part in the actions."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypedDict

from torchrl.data import TensorSpec

from torchspecs.networks.shaped.row_layout import Inputs, repeats
from torchspecs.spec.batch import Key

_MOST_EXTRA_ACTIONS = 3


class BoardLayout(TypedDict):
    """A board's height and width, and the channel axis of each observation of that size."""

    size: tuple[int, int]
    boards: list[tuple[Key, int | None]]


class Plane(NamedTuple):
    """One reading of a shape as a board. `channel_axis` is None for `[H, W]`."""

    height: int
    width: int
    channel_axis: int | None


class Head(NamedTuple):
    """A branch that chooses a "cell", a "column" or a "row", with `each` actions per place."""

    branch: int
    place: str
    each: int = 1
    extra: int = 0


def planes(spec: TensorSpec) -> Iterator[Plane]:
    """The ways to read a spec as a board, the likelier one first."""
    shape = tuple(spec.shape)
    found = [Plane(shape[0], shape[1], None)] if len(shape) == 2 else []
    if len(shape) == 3:
        first, middle, last = shape
        found = [Plane(first, middle, 2), Plane(middle, last, 0)]
        if first != middle and (middle == last or first < last):
            found.reverse()
    return (plane for plane in found if min(plane[:2]) > 1)


def has_own_branches(height: int, width: int, branches: Sequence[int]) -> bool:
    """Whether every cell has the same few branches."""
    return repeats(branches, height * width)


def heads(height: int, width: int, branches: Sequence[int]) -> list[Head]:
    """The branches that choose a place on a board of this size."""
    if has_own_branches(height, width, branches):
        return []
    cells = height * width
    found = []
    # On a square board, two branches of its size are a row and a column, and one is a column.
    is_pair = height == width and list(branches).count(width) > 1
    for at, size in enumerate(branches):
        each, extra = divmod(size, cells)
        if each and extra <= min(_MOST_EXTRA_ACTIONS, cells // 4):
            found.append(Head(at, "cell", each, extra))
        elif size == width and not (is_pair and size not in branches[:at]):
            found.append(Head(at, "column"))
        elif size == height:
            found.append(Head(at, "row"))
    return found


def chooses_cells(height: int, width: int, branches: Sequence[int]) -> bool:
    """Whether some action is per cell, which is hardly a coincidence."""
    by_cell = any(head.place == "cell" for head in heads(height, width, branches))
    return by_cell or has_own_branches(height, width, branches)


def find_board(inputs: Inputs, branches: Sequence[int]) -> BoardLayout | None:
    """The likeliest board among these observations."""
    readings = [(spec, plane) for spec in inputs.values() for plane in planes(spec)]

    def evidence(reading: tuple[TensorSpec, Plane]) -> tuple[bool, int, bool]:
        size = reading[1][:2]
        alike = {id(spec): spec.shape.numel() for spec, plane in readings if plane[:2] == size}
        return chooses_cells(*size, branches), sum(alike.values()), list(branches) == [size[1]]

    if not readings:
        return None
    height, width, _ = max(readings, key=evidence)[1]
    axes = {
        key: [plane.channel_axis for plane in planes(spec) if plane[:2] == (height, width)]
        for key, spec in inputs.items()
    }
    boards = [(key, found[0]) for key, found in axes.items() if found]
    return {"size": (height, width), "boards": boards}
