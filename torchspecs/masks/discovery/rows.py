"""Splits a mask that is given for a whole batch into one per env or agent, and back."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from torchspecs.errors import MaskShapeError
from torchspecs.masks.constraints import Constraints
from torchspecs.masks.forms import RawMasks, marginals
from torchspecs.masks.layouts import numbers
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import Group


def rows_of(value: object, leading: tuple[int, ...], source: object) -> RawMasks:
    """`prod(leading)` masks. A dict or a tuple holds parts of the action, and a list holds rows."""
    count = math.prod(leading)
    if not leading or value is None:
        return [value] * count
    if isinstance(value, Mapping):
        columns = {name: rows_of(item, leading, source) for name, item in value.items()}
        return [{name: rows[row] for name, rows in columns.items()} for row in range(count)]
    if isinstance(value, tuple) and all(item is None or hasattr(item, "shape") for item in value):
        return list(zip(*(rows_of(item, leading, source) for item in value), strict=True))
    array = numbers(value)
    if array is not None and array.ndim > len(leading) and array.shape[: len(leading)] == leading:
        return array.reshape(count, *array.shape[len(leading) :])
    if array is None and isinstance(value, list) and len(value) == leading[0]:
        return [row for item in value for row in rows_of(item, leading[1:], source)]
    if count == 1:
        return [value]
    found = f"{value!r:.60}" if array is None else f"shape {list(array.shape)}"
    raise MaskShapeError(
        f"the env's {source} has {found}; expected one mask for each env and agent, with the"
        f" leading axes {list(leading)}."
    )


def first_row(value: object, leading: tuple[int, ...]) -> object:
    """The first of `rows_of`."""
    return rows_of(value, leading, "mask")[0]


def as_constraints(allowed: np.ndarray, group: Group, state: Batch) -> Constraints:
    """A reader's `[rows, ...]` masks or joint masks, in the shape and on the device of `state`."""
    leading = group.leading_shape(state)
    device = state.device
    arrays = (marginals(allowed), allowed) if allowed.ndim > 2 else (allowed,)
    tensors = [torch.from_numpy(array.reshape(leading + array.shape[1:])) for array in arrays]
    return Constraints(*(tensor.to(device) for tensor in tensors))
