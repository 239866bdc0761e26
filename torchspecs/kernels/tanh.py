"""The fastest `tanh` for an array. In a small net, it can cost more than the matrix products."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy import ndarray

# From this many entries on, five quick passes beat one slow one.
_MANY = 4096
_RATE = np.float32(2 / math.log(2))


def tanh_for(example: ndarray) -> Callable[[ndarray, ndarray], ndarray]:
    """A function `(values, out)` for such arrays. NumPy's own is quick only with AVX-512."""
    is_large = example.size >= _MANY and example.dtype == np.float32
    return (
        tanh_by_exp if is_large and torch.backends.cpu.get_cpu_capability() == "AVX2" else np.tanh
    )


def tanh_by_exp(values: ndarray, out: ndarray) -> ndarray:
    """1 - 2 / (exp(2x) + 1), which is within 2e-7 of tanh(x) in float32."""
    np.multiply(values, _RATE, out)
    torch.from_numpy(out).exp2_()
    np.add(out, 1, out)
    np.divide(2, out, out)
    np.subtract(1, out, out)
    return out
