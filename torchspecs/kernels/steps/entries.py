"""Recipes that work entry by entry, so that a result may lie exactly where an argument does."""

from functools import partial

import numpy as np
import torch
from numpy import ndarray

from torchspecs._compat.torch_calls import Operator
from torchspecs.kernels.steps.base import MANY, Recipe, Step, assignment, into, writing
from torchspecs.kernels.steps.copies import copy
from torchspecs.kernels.tanh import tanh_steps

aten = torch.ops.aten
Operand = ndarray | float
# Beyond this many entries, a second array no longer stays in the cache.
_MOST_CACHED = 2**15


def _ufunc(
    function: np.ufunc, kinds: str, out: ndarray, *operands: Operand, **options: object
) -> list[Step] | None:
    """For dtypes of these kinds, where NumPy and torch agree on the result's."""
    if options or len(operands) != function.nin:
        return None
    arrays = [each for each in operands if isinstance(each, ndarray)]
    dtypes = {each.dtype for each in arrays}
    if len(dtypes) != 1:
        has_axes = len(arrays) == 2 and all(each.ndim for each in arrays)
        widens = has_axes and out.dtype.kind == "f" and np.result_type(*arrays) == out.dtype
        return [writing(function, out, *arrays)] if widens else None
    (dtype,) = dtypes
    has_numbers = len(arrays) < len(operands)
    has_floats = any(isinstance(each, float) for each in operands)
    if dtype.kind in "iu" and has_floats and out.dtype.kind == "f":  # torch converts them first.
        (whole,) = arrays
        converted = [out if each is whole else np.asarray(each, out.dtype) for each in operands]
        return [assignment(out, whole), writing(function, out, *converted)]
    fits = dtype.kind == "f" or not has_numbers or (dtype == np.int64 and not has_floats)
    if dtype.kind not in kinds or not fits:
        return None
    return [writing(function, out, *(np.asarray(each, dtype) for each in operands))]


def _subtracted_from(
    out: ndarray, value: ndarray, first: float, *factor: float, **options: object
) -> list[Step] | None:
    return _ufunc(np.subtract, "f", out, first, value, *factor, **options)


def _power(out: ndarray, base: ndarray, exponent: float) -> list[Step] | None:
    if exponent == 1:
        return copy(out, base)
    return _ufunc(np.square, "f", out, base) if exponent == 2 else None


def _exponential(out: ndarray, base: float, exponent: ndarray) -> list[Step] | None:
    return _ufunc(np.power, "f", out, base, exponent)


def _tanh(out: ndarray, value: ndarray) -> list[Step] | None:
    return tanh_steps(value, out) if value.dtype.kind == "f" else None


def _tanh_gradient(out: ndarray, gradient: ndarray, result: ndarray) -> list[Step]:
    """g (1 - y^2)."""
    if out.size > _MOST_CACHED or gradient.dtype != result.dtype:
        return into(aten.tanh_backward.grad_input, "grad_input")(out, gradient, result)
    slope = np.empty_like(result) if np.may_share_memory(out, gradient) else out
    return [
        partial(np.square, result, slope),
        partial(np.subtract, np.ones((), out.dtype), slope, slope),
        partial(np.multiply, gradient, slope, out),
    ]


def _relu_gradient(out: ndarray, gradient: ndarray, value: ndarray, threshold: float) -> list[Step]:
    """torch is ten times as slow on two layouts, as where a convolution's result is flattened."""
    backward = into(aten.threshold_backward.grad_input, "grad_input")
    if out.size < MANY or gradient.strides == out.strides:
        return backward(out, gradient, value, threshold)
    alike = np.empty_like(out)
    return [assignment(alike, gradient), *backward(out, alike, value, threshold)]


def _clamp(
    out: ndarray, value: ndarray, low: float | None = None, high: float | None = None
) -> list[Step] | None:
    ends = [end for end in (low, high) if end is not None]
    is_whole = value.dtype == np.int64 and all(isinstance(end, int) for end in ends)
    fits = value.dtype == out.dtype and (value.dtype.kind == "f" or is_whole)
    if value.size >= MANY or not fits:
        return into(torch.clamp)(out, value, low, high)
    lowest, highest = (None if end is None else np.asarray(end, out.dtype) for end in (low, high))
    return _clamp_between(out, value, lowest, highest)


def _clamp_between(
    out: ndarray, value: ndarray, low: ndarray | None = None, high: ndarray | None = None
) -> list[Step] | None:
    steps = []
    for function, end in ((np.maximum, low), (np.minimum, high)):
        if end is None:
            continue
        # The first step must not overwrite what the second reads.
        if not end.dtype == value.dtype == out.dtype or np.may_share_memory(out, end):
            return None
        steps.append(writing(function, out, value, end))
        value = out
    return steps


# Each with the kinds of dtype that it is used for, and the operators that it stands for.
_UFUNCS: list[tuple[np.ufunc, str, list[Operator]]] = [
    (np.add, "fi", [aten.add.Tensor, aten.add.Scalar]),
    (np.subtract, "fi", [aten.sub.Tensor, aten.sub.Scalar]),
    (np.multiply, "fi", [aten.mul.Tensor, aten.mul.Scalar, aten.mul_.Tensor]),
    (np.divide, "f", [aten.div.Tensor, aten.div.Scalar]),
    (np.reciprocal, "f", [aten.reciprocal.default]),
    (np.negative, "f", [aten.neg.default]),
    (np.absolute, "f", [aten.abs.default]),
    (np.sqrt, "f", [aten.sqrt.default]),
    (np.exp, "f", [aten.exp.default]),
    (np.expm1, "f", [aten.expm1.default]),
    (np.log, "f", [aten.log.default]),
    (np.log1p, "f", [aten.log1p.default]),
    (np.isinf, "f", [aten.isinf.default]),
    (np.isnan, "f", [aten.isnan.default]),
    (np.minimum, "fi", [aten.minimum.default]),
    (np.maximum, "fi", [aten.maximum.default]),
    (np.equal, "fi", [aten.eq.Tensor, aten.eq.Scalar]),
    (np.not_equal, "fi", [aten.ne.Tensor, aten.ne.Scalar]),
    (np.less, "fi", [aten.lt.Tensor, aten.lt.Scalar]),
    (np.less_equal, "fi", [aten.le.Tensor, aten.le.Scalar]),
    (np.greater, "fi", [aten.gt.Tensor, aten.gt.Scalar]),
    (np.greater_equal, "fi", [aten.ge.Tensor, aten.ge.Scalar]),
    (np.bitwise_and, "b", [aten.bitwise_and.Tensor]),
    (np.logical_and, "b", [aten.logical_and.default, aten.logical_and_.default]),
    (np.bitwise_or, "b", [aten.bitwise_or.Tensor, aten.logical_or.default]),
    (np.invert, "b", [aten.bitwise_not.default]),
]
_GRADIENTS = [aten.sigmoid_backward, aten.silu_backward]
_GRADIENTS += [aten.softplus_backward, aten.gelu_backward, aten.elu_backward]
ENTRY_BY_ENTRY: dict[Operator, Recipe] = {
    **{op: partial(_ufunc, function, kinds) for function, kinds, ops in _UFUNCS for op in ops},
    **{op.default: into(op.grad_input, "grad_input") for op in _GRADIENTS},
    aten.rsub.Scalar: _subtracted_from,
    aten.pow.Tensor_Scalar: _power,
    aten.pow.Scalar: _exponential,
    aten.clamp.default: _clamp,
    aten.clamp.Tensor: _clamp_between,
    aten.relu.default: partial(_clamp, low=0),
    aten.threshold_backward.default: _relu_gradient,
    aten.tanh.default: _tanh,
    aten.tanh_backward.default: _tanh_gradient,
    aten.sigmoid.default: into(torch.sigmoid),
    aten.softplus.default: into(torch.nn.functional.softplus),
    aten.silu.default: into(aten.silu.out),
    aten.gelu.default: into(aten.gelu.out),
    aten.elu.default: into(aten.elu.out),
    aten.erfc.default: into(torch.erfc),
    aten.special_ndtri.default: into(torch.special.ndtri),
}
