"""The fastest `tanh` for an array. In a small net, it can cost more than the matrix products."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy import ndarray

# From this many entries on, five quick passes beat one slow one.
_MANY = 4096
# As arrays, since NumPy takes as long to convert a number as to run such a pass.
_RATE, _ONE, _TWO = (np.array(each, np.float32) for each in (2 / math.log(2), 1, 2))


def tanh_steps(values: ndarray, out: ndarray) -> list[Callable[[], object]]:
    """Calls that write the result to `out`. NumPy's own is quick only with AVX-512."""
    is_large = values.size >= _MANY and values.dtype == np.float32
    if is_large and torch.backends.cpu.get_cpu_capability() == "AVX2":
        return tanh_by_exp(values, out)
    return [partial(np.tanh, values, out)]


def tanh_by_exp(values: ndarray, out: ndarray) -> list[Callable[[], object]]:
    """1 - 2 / (exp(2x) + 1), which is within 2e-7 of tanh(x) in float32."""
    return [
        partial(np.multiply, values, _RATE, out),
        torch.from_numpy(out).exp2_,
        partial(np.add, out, _ONE, out),
        partial(np.divide, _TWO, out, out),
        partial(np.subtract, _ONE, out, out),
    ]
