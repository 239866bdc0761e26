"""The layouts in which simulators write one agent's mask. Each is read into an array of bools."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from torch import Tensor, bfloat16

from torchspecs.spec.parts import ActionPart

Parts = Sequence[ActionPart]


class MisfitError(Exception):
    """A value is not in the layout that it was read in."""


def numbers(value: object) -> np.ndarray | None:
    """`value` as an array of numbers or bools; None if it is ragged, or holds anything else."""
    if isinstance(value, Tensor):
        return (value.float() if value.dtype == bfloat16 else value).numpy(force=True)
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    return array if array.dtype.kind in "biuf" else None


def bools(value: object) -> np.ndarray:
    """Read bools, or 0 and 1."""
    array = numbers(value)
    if array is None:
        raise MisfitError
    allowed = array.astype(bool)
    if not (allowed == array).all():
        raise MisfitError
    return allowed


def branches_of(parts: Parts) -> tuple[int, ...]:
    """The size of each discrete branch."""
    return tuple(size for part in parts for size in part.branches)


def reshaped(value: object, parts: Parts, inverted: bool) -> np.ndarray:
    """Any array with one entry per action, in row-major order."""
    mask = bools(value)
    if mask.size != sum(branches_of(parts)):
        raise MisfitError
    return mask.ravel() ^ inverted


def _in_rows(value: object, parts: Parts, inverted: bool) -> np.ndarray:
    """`reshaped`, where there is no doubt about the order: a board, or rows of whole branches."""
    mask = reshaped(value, parts, inverted)
    branches = branches_of(parts)
    shape = [size for size in bools(value).shape if size > 1]
    ends = {*accumulate(branches)}
    rows = (math.prod(shape[axis:]) for axis in range(1, len(shape)))
    aligned = (ends.issuperset(range(row, len(mask), row)) for row in rows)
    if len(branches) == 1 or len(shape) < 2 or any(aligned):
        return mask
    raise MisfitError


def nested(
    value: object,
    parts: Parts,
    inverted: bool,
    bits: Callable[[np.ndarray, bool], list[np.ndarray]] | None = None,
) -> np.ndarray:
    """Masks in the dicts and tuples of the space itself, where None allows everything.

    `bits` reads an array with one entry per switch of a `MultiBinary`.
    """

    def of_part(given: object, part: ActionPart) -> np.ndarray:
        array = numbers(given)
        if array is None:
            return _by_branch(given, part, partial(_of_branch, inverted=inverted))
        if bits and part.form == "binary" and array.shape == part.shape:
            return np.stack(bits(array.ravel(), inverted), -1).ravel()
        return _in_rows(array, [part], inverted)

    if parts[0].path and not bits and numbers(value) is not None:
        return _in_rows(value, parts, inverted)
    return np.concatenate(list(_by_part(value, parts, 0, of_part)))


def _of_branch(value: object, size: int, start: int, inverted: bool) -> np.ndarray:
    mask = bools(value)
    if mask.shape != (size,):
        raise MisfitError
    return mask ^ inverted


def _may_be_set(array: np.ndarray, inverted: bool) -> list[np.ndarray]:
    return [np.ones(len(array), bool), bools(array) ^ inverted]


def _off_on_or_free(array: np.ndarray, inverted: bool) -> list[np.ndarray]:
    if not np.isin(array, (0, 1, 2)).all():
        raise MisfitError
    return [array != 1, array != 0]


may_be_set = partial(nested, bits=_may_be_set)
off_on_or_free = partial(nested, bits=_off_on_or_free)


def indices(
    value: object, parts: Parts, inverted: bool, padded: bool = False, strict: bool = False
) -> np.ndarray:
    """For each branch, a collection of actions as the simulator numbers them.

    With `strict`, a 0 or a 1 for every action is not taken for a list that repeats those two.
    """

    def of_branch(given: object, size: int, start: int) -> np.ndarray:
        chosen = whole_numbers(given)
        if chosen.ndim != 1:
            raise MisfitError
        if strict and len(chosen) == size and _is_zeros_and_ones(chosen):
            raise MisfitError
        return _marked((size,), chosen[chosen != -1] if padded and start > -1 else chosen, start)

    def of_part(given: object, part: ActionPart) -> np.ndarray:
        return _by_branch(given, part, lambda *branch: of_branch(*branch) ^ inverted)

    if len(branches_of(parts)) == 1:  # It need not be nested like the space.
        (part,) = (part for part in parts if part.branches)
        with suppress(MisfitError):
            return of_branch(value, part.branches[0], (part.start or [0])[0]) ^ inverted
    return np.concatenate(list(_by_part(value, parts, 0, of_part)))


def _is_zeros_and_ones(chosen: np.ndarray) -> bool:
    """Whether a list with an entry for every action is a mask, as it repeats 0 or 1."""
    distinct = set(chosen.tolist())
    return distinct <= {0, 1} and len(distinct) < len(chosen)


padded_indices = partial(indices, padded=True)


def table(value: object, parts: Parts, inverted: bool) -> np.ndarray:
    """A joint mask, with one axis per branch."""
    joint = bools(value)
    if joint.shape != branches_of(parts) or joint.ndim < 2:
        raise MisfitError
    return joint ^ inverted


def flat_table(value: object, parts: Parts, inverted: bool) -> np.ndarray:
    """A joint mask in row-major order."""
    branches = branches_of(parts)
    joint = bools(value)
    if joint.shape != (math.prod(branches),):
        raise MisfitError
    return joint.reshape(branches) ^ inverted


def combinations(value: object, parts: Parts, inverted: bool) -> np.ndarray:
    """A collection of whole actions, such as `(row, column)` pairs, as a joint mask."""
    chosen = whole_numbers(value)
    branches = branches_of(parts)
    if len(branches) < 2 or (chosen.size and chosen.shape[1:] != (len(branches),)):
        raise MisfitError
    starts = [start for part in parts for start in part.start or [0] * len(part.branches)]
    return _marked(branches, chosen, starts) ^ inverted


def whole_numbers(value: object) -> np.ndarray:
    """Read a collection of integers. Of a dict, its keys, unless its values may be the mask."""
    if isinstance(value, Mapping) and value:
        flags = numbers(list(value.values()))
        if flags is not None and flags.dtype == bool and flags.ndim == 1:
            value = [key for key, allowed in value.items() if allowed]
        elif any(map(_may_be_a_mask, value.values())):
            raise MisfitError
    if isinstance(value, Collection) and not hasattr(value, "shape"):
        value = list(value)
    array = numbers(value)
    if array is None or not array.ndim or (array.size and array.dtype == bool):
        raise MisfitError
    if array.dtype.kind == "f" and not (np.isfinite(array) & (array == array.round())).all():
        raise MisfitError
    return array.astype(np.int64)


def _may_be_a_mask(value: object) -> bool:
    array = numbers(value)
    return array is not None and (array.ndim > 0 or array.item() in (0, 1))


def _marked(shape: tuple[int, ...], chosen: np.ndarray, starts: int | list[int]) -> np.ndarray:
    positions = chosen.reshape(-1, len(shape)) - starts
    if ((positions < 0) | (positions >= shape)).any():
        raise MisfitError
    mask = np.zeros(shape, bool)
    mask[tuple(positions.T)] = True
    return mask


def _by_part(
    value: object, parts: Parts, depth: int, read: Callable[[object, ActionPart], np.ndarray]
) -> Iterator[np.ndarray]:
    """Follow the dicts and tuples of the space down to each of its discrete parts."""
    size = sum(branches_of(parts))
    if value is None or not size:
        yield np.ones(size, bool)
        return
    if len(parts[0].path) == depth:
        yield read(value, parts[0])
        return
    children: dict[str | int, list[ActionPart]] = {}
    for part in parts:
        children.setdefault(part.path[depth], []).append(part)
    given = value if isinstance(value, Mapping) else dict(enumerate(_items(value)))
    needed = {name for name, some in children.items() if branches_of(some)}
    if not needed <= given.keys() <= children.keys():
        raise MisfitError
    for name, some in children.items():
        yield from _by_part(given.get(name), some, depth + 1, read)


def _by_branch(
    value: object, part: ActionPart, read: Callable[[object, int, int], np.ndarray]
) -> np.ndarray:
    """Follow tuples that are nested like the part's shape down to each of its branches."""
    items = [value]
    for length in part.shape:
        rows = [[None] * length if item is None else _items(item) for item in items]
        if any(len(row) != length for row in rows):
            raise MisfitError
        items = [item for row in rows for item in row]
    triples = zip(items, part.branches, part.start or [0] * part.size, strict=True)
    masks = [np.ones(n, bool) if one is None else read(one, n, start) for one, n, start in triples]
    return np.concatenate(masks)


def _items(value: Any) -> Sequence[Any]:
    if not (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0):
        raise MisfitError
    return value
