"""What the recipes share.

A NumPy call costs a third of a torch call, so small arrays go to NumPy wherever the two agree.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy import ndarray

Step = Callable[[], object]
# Takes the arrays to write, then the call's arguments. None leaves the call to the operator itself.
Recipe = Callable[..., list[Step] | None]

DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")
}
# From this many entries on, a faster loop makes up for a slower call.
MANY = 4096


def as_tensors(value: object) -> object:
    """An argument with tensors on the memory of its arrays."""
    if isinstance(value, ndarray):
        return torch.from_numpy(value)
    return [as_tensors(each) for each in value] if isinstance(value, list) else value


def into(function: Callable[..., object], name: str = "out") -> Callable[..., list[Step]]:
    """For a torch function that takes the operator's arguments, and its result as `name`."""

    def recipe(out: ndarray, *args: object, **kwargs: object) -> list[Step]:
        options = {key: as_tensors(value) for key, value in {**kwargs, name: out}.items()}
        return [partial(function, *map(as_tensors, args), **options)]

    return recipe


def assignment(out: ndarray, value: ndarray) -> Step:
    """`out[...] = value`, which takes half the time of `np.copyto`."""
    return partial(out.__setitem__, ..., value)


def writing(function: np.ufunc, out: ndarray, *operands: ndarray) -> Step:
    """A keyword adds half to a small call's time, but NumPy asks for it in these two."""
    if function in (np.minimum, np.maximum):
        return partial(function, *operands, out=out)
    return partial(function, *operands, out)
