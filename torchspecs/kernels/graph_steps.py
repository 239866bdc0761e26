"""The cheapest way to make one ATen call on arrays that stay in place.

Any operator can run as itself, with its result copied to where it belongs. The table at the end
has the common ones write there directly. A NumPy call costs a third of a torch call, and on some
CPUs its `tanh` and `exp` are ten times as fast. Large products stay in torch, so that torch's is
the only thread setting.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy import ndarray
from torch import from_numpy

from torchspecs._compat.torch import fast_linear, has_fast_linear
from torchspecs._compat.torch_calls import (
    LOG_SOFTMAX,
    LOG_SOFTMAX_BACKWARD,
    TO_COPY,
    Operator,
    works_in_place,
)

aten = torch.ops.aten
Step = Callable[[], object]
Operand = ndarray | float
# Takes the arrays to write, then the call's arguments. None leaves the call to the operator itself.
Recipe = Callable[..., list[Step] | None]

DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")
}
# Up to this many multiplications, NumPy stays on one thread.
MAX_NUMPY_PRODUCT = 2**17
# From this many on, oneDNN's speed makes up for the cost of calling it.
_MIN_ONEDNN_PRODUCT = 2**22
# From this many entries on, a faster loop makes up for a slower call.
_MANY = 4096
_MANY_BRANCHES = 1024
# Rows below this length do not fill a vector register.
_SHORT = 16
_MANY_ROWS = 128


def steps_for(
    operator: Operator, args: list[object], kwargs: dict[str, object], outs: list[ndarray | None]
) -> list[Step]:
    """Steps that write `operator(*args, **kwargs)` into `outs`, with arrays for tensors."""
    recipe = _RECIPES.get(operator)
    steps = None if recipe is None else recipe(*outs, *args, **kwargs)
    if steps is not None:
        return steps
    options = {name: _as_tensors(value) for name, value in kwargs.items()}
    call = partial(operator, *map(_as_tensors, args), **options)
    if works_in_place(operator):
        return [call]
    targets = [None if out is None else from_numpy(out) for out in outs]

    def step() -> None:
        result = call()
        results = result if isinstance(result, tuple | list) else [result]
        for target, value in zip(targets, results, strict=True):
            if target is not None:
                target.copy_(value)

    return [step]


def may_overwrite(operator: Operator) -> bool:
    """Whether the operator's result may lie exactly where one of its arguments does."""
    return operator in _ENTRY_BY_ENTRY


def _as_tensors(value: object) -> object:
    if isinstance(value, ndarray):
        return from_numpy(value)
    return [_as_tensors(each) for each in value] if isinstance(value, list) else value


def _ufunc(
    function: np.ufunc, kinds: str, out: ndarray, *operands: Operand, **options: object
) -> list[Step] | None:
    """Where no operand changes its dtype, which is of one of these kinds: there the two agree."""
    dtypes = {each.dtype for each in operands if isinstance(each, ndarray)}
    if options or len(dtypes) != 1 or len(operands) != function.nin:
        return None
    (dtype,) = dtypes
    has_numbers = not all(isinstance(each, ndarray) for each in operands)
    has_floats = any(isinstance(each, float) for each in operands)
    if dtype.kind in "iu" and has_floats and out.dtype.kind == "f":  # torch converts them first.
        (whole,) = [each for each in operands if isinstance(each, ndarray)]
        converted = [out if each is whole else np.asarray(each, out.dtype) for each in operands]
        return [partial(np.copyto, out, whole), partial(function, *converted, out=out)]
    fits = dtype.kind == "f" or not has_numbers or (dtype == np.int64 and not has_floats)
    if dtype.kind not in kinds or not fits:
        return None
    return [partial(function, *(np.asarray(each, dtype) for each in operands), out=out)]


def _power(out: ndarray, base: ndarray, exponent: float) -> list[Step] | None:
    if exponent == 1:
        return _copy(out, base)
    return _ufunc(np.square, "f", out, base) if exponent == 2 else None


def _exponential(out: ndarray, base: float, exponent: ndarray) -> list[Step] | None:
    return _ufunc(np.power, "f", out, base, exponent)


def _clamp(
    out: ndarray, value: ndarray, low: float | None = None, high: float | None = None
) -> list[Step]:
    if value.size < _MANY and value.dtype == out.dtype and value.dtype.kind == "f":
        lowest = np.asarray(-math.inf if low is None else low, out.dtype)
        highest = np.asarray(math.inf if high is None else high, out.dtype)
        return [
            partial(np.maximum, value, lowest, out=out),
            partial(np.minimum, out, highest, out=out),
        ]
    return [partial(torch.clamp, from_numpy(value), low, high, out=from_numpy(out))]


def _copy(out: ndarray, value: ndarray, **_: object) -> list[Step] | None:
    if not np.can_cast(value.dtype, out.dtype, "same_kind"):
        return None
    return [partial(np.copyto, out, value)]


def _zeros(out: ndarray, *_: object, **__: object) -> list[Step]:
    return [partial(out.fill, 0)]


def _where(out: ndarray, flags: ndarray, yes: ndarray, no: ndarray) -> list[Step] | None:
    """Many values are picked by their bits, as `no + flags * (yes - no)`, with no branch."""
    if not (yes.dtype == no.dtype == out.dtype and flags.dtype.kind == "b"):
        return None
    if out.size < _MANY_BRANCHES:
        return [partial(np.copyto, out, no), partial(np.copyto, out, yes, where=flags)]
    bits, yes, no = (each.view(f"i{out.itemsize}") for each in (out, yes, no))
    return [
        partial(np.subtract, yes, no, bits),
        partial(np.multiply, bits, flags, bits),
        partial(np.add, bits, no, bits),
    ]


def _masked_fill(out: ndarray, value: ndarray, flags: ndarray, fill: float) -> list[Step] | None:
    return _where(out, flags, np.asarray(fill, out.dtype), value)


def _fill_where(out: ndarray, _: ndarray, flags: ndarray, fill: float) -> list[Step]:
    return [partial(np.copyto, out, np.asarray(fill, out.dtype), where=flags)]


def _sum(
    out: ndarray,
    value: ndarray,
    axes: list[int] | None = None,
    keepdim: bool = False,
    **options: object,
) -> list[Step] | None:
    if options or value.dtype != out.dtype or not value.ndim:
        return None
    over = tuple(axes or range(value.ndim))
    if _has_short_rows(value, over[0]) and len(over) == 1:
        return [partial(np.einsum, "...i->...", value, out=out[..., 0] if keepdim else out)]
    if value.size < _MANY:
        return [partial(np.add.reduce, value, over, None, out, keepdim)]
    return [partial(torch.sum, from_numpy(value), over, keepdim, out=from_numpy(out))]


def _mean(out: ndarray, value: ndarray, **options: object) -> list[Step] | None:
    steps = _sum(out, value, None, False, **options)
    return steps and [*steps, partial(np.divide, out, np.asarray(value.size, out.dtype), out)]


def _max(
    largest: ndarray, indices: ndarray, value: ndarray, axis: int, keepdim: bool = False
) -> list[Step] | None:
    if not value.ndim:
        return None
    if not keepdim:
        largest = np.expand_dims(largest, axis)
        indices = np.expand_dims(indices, axis)
    find = partial(value.argmax, axis, indices, keepdims=True)
    return [find, *_into(torch.gather)(largest, value, axis, indices)]


def _running_product(
    out: ndarray, value: ndarray, axis: int, **options: object
) -> list[Step] | None:
    if options or not value.ndim:
        return None
    return [partial(np.multiply.accumulate, value, axis, out.dtype, out)]


def _has_short_rows(value: ndarray, axis: int) -> bool:
    """Whether it is quicker to reduce over `axis` in a copy that has the last axis first.

    Either library starts a loop per row, which costs as much as dozens of entries do.
    """
    is_last = value.ndim > 1 and axis in (-1, value.ndim - 1)
    return is_last and 0 < value.shape[-1] < _SHORT and value.size >= _MANY_ROWS * value.shape[-1]


def _by_column(value: ndarray) -> ndarray:
    return np.moveaxis(value, -1, 0)


def _reduce_flags(
    function: np.ufunc, out: ndarray, flags: ndarray, axis: int, keepdim: bool = False
) -> list[Step] | None:
    if flags.dtype.kind != "b" or not flags.ndim:
        return None
    if not _has_short_rows(flags, axis):
        return [partial(function.reduce, flags, axis, None, out, keepdims=keepdim)]
    columns = _by_column(flags).copy()
    return [
        partial(np.copyto, columns, _by_column(flags)),
        partial(function.reduce, columns, 0, None, out[..., 0] if keepdim else out),
    ]


def _log_softmax(out: ndarray, logits: ndarray, axis: int, widens: bool) -> list[Step]:
    """s - log(sum(exp(s))), where s is the logits less their largest."""
    if not _has_short_rows(logits, axis):
        return _into(LOG_SOFTMAX.out)(out, logits, axis, widens)
    shifted = _by_column(logits).copy()
    weights = np.empty_like(shifted)
    per_row = np.empty_like(shifted[0])
    return [
        partial(np.copyto, shifted, _by_column(logits)),
        partial(np.maximum.reduce, shifted, 0, None, per_row),
        partial(np.subtract, shifted, per_row, shifted),
        partial(np.exp, shifted, weights),
        partial(np.add.reduce, weights, 0, None, per_row),
        partial(np.log, per_row, per_row),
        partial(np.subtract, shifted, per_row, shifted),
        partial(np.copyto, _by_column(out), shifted),
    ]


def _log_softmax_gradient(
    out: ndarray, gradient: ndarray, log_probs: ndarray, axis: int, dtype: torch.dtype
) -> list[Step]:
    """g - p sum(g)."""
    if not _has_short_rows(gradient, axis):
        return _into(LOG_SOFTMAX_BACKWARD.out)(out, gradient, log_probs, axis, dtype)
    total = np.empty((*out.shape[:-1], 1), out.dtype)
    return [
        partial(np.einsum, "...i->...", gradient, out=total[..., 0]),
        partial(np.exp, log_probs, out),
        partial(np.multiply, out, total, out),
        partial(np.subtract, gradient, out, out),
    ]


def _sliced_gradient(
    out: ndarray, gradient: ndarray, shape: list[int], axis: int, start: int, end: int, step: int
) -> list[Step]:
    part = np.moveaxis(np.moveaxis(out, axis, 0)[start:end:step], 0, axis)
    return [partial(out.fill, 0), partial(np.copyto, part, gradient)]


def _selected_gradient(
    out: ndarray, gradient: ndarray, shape: list[int], axis: int, index: int
) -> list[Step]:
    selected = np.moveaxis(out, axis, 0)[index, ...]
    return [partial(out.fill, 0), partial(np.copyto, selected, gradient)]


def _product(
    out: ndarray, left: ndarray, right: ndarray, bias: ndarray | None = None
) -> list[Step]:
    is_small = math.prod(left.shape) * out.shape[1] <= MAX_NUMPY_PRODUCT
    if is_small and out.dtype.kind == "f" and out.flags.c_contiguous:
        product: Step = partial(left.dot, right, out)
        if bias is None:
            return [product]
        # A bias of the result's own rank is added in half the time.
        return [product, partial(np.add, out, np.atleast_2d(bias), out)]
    result, x, y = map(from_numpy, (out, left, right))
    offsets = None if bias is None else from_numpy(bias)
    is_large = math.prod(left.shape) * out.shape[1] >= _MIN_ONEDNN_PRODUCT
    fits = out.dtype == np.float32 and (bias is None or bias.shape == out.shape[1:])
    if is_large and fits and has_fast_linear():
        weight = y.T
        return [lambda: result.copy_(fast_linear(x, weight, offsets))]
    if offsets is None:
        return [partial(torch.mm, x, y, out=result)]
    return [partial(torch.addmm, offsets, x, y, out=result)]


def _affine(
    out: ndarray, bias: ndarray, left: ndarray, right: ndarray, **options: object
) -> list[Step] | None:
    return None if options else _product(out, left, right, bias)


def _into(function: Callable[..., object], name: str = "out") -> Callable[..., list[Step]]:
    """For a torch function that takes the operator's arguments, and its result as `name`."""

    def recipe(out: ndarray, *args: object, **kwargs: object) -> list[Step]:
        options = {key: _as_tensors(value) for key, value in {**kwargs, name: out}.items()}
        return [partial(function, *map(_as_tensors, args), **options)]

    return recipe


# Each with the kinds of dtype that it is used for, and the operators that it stands for.
_UFUNCS: list[tuple[np.ufunc, str, list[Operator]]] = [
    (np.add, "fi", [aten.add.Tensor, aten.add.Scalar]),
    (np.subtract, "fi", [aten.sub.Tensor, aten.sub.Scalar]),
    (np.multiply, "fi", [aten.mul.Tensor, aten.mul.Scalar, aten.mul_.Tensor]),
    (np.divide, "f", [aten.div.Tensor, aten.div.Scalar]),
    (np.negative, "f", [aten.neg.default]),
    (np.absolute, "f", [aten.abs.default]),
    (np.sqrt, "f", [aten.sqrt.default]),
    (np.exp, "f", [aten.exp.default]),
    (np.expm1, "f", [aten.expm1.default]),
    (np.log, "f", [aten.log.default]),
    (np.tanh, "f", [aten.tanh.default]),
    (np.minimum, "fi", [aten.minimum.default]),
    (np.maximum, "fi", [aten.maximum.default]),
    (np.equal, "fi", [aten.eq.Tensor, aten.eq.Scalar]),
    (np.less, "fi", [aten.lt.Tensor, aten.lt.Scalar]),
    (np.less_equal, "fi", [aten.le.Tensor, aten.le.Scalar]),
    (np.greater, "fi", [aten.gt.Tensor, aten.gt.Scalar]),
    (np.greater_equal, "fi", [aten.ge.Tensor, aten.ge.Scalar]),
    (np.bitwise_and, "b", [aten.bitwise_and.Tensor, aten.logical_and_.default]),
    (np.bitwise_or, "b", [aten.bitwise_or.Tensor]),
    (np.invert, "b", [aten.bitwise_not.default]),
]
_ENTRY_BY_ENTRY: dict[Operator, Recipe] = {
    **{op: partial(_ufunc, function, kinds) for function, kinds, ops in _UFUNCS for op in ops},
    aten.pow.Tensor_Scalar: _power,
    aten.pow.Scalar: _exponential,
    aten.clamp.default: _clamp,
    aten.relu.default: partial(_clamp, low=0),
    aten.tanh_backward.default: _into(aten.tanh_backward.grad_input, "grad_input"),
    aten.threshold_backward.default: _into(aten.threshold_backward.grad_input, "grad_input"),
}
_RECIPES: dict[Operator, Recipe] = {
    **_ENTRY_BY_ENTRY,
    aten.clone.default: _copy,
    TO_COPY.default: _copy,
    aten.zeros.default: _zeros,
    aten.new_zeros.default: _zeros,
    aten.where.self: _where,
    aten.masked_fill.Scalar: _masked_fill,
    aten.masked_fill_.Scalar: _fill_where,
    aten.slice_backward.default: _sliced_gradient,
    aten.index_select.default: _into(torch.index_select),
    aten.scatter.value: _into(torch.scatter),
    aten.sum.default: _sum,
    aten.sum.dim_IntList: _sum,
    aten.mean.default: _mean,
    aten.max.dim: _max,
    aten.cumprod.default: _running_product,
    aten.any.dim: partial(_reduce_flags, np.logical_or),
    aten.all.dim: partial(_reduce_flags, np.logical_and),
    aten.nan_to_num.default: _into(torch.nan_to_num),
    aten.select_backward.default: _selected_gradient,
    aten.mm.default: _product,
    aten.addmm.default: _affine,
    aten.cat.default: _into(torch.cat),
    aten.gather.default: _into(torch.gather),
    aten.scatter_add.default: _into(torch.scatter_add),
    LOG_SOFTMAX.default: _log_softmax,
    LOG_SOFTMAX_BACKWARD.default: _log_softmax_gradient,
}
