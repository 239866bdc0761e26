"""Finds one entry of a tensordict in a simulator's observation, and reads it as an array."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torchrl import data as specs

from torchspecs.errors import SpecError
from torchspecs.kernels.branch_arrays import all_true, any_true
from torchspecs.networks.inputs import category_sizes, same_layout
from torchspecs.observations.history import Stacking

Shape = tuple[int, ...]


def find(value: Any, path: Sequence[str]) -> Any:
    """What is at `path` in dicts and tuples, or in each of a list of those; None if nothing is."""
    for depth, step in enumerate(path):
        if isinstance(value, Mapping):
            found = value.get(step, None)
            if found is None and isinstance(value, dict):
                found = next((item for name, item in value.items() if str(name) == step), None)
            value = found
        elif isinstance(value, tuple) and step.isdigit():
            value = value[int(step)] if int(step) < len(value) else None
        elif is_list_of_records(value):
            rows = [find(row, path[depth:]) for row in value]
            return None if any(row is None for row in rows) else rows
        elif step.isdigit() and (isinstance(value, list) or getattr(value, "ndim", 0) == 1):
            value = value[int(step)] if int(step) < len(value) else None
        else:
            return None
    return value


def is_list_of_records(value: Any) -> bool:
    """Whether this is a batch that was not stacked: one dict or tuple per row."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(row, Mapping | tuple) for row in value)


def as_numbers(value: Any, name: str) -> ndarray:
    """An array of numbers or bools, which may share `value`'s memory."""
    try:
        array = value if type(value) is ndarray else np.asarray(_without_tensors(value))
        array = np.array(array.tolist()) if array.dtype == object else array
    except (TypeError, ValueError):
        array = None
    if array is None or array.dtype.kind not in "biuf":
        has_info = isinstance(value, tuple) and len(value) > 1 and isinstance(value[-1], Mapping)
        advice = " This looks like all that reset(), step() or last() gave: pass its first item."
        raise SpecError(
            f"the observation {name!r} is {value!r:.80}; expected numbers, in rows of equal"
            f" length.{advice * has_info}"
        )
    return array


def _without_tensors(value: Any) -> Any:
    if isinstance(value, Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        return [_without_tensors(item) for item in value]
    return value


def leading_axes(found: Shape, shape: Shape, name: str) -> Shape:
    """The axes of a batch, in front of one observation's `shape`."""
    depth = len(found) - len(shape)
    if depth >= 0 and found[depth:] == shape:
        return found[:depth]
    if same_layout(found, shape):  # As the adapters allow.
        return ()
    swapped = depth >= 0 and sorted(found[depth:]) == sorted(shape)
    advice = "Its axes look swapped." if swapped else "Pass it as the env gave it in training."
    raise SpecError(
        f"the observation {name!r} has shape {list(found)}; expected {list(shape)}, after any"
        f" batch axes. {advice}"
    )


class Entry:
    """Reads one observation.

    Args:
        name: For messages.
        spec: One agent's.
        start: The simulator's value for category 0.
        stacking: If `spec` is that of a stack, of which one step is read.
    """

    def __init__(
        self, name: str, spec: specs.TensorSpec, start: Any = None, stacking: Stacking | None = None
    ) -> None:
        self.name, self.spec, self.stacking = name, spec, stacking or Stacking()
        spec = spec[0] if stacking else spec
        self.shape = tuple(spec.shape)
        self._start = None if start is None else np.array(start)
        known = torch.float32 if spec.dtype == torch.bfloat16 else spec.dtype
        self._dtype = torch.empty(0, dtype=known).numpy().dtype
        sizes = category_sizes(spec)
        self._sizes = np.array(sizes, np.uint64).reshape(self.shape) if sizes else None
        self._is_one_hot = type(spec) is specs.OneHot

    def read(self, value: Any, *, finite: bool) -> tuple[ndarray, Shape]:
        """A new `[rows, *shape]` array, and the axes that make up its rows.

        With `finite`, a NaN is an error.
        """
        given = as_numbers(value, self.name)
        if self._is_one_hot and (given.shape[-1:] != self.shape[-1:] or given.max(initial=0) > 1):
            self._check_range(given, self.shape[-1], 0)
            given = given[..., None] == np.arange(self.shape[-1])
        leading = leading_axes(given.shape, self.shape, self.name)
        given = given.reshape(math.prod(leading), *self.shape)
        if finite and given.dtype.kind == "f" and any_true(np.isnan(given)):
            raise SpecError(
                f"the observation {self.name!r} holds NaN; expected numbers. Look for a division by"
                " zero or a missing reading in the simulator."
            )
        array = given.copy() if given.dtype == self._dtype else self._cast(given)
        if self._sizes is not None:
            array = array if self._start is None else array - self._start
            # Read as unsigned, a negative value is past the end too.
            if not all_true(array.astype(np.uint64) < self._sizes):
                self._check_range(given, self._sizes, 0 if self._start is None else self._start)
        return array, leading

    @np.errstate(all="ignore")
    def _cast(self, given: ndarray) -> ndarray:
        array = given.astype(self._dtype, order="C")
        if self._dtype.kind != "f" and any_true(changed := array != given):
            scaled = self._dtype == np.uint8 and given.dtype.kind == "f" and given.max() <= 1
            raise SpecError(
                f"the observation {self.name!r} holds {given[changed][0]}, which is no"
                f" {self._dtype}. Pass it as the env gave it in training"
                f"{': for pixels in 0..1, multiply by 255 and round' if scaled else ''}."
            )
        return array

    def _check_range(self, given: ndarray, sizes: Any, start: Any) -> None:
        values, sizes, start = np.broadcast_arrays(given, np.asarray(sizes, np.int64), start)
        outside = (values < start) | (values >= start + sizes) | (values % 1 != 0)
        if outside.any():
            value, size, low = (each[outside][0] for each in (values, sizes, start))
            raise SpecError(
                f"the observation {self.name!r} holds {value}; expected a whole number from {low}"
                f" to {low + size - 1}, as in the env that the policy was built for."
            )
