"""Recipes for matrix products. Large ones stay in torch, whose is then the only thread setting."""

import math
from functools import partial

import numpy as np
import torch
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view
from torch import from_numpy

from torchspecs._compat.torch import fast_linear, has_fast_linear
from torchspecs._compat.torch_calls import Operator
from torchspecs.kernels.steps.base import Recipe, Step, assignment, into

aten = torch.ops.aten
# Up to this many multiplications, NumPy stays on one thread.
MAX_NUMPY_PRODUCT = 2**17
# From this many on, oneDNN's speed makes up for the cost of calling it.
_MIN_ONEDNN_PRODUCT = 2**22
# Up to this many, torch takes longer to set a convolution up than to compute it.
_MAX_UNFOLDED_CONVOLUTION = 2**19
# torch is several times as slow as NumPy at a stack of products with results this narrow.
_NARROW = 8
# With fewer columns, a product gains nothing from being computed as its transpose.
_FEWEST_TURNED = 5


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
    rows, columns = out.shape
    if _FEWEST_TURNED <= columns < rows and columns % _NARROW and 6 * columns <= len(right):
        # torch is slow on rows that end inside a vector register, and copying the result is cheap.
        turned = result.new_empty(columns, rows)
        product = partial(torch.mm, y.T, x.T, out=turned)
        if bias is None:
            return [product, assignment(out, turned.numpy().T)]
        return [product, partial(np.add, turned.numpy().T, bias, out)]
    if offsets is None:
        return [partial(torch.mm, x, y, out=result)]
    return [partial(torch.addmm, offsets, x, y, out=result)]


def _affine(
    out: ndarray, bias: ndarray, left: ndarray, right: ndarray, **options: object
) -> list[Step] | None:
    return None if options else _product(out, left, right, bias)


def _products(out: ndarray, left: ndarray, right: ndarray) -> list[Step]:
    if len(out) == 1:
        return _product(out[0], left[0], right[0])
    is_small = math.prod(left.shape[1:]) * out.shape[2] <= MAX_NUMPY_PRODUCT
    if is_small and out.shape[2] <= _NARROW <= out.shape[1] and out.dtype.kind == "f":
        return [partial(np.matmul, left, right, out)]
    return into(torch.bmm)(out, left, right)


def _scaled_products(
    out: ndarray, bias: ndarray, left: ndarray, right: ndarray, beta: float = 1, alpha: float = 1
) -> list[Step]:
    if len(out) > 1 or beta != 1 or out.dtype.kind != "f":
        return into(torch.baddbmm)(out, bias, left, right, beta=beta, alpha=alpha)
    scale = partial(np.multiply, out, np.asarray(alpha, out.dtype), out)
    return [*_products(out, left, right), scale, partial(np.add, out, bias, out)]


def _convolution(
    out: ndarray,
    images: ndarray,
    weight: ndarray,
    bias: ndarray | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> list[Step] | None:
    """A small one is a product, with a row of inputs for each cell of the result."""
    is_plain = images.ndim == 4 and groups == 1 and not transposed and set(dilation) == {1}
    is_small = 0 < out.size * weight[0].size <= _MAX_UNFOLDED_CONVOLUTION
    if not (is_plain and is_small and weight.flags.c_contiguous):
        return None
    count, channels, height, width = images.shape
    top, left = np.broadcast_to(padding, 2)
    down, across = np.broadcast_to(stride, 2)
    padded = np.zeros((count, height + 2 * top, width + 2 * left, channels), images.dtype)
    places = np.arange(padded.size).reshape(padded.shape)
    windows = sliding_window_view(places, weight.shape[2:], (1, 2))[:, ::down, ::across]
    taken = windows.reshape(-1, weight[0].size).copy()
    # In torch's aligned memory, as the rounding of a product may depend on the alignment.
    rows = from_numpy(out).new_empty(taken.shape).numpy()
    cells = np.moveaxis(out, 1, -1)
    result = cells if cells.flags.c_contiguous else from_numpy(out).new_empty(cells.shape).numpy()
    steps: list[Step] = [
        assignment(padded[:, top : top + height, left : left + width], np.moveaxis(images, 1, -1)),
        partial(padded.take, taken, None, rows, "wrap"),  # "raise" would go through a buffer.
        *_product(result.reshape(len(rows), -1), rows, weight.reshape(len(weight), -1).T, bias),
    ]
    return steps if result is cells else [*steps, assignment(cells, result)]


PRODUCTS: dict[Operator, Recipe] = {
    aten.mm.default: _product,
    aten.addmm.default: _affine,
    aten.bmm.default: _products,
    aten.baddbmm.default: _scaled_products,
    aten.convolution.default: _convolution,
}
