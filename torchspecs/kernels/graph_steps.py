"""The cheapest way to make one ATen call on arrays that stay in place.

Any operator can run as itself, with its result copied to where it belongs. The table at the end
has the common ones write there directly. A NumPy call costs a third of a torch call, and on some
CPUs its `tanh` and `exp` are ten times as fast. Products stay in torch, so that torch's is the
only thread setting.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy import ndarray
from torch import from_numpy

from torchspecs._compat.torch import fast_linear, has_fast_linear
from torchspecs._compat.torch_calls import Operator, works_in_place

aten = torch.ops.aten
Step = Callable[[], object]
Operand = ndarray | float
# Takes the array to write, then the call's arguments. None leaves the call to the operator itself.
Recipe = Callable[..., list[Step] | None]

DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")
}
# From this many multiplications on, oneDNN's speed makes up for the cost of calling it.
_MIN_ONEDNN_PRODUCT = 2**22
# From this many entries on, a faster loop makes up for a slower call.
_MANY = 4096


def steps_for(
    operator: Operator, args: list[object], kwargs: dict[str, object], outs: list[ndarray | None]
) -> list[Step]:
    """Steps that write `operator(*args, **kwargs)` into `outs`, with arrays for tensors."""
    recipe = _RECIPES.get(operator)
    steps = None if recipe is None else recipe(outs[0], *args, **kwargs)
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
    function: np.ufunc, out: ndarray, *operands: Operand, **options: object
) -> list[Step] | None:
    """Where all operands are floats of one dtype, or all flags: there the libraries agree."""
    dtypes = {each.dtype for each in operands if isinstance(each, ndarray)}
    if options or len(dtypes) != 1 or len(operands) != function.nin:
        return None
    (dtype,) = dtypes
    is_logical = function in (np.bitwise_and, np.bitwise_or, np.invert)
    if dtype.kind != ("b" if is_logical else "f"):
        return None
    arrays = [np.asarray(each, dtype) for each in operands]
    return [partial(function, *arrays, out=out)]


def _power(out: ndarray, base: ndarray, exponent: float) -> list[Step] | None:
    if exponent == 1:
        return _copy(out, base)
    return _ufunc(np.square, out, base) if exponent == 2 else None


def _clamp(
    out: ndarray, value: ndarray, low: float | None = None, high: float | None = None
) -> list[Step]:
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
    if out.size < _MANY:
        return [partial(np.copyto, out, no), partial(np.copyto, out, yes, where=flags)]
    bits, yes, no = (each.view(f"i{out.itemsize}") for each in (out, yes, no))
    return [
        partial(np.subtract, yes, no, bits),
        partial(np.multiply, bits, flags, bits),
        partial(np.add, bits, no, bits),
    ]


def _masked_fill(out: ndarray, value: ndarray, flags: ndarray, fill: float) -> list[Step] | None:
    return _where(out, flags, np.asarray(fill, out.dtype), value)


def _sum(
    out: ndarray,
    value: ndarray,
    axes: list[int] | None = None,
    keepdim: bool = False,
    **options: object,
) -> list[Step] | None:
    if options or value.dtype.kind != "f" or not value.ndim:
        return None
    over = tuple(axes or range(value.ndim))
    if value.size < _MANY:
        return [partial(np.add.reduce, value, over, None, out, keepdim)]
    return [partial(torch.sum, from_numpy(value), over, keepdim, out=from_numpy(out))]


def _any(out: ndarray, flags: ndarray, axis: int, keepdim: bool = False) -> list[Step] | None:
    if flags.dtype.kind != "b" or not flags.ndim:
        return None
    return [partial(np.logical_or.reduce, flags, axis, None, out, keepdim)]


def _selected_gradient(
    out: ndarray, gradient: ndarray, shape: list[int], axis: int, index: int
) -> list[Step]:
    selected = np.moveaxis(out, axis, 0)[index, ...]
    return [partial(out.fill, 0), partial(np.copyto, selected, gradient)]


def _product(
    out: ndarray, left: ndarray, right: ndarray, bias: ndarray | None = None
) -> list[Step]:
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


def _into(function: Callable[..., object], name: str = "out") -> Recipe:
    """For a torch function that takes the operator's arguments, and its result as `name`."""

    def recipe(out: ndarray, *args: object, **kwargs: object) -> list[Step]:
        options = {key: _as_tensors(value) for key, value in {**kwargs, name: out}.items()}
        return [partial(function, *map(_as_tensors, args), **options)]

    return recipe


_UFUNCS: dict[np.ufunc, list[Operator]] = {
    np.add: [aten.add.Tensor, aten.add.Scalar],
    np.subtract: [aten.sub.Tensor, aten.sub.Scalar],
    np.multiply: [aten.mul.Tensor, aten.mul.Scalar],
    np.divide: [aten.div.Tensor, aten.div.Scalar],
    np.negative: [aten.neg.default],
    np.absolute: [aten.abs.default],
    np.sqrt: [aten.sqrt.default],
    np.exp: [aten.exp.default],
    np.expm1: [aten.expm1.default],
    np.log: [aten.log.default],
    np.tanh: [aten.tanh.default],
    np.minimum: [aten.minimum.default],
    np.maximum: [aten.maximum.default],
    np.equal: [aten.eq.Tensor, aten.eq.Scalar],
    np.less: [aten.lt.Tensor, aten.lt.Scalar],
    np.less_equal: [aten.le.Tensor, aten.le.Scalar],
    np.greater: [aten.gt.Tensor, aten.gt.Scalar],
    np.greater_equal: [aten.ge.Tensor, aten.ge.Scalar],
    np.bitwise_and: [aten.bitwise_and.Tensor, aten.logical_and.default, aten.logical_and_.default],
    np.bitwise_or: [aten.bitwise_or.Tensor],
    np.invert: [aten.bitwise_not.default],
}
_ENTRY_BY_ENTRY: dict[Operator, Recipe] = {
    **{op: partial(_ufunc, function) for function, ops in _UFUNCS.items() for op in ops},
    aten.pow.Tensor_Scalar: _power,
    aten.clamp.default: _clamp,
    aten.relu.default: partial(_clamp, low=0),
    aten.tanh_backward.default: _into(aten.tanh_backward.grad_input, "grad_input"),
    aten.threshold_backward.default: _into(aten.threshold_backward.grad_input, "grad_input"),
}
_RECIPES: dict[Operator, Recipe] = {
    **_ENTRY_BY_ENTRY,
    aten.clone.default: _copy,
    aten._to_copy.default: _copy,
    aten.zeros.default: _zeros,
    aten.new_zeros.default: _zeros,
    aten.where.self: _where,
    aten.masked_fill.Scalar: _masked_fill,
    aten.sum.default: _sum,
    aten.sum.dim_IntList: _sum,
    aten.any.dim: _any,
    aten.select_backward.default: _selected_gradient,
    aten.mm.default: _product,
    aten.addmm.default: _affine,
    aten.cat.default: _into(torch.cat),
    aten.gather.default: _into(torch.gather),
    aten.scatter_add.default: _into(torch.scatter_add),
    aten._log_softmax.default: _into(aten._log_softmax.out),
    aten._log_softmax_backward_data.default: _into(aten._log_softmax_backward_data.out),
}
