"""Recipes that fill, move and pick entries."""

from functools import partial

import numpy as np
import torch
from numpy import ndarray

from torchspecs._compat.torch_calls import TO_COPY, Operator
from torchspecs.kernels.steps.base import MANY, Recipe, Step, assignment, into

aten = torch.ops.aten
_MANY_BRANCHES = 1024
_FEW_CHANNELS = 4


def copy(out: ndarray, value: ndarray, **_: object) -> list[Step] | None:
    """The value in the dtype and the layout of `out`."""
    if not np.can_cast(value.dtype, out.dtype, "same_kind"):
        return None
    are_images = out.ndim == 4 and out.size >= MANY and out.shape[1] <= _FEW_CHANNELS
    if are_images and value.flags.c_contiguous and out.strides[1] == out.itemsize:
        # As the channels are moved last, NumPy would start a loop for each pixel.
        return list(map(assignment, out.swapaxes(0, 1), value.swapaxes(0, 1)))
    return [assignment(out, value)]


def _zeros(out: ndarray, *_: object, **__: object) -> list[Step]:
    return [partial(out.fill, 0)]


def _uniform(out: ndarray, *_: object, **__: object) -> list[Step]:
    return [torch.from_numpy(out).uniform_]


def _where(out: ndarray, flags: ndarray, yes: ndarray, no: ndarray) -> list[Step] | None:
    """Many values are picked by their bits, as `no + flags * (yes - no)`, with no branch."""
    if not (yes.dtype == no.dtype == out.dtype and flags.dtype.kind == "b"):
        return None
    if out.size < _MANY_BRANCHES:
        return [assignment(out, no), partial(np.copyto, out, yes, "no", flags)]
    bits, yes, no = (each.view(f"i{out.itemsize}") for each in (out, yes, no))
    return [
        partial(np.subtract, yes, no, bits),
        partial(np.multiply, bits, flags, bits),
        partial(np.add, bits, no, bits),
    ]


def _masked_fill(out: ndarray, value: ndarray, flags: ndarray, fill: float) -> list[Step] | None:
    return _where(out, flags, np.asarray(fill, out.dtype), value)


def _fill_where(out: ndarray, _: ndarray, flags: ndarray, fill: float) -> list[Step]:
    return [partial(np.copyto, out, np.asarray(fill, out.dtype), "no", flags)]


def _concatenated(out: ndarray, parts: list[ndarray], axis: int = 0) -> list[Step] | None:
    if any(part.dtype != out.dtype or part.ndim != out.ndim for part in parts):
        return None
    return [partial(np.concatenate, parts, axis, out)]


def _stacked(out: ndarray, parts: list[ndarray], axis: int = 0) -> list[Step] | None:
    if out.size >= MANY:
        return into(torch.stack)(out, parts, axis)
    return _concatenated(out, [np.expand_dims(part, axis) for part in parts], axis)


def _sliced_gradient(
    out: ndarray, gradient: ndarray, shape: list[int], axis: int, start: int, end: int, step: int
) -> list[Step]:
    part = np.moveaxis(np.moveaxis(out, axis, 0)[start:end:step], 0, axis)
    return [partial(out.fill, 0), assignment(part, gradient)]


def _selected_gradient(
    out: ndarray, gradient: ndarray, shape: list[int], axis: int, index: int
) -> list[Step]:
    selected = np.moveaxis(out, axis, 0)[index, ...]
    return [partial(out.fill, 0), assignment(selected, gradient)]


COPIES: dict[Operator, Recipe] = {
    aten.clone.default: copy,
    TO_COPY.default: copy,
    aten.zeros.default: _zeros,
    aten.new_zeros.default: _zeros,
    aten.rand.default: _uniform,
    aten.rand_like.default: _uniform,
    aten.where.self: _where,
    aten.masked_fill.Scalar: _masked_fill,
    aten.masked_fill_.Scalar: _fill_where,
    aten.cat.default: _concatenated,
    aten.stack.default: _stacked,
    aten.slice_backward.default: _sliced_gradient,
    aten.select_backward.default: _selected_gradient,
    aten.index_select.default: into(torch.index_select),
    aten.gather.default: into(torch.gather),
    aten.scatter.value: into(torch.scatter),
    aten.scatter_add.default: into(torch.scatter_add),
    aten.nan_to_num.default: into(torch.nan_to_num),
}
