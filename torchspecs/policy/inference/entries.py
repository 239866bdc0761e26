"""Reads one entry of an observation, in whichever container and batch the caller has it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from numpy import ndarray
from numpy.typing import ArrayLike
from torch import Tensor
from torchrl.data import OneHot, TensorSpec, Unbounded

from torchspecs.envs.codecs import LeafCodec, Shape, leading_axes
from torchspecs.errors import SpecError
from torchspecs.kernels.branch_arrays import all_true, any_true
from torchspecs.masks.layouts import numbers
from torchspecs.networks.inputs import as_dtype, category_sizes
from torchspecs.observations.feed import Feed
from torchspecs.observations.image_layout import ImageLayout, layout_of

_ADVICE = "Pass it as the env gave it in training"


class Entry:
    """The adapters' codec, and the checks that they have no time for.

    Args:
        name: For messages.
        spec: One agent's, for one step.
        start: The simulator's value for category 0.
    """

    def __init__(self, name: str, spec: TensorSpec, start: ArrayLike | None = None) -> None:
        self.name = name
        self.spec = spec
        self._codec = LeafCodec(name, spec, start, _ADVICE)
        self._start = np.asarray(0 if start is None else start)
        self._is_one_hot = type(spec) is OneHot
        sizes = category_sizes(spec)
        self._sizes = np.array(sizes, np.uint64).reshape(spec.shape) if sizes else None
        # A `Discrete` entry's values, which can be checked without an array.
        self._plain_categories = range(0)
        if sizes and not spec.shape and spec.dtype == torch.int64:
            self._plain_categories = range(int(self._start), int(self._start) + sizes[0])

    def read(self, value: object, *, refuse_nan: bool) -> tuple[Tensor, Shape]:
        """A new `[rows, *shape]` tensor, and the axes that make up its rows."""
        shape = self._codec.shape
        if type(value) is int and value in self._plain_categories:
            number = value - self._plain_categories.start
            return torch.from_numpy(np.array([number], np.int64)), ()
        given = _as_numbers(value, self.name)
        if self._is_one_hot and (given.shape[-1:] != shape[-1:] or given.max(initial=0) > 1):
            self._check_range(given, shape[-1])
            given = given[..., None] == np.arange(shape[-1])
        leading = leading_axes(given.shape, shape, self.name, _ADVICE)
        given = given.reshape(math.prod(leading), *shape)
        if refuse_nan and given.dtype.kind == "f" and any_true(np.isnan(given)):
            raise SpecError(
                f"the observation {self.name!r} holds NaN; expected numbers. Look for a division by"
                " zero or a missing reading in the simulator."
            )
        array = self._codec.read(given, len(given))
        # Read as unsigned, a negative value is past the end too.
        if self._sizes is not None and not all_true(array.astype(np.uint64) < self._sizes):
            self._check_range(given, self._sizes)
        return as_dtype(torch.from_numpy(array), self.spec.dtype), leading

    def _check_range(self, given: ndarray, sizes: ArrayLike) -> None:
        values, counts, lows = np.broadcast_arrays(given, np.asarray(sizes, np.int64), self._start)
        outside = (values < lows) | (values >= lows + counts) | (values % 1 != 0)
        if outside.any():
            low = lows[outside][0]
            high = low + counts[outside][0] - 1
            raise SpecError(
                f"the observation {self.name!r} holds {values[outside][0]}; expected a whole number"
                f" from {low} to {high}, as in the env that the policy was built for."
            )


class ImageEntry:
    """An image that `select_observations` chose. Its `Feed` makes the frames."""

    def __init__(self, name: str, feed: Feed, *, is_rendered: bool) -> None:
        self.name = name
        self.spec = feed.spec
        self.is_rendered = is_rendered
        self._feed = feed

    def read(self, value: object, *, refuse_nan: bool) -> tuple[Tensor, Shape]:
        """New `[rows, C, H, W]` frames, and the axes that make up the rows. NaN always raises."""
        given = _as_numbers(value, self.name)
        layout = self._feed.layout or self._layout_of(given)
        leading = leading_axes(given.shape, layout.shape, self.name, _ADVICE)
        # A feed takes bytes as 0 to 255, whatever the bounds of their space.
        needs_scaling = given.dtype == np.uint8 and (layout.low, layout.high) != (0, 255)
        images = np.array(given, np.float32 if needs_scaling else None, order="C")
        images = images.reshape(math.prod(leading), *layout.shape)
        feed = dataclasses.replace(self._feed, layout=layout)
        return feed.frames(torch.from_numpy(images)), leading

    def _layout_of(self, given: ndarray) -> ImageLayout:
        """For an image that is rendered, or whose layout was not stored."""
        shape = given.shape[-3:]
        layout = layout_of(Unbounded(shape)) if len(shape) > 1 else None
        if layout and given.dtype == np.uint8 and layout.colours in (1, 3, 4):
            ends_in_colours = self.is_rendered and len(shape) == 3 and shape[-1] in (1, 3, 4)
            return ImageLayout(shape, ends_in_colours or layout.channels_last, 0.0, 255.0)
        source = "what env.render() returns" if self.is_rendered else "an image"
        raise SpecError(
            f"the observation {self.name!r} is {given.dtype} of shape {list(given.shape)}; expected"
            f" {source}: uint8, of shape [H, W] or [H, W, 3]."
        )


def find(value: Any, path: Sequence[str]) -> object:
    """What is at `path` in dicts and tuples, or in each of a list of those; None if nothing is."""
    if not path:
        return value
    step = path[0]
    if isinstance(value, dict | Mapping):
        found = value.get(step, None)
        if found is None and isinstance(value, dict):
            found = next((item for name, item in value.items() if str(name) == step), None)
        return find(found, path[1:]) if len(path) > 1 else found
    is_item = isinstance(value, tuple) and step.isdigit()
    if not is_item and is_list_of_records(value):
        rows = [find(row, path) for row in value]
        return None if any(row is None for row in rows) else rows
    has_items = isinstance(value, tuple | list) or getattr(value, "ndim", 0) == 1
    if has_items and step.isdigit() and int(step) < len(value):
        return find(value[int(step)], path[1:])
    return None


def is_list_of_records(value: object) -> TypeGuard[Sequence[object]]:
    """Whether this is a batch that was not stacked: one dict or tuple per row."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(row, Mapping | tuple) for row in value)


def _as_numbers(value: object, name: str) -> ndarray:
    if type(value) is ndarray and value.dtype.kind in "biuf":
        return value
    array = numbers(_without_tensors(value))
    if array is not None:
        return array
    advice = ""
    if isinstance(value, tuple) and len(value) > 1 and isinstance(value[-1], Mapping):
        advice = " This looks like all that reset(), step() or last() gave: pass its first item."
    raise SpecError(
        f"the observation {name!r} is {value!r:.80}; expected numbers, in rows of equal"
        f" length.{advice}"
    )


def _without_tensors(value: object) -> object:
    """NumPy cannot stack tensors that have gradients or are on a GPU."""
    if isinstance(value, Tensor):
        return numbers(value)
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        return [_without_tensors(item) for item in value]
    return value
