"""Recipes for matrix products. Large ones stay in torch, whose is then the only thread setting."""

import math
from functools import partial

import numpy as np
import torch
from numpy import ndarray
from torch import from_numpy

from torchspecs._compat.torch import fast_linear, has_fast_linear
from torchspecs._compat.torch_calls import Operator
from torchspecs.kernels.steps.base import Recipe, Step, into

aten = torch.ops.aten
# Up to this many multiplications, NumPy stays on one thread.
MAX_NUMPY_PRODUCT = 2**17
# From this many on, oneDNN's speed makes up for the cost of calling it.
_MIN_ONEDNN_PRODUCT = 2**22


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


PRODUCTS: dict[Operator, Recipe] = {
    aten.mm.default: _product,
    aten.addmm.default: _affine,
    aten.bmm.default: into(torch.bmm),
}
