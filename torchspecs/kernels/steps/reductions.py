"""Recipes that reduce an axis.

Either library starts a loop per row, which costs as much as dozens of entries do. These avoid it.
"""

from functools import partial

import numpy as np
import torch
from numpy import ndarray

from torchspecs._compat.torch_calls import (
    LOG_SOFTMAX,
    LOG_SOFTMAX_BACKWARD,
    SOFTMAX,
    SOFTMAX_BACKWARD,
    Operator,
)
from torchspecs.kernels.steps.base import MANY, Recipe, Step, assignment, into
from torchspecs.kernels.steps.copies import copy

aten = torch.ops.aten
# Rows below this length do not fill a vector register.
_SHORT = 16
_MANY_ROWS = 128
# A product with ones sums longer rows less exactly than a reduction does.
_LONGEST_SUMMED = 4096
# Up to this many entries, NumPy multiplies a matrix by a vector on one thread.
_MAX_NUMPY_MATRIX = 2**13


def _sum(
    out: ndarray,
    value: ndarray,
    axes: list[int] | None = None,
    keepdim: bool = False,
    **options: object,
) -> list[Step] | None:
    if options or value.dtype != out.dtype:
        return None
    if not value.ndim:
        return copy(out, value)
    over = tuple(axis % value.ndim for axis in axes or range(value.ndim))
    is_dense = value.flags.c_contiguous and out.flags.c_contiguous
    if is_dense and value.dtype.kind == "f" and 0 < value.size <= _LONGEST_SUMMED * out.size:
        kept = [axis for axis in range(value.ndim) if axis not in over]
        if kept == list(range(len(kept))):
            return _row_sums(out, value.reshape(out.size, -1))
        if kept == list(range(len(over), value.ndim)):
            return _row_sums(out, value.reshape(-1, out.size).T)
    if _has_short_rows(value, over[0]) and len(over) == 1:
        return [partial(np.einsum, "...i->...", value, out=out[..., 0] if keepdim else out)]
    if value.size < MANY:
        return [partial(np.add.reduce, value, over, None, out, keepdim)]
    return into(torch.sum)(out, value, over, keepdim)


def _row_sums(out: ndarray, rows: ndarray) -> list[Step]:
    # In torch's aligned memory, as the rounding of a product may depend on the alignment.
    ones = torch.from_numpy(rows).new_ones(rows.shape[1]).numpy()
    if rows.size > _MAX_NUMPY_MATRIX:
        return into(torch.mv)(out.reshape(-1), rows, ones)
    return [partial(rows.dot, ones, out.reshape(-1))]


def _mean(
    out: ndarray,
    value: ndarray,
    axes: list[int] | None = None,
    keepdim: bool = False,
    **options: object,
) -> list[Step] | None:
    steps = _sum(out, value, axes, keepdim, **options)
    count = np.asarray(value.size // max(out.size, 1), out.dtype)
    return steps and [*steps, partial(np.divide, out, count, out)]


def _extreme(
    function: np.ufunc,
    out: ndarray,
    value: ndarray,
    axes: list[int] | None = None,
    keepdim: bool = False,
) -> list[Step] | None:
    if not (axes and value.ndim):
        return None
    if value.size < MANY:
        return [partial(function.reduce, value, tuple(axes), None, out, keepdims=keepdim)]
    return into(torch.amax if function is np.maximum else torch.amin)(out, value, axes, keepdim)


def _max(
    largest: ndarray, indices: ndarray, value: ndarray, axis: int, keepdim: bool = False
) -> list[Step] | None:
    if not value.ndim:
        return None
    if not keepdim:
        largest = np.expand_dims(largest, axis)
        indices = np.expand_dims(indices, axis)
    find = partial(value.argmax, axis, indices, keepdims=True)
    is_dense = all(each.flags.c_contiguous for each in (value, largest, indices))
    if not (is_dense and axis in (-1, value.ndim - 1)):
        return [find, *into(torch.gather)(largest, value, axis, indices)]
    starts = np.arange(0, value.size, value.shape[-1]).reshape(indices.shape)
    places = np.empty_like(starts)
    locate = partial(np.add, indices, starts, places)
    return [find, locate, partial(value.take, places, None, largest, "clip")]


def _largest(out: ndarray, value: ndarray) -> list[Step]:
    return [partial(np.maximum.reduce, value, None, None, out)]


def _running_product(
    out: ndarray, value: ndarray, axis: int, **options: object
) -> list[Step] | None:
    if options or not value.ndim:
        return None
    return [partial(np.multiply.accumulate, value, axis, out.dtype, out)]


def _is_last_of_many(value: ndarray, axis: int) -> bool:
    is_last = value.ndim > 1 and axis in (-1, value.ndim - 1)
    return is_last and 0 < _MANY_ROWS * value.shape[-1] <= value.size


def _has_short_rows(value: ndarray, axis: int) -> bool:
    """Whether it is quicker to reduce over `axis` in a copy that has the last axis first."""
    return _is_last_of_many(value, axis) and value.shape[-1] < _SHORT


def _by_column(value: ndarray) -> ndarray:
    return np.moveaxis(value, -1, 0)


def _reduce_flags(
    function: np.ufunc, out: ndarray, flags: ndarray, axis: int, keepdim: bool = False
) -> list[Step] | None:
    """`any` is a row's largest flag, and `all` its least. Finding it stops at the first."""
    if flags.dtype.kind != "b" or not flags.ndim:
        return None
    is_dense = flags.flags.c_contiguous and out.flags.c_contiguous
    if not (is_dense and _is_last_of_many(flags, axis)):
        return [partial(function.reduce, flags, axis, None, out, keepdims=keepdim)]
    rows = flags.reshape(out.size, -1)
    starts = np.arange(0, rows.size, rows.shape[1])
    found = np.empty_like(starts)
    return [
        partial(rows.argmax if function is np.logical_or else rows.argmin, 1, found),
        partial(np.add, found, starts, found),
        partial(rows.take, found, None, out.reshape(-1), "clip"),
    ]


def _softmax(out: ndarray, logits: ndarray, axis: int, widens: bool) -> list[Step] | None:
    return None if widens else into(torch.softmax)(out, logits, axis)


def _log_softmax(out: ndarray, logits: ndarray, axis: int, widens: bool) -> list[Step]:
    """s - log(sum(exp(s))), where s is the logits less their largest."""
    if not _has_short_rows(logits, axis):
        return into(LOG_SOFTMAX.out)(out, logits, axis, widens)
    shifted = _by_column(logits).copy()
    weights = np.empty_like(shifted)
    per_row = np.empty_like(shifted[0])
    return [
        assignment(shifted, _by_column(logits)),
        partial(np.maximum.reduce, shifted, 0, None, per_row),
        partial(np.subtract, shifted, per_row, shifted),
        partial(np.exp, shifted, weights),
        partial(np.add.reduce, weights, 0, None, per_row),
        partial(np.log, per_row, per_row),
        partial(np.subtract, shifted, per_row, shifted),
        assignment(_by_column(out), shifted),
    ]


def _log_softmax_gradient(
    out: ndarray, gradient: ndarray, log_probs: ndarray, axis: int, dtype: torch.dtype
) -> list[Step]:
    """g - p sum(g)."""
    if not _has_short_rows(gradient, axis):
        return into(LOG_SOFTMAX_BACKWARD.out)(out, gradient, log_probs, axis, dtype)
    total = np.empty((*out.shape[:-1], 1), out.dtype)
    return [
        partial(np.einsum, "...i->...", gradient, out=total[..., 0]),
        partial(np.exp, log_probs, out),
        partial(np.multiply, out, total, out),
        partial(np.subtract, gradient, out, out),
    ]


REDUCTIONS: dict[Operator, Recipe] = {
    aten.sum.default: _sum,
    aten.sum.dim_IntList: _sum,
    aten.mean.default: _mean,
    aten.mean.dim: _mean,
    aten.amax.default: partial(_extreme, np.maximum),
    aten.amin.default: partial(_extreme, np.minimum),
    aten.max.dim: _max,
    aten.max.default: _largest,
    aten.cumprod.default: _running_product,
    aten.any.dim: partial(_reduce_flags, np.logical_or),
    aten.all.dim: partial(_reduce_flags, np.logical_and),
    SOFTMAX.default: _softmax,
    SOFTMAX_BACKWARD.default: into(SOFTMAX_BACKWARD.out, "grad_input"),
    LOG_SOFTMAX.default: _log_softmax,
    LOG_SOFTMAX_BACKWARD.default: _log_softmax_gradient,
}
