"""Writes a group's flat actions as its simulator takes them."""

import dataclasses
from itertools import accumulate
from typing import Any

from numpy import ndarray

from torchspecs.policy.actor import Actor
from torchspecs.policy.inference.entries import Shape
from torchspecs.spec.parts import ActionPart
from torchspecs.spec.write_spaces import native_values, nest


class ActionWriter:
    """For one group."""

    def __init__(self, actor: Actor) -> None:
        parts = actor.native.parts or tuple(map(_from_spec, actor.group.parts))
        self._columns = []
        for is_continuous in (True, False):
            some = [part for part in parts if part.is_continuous == is_continuous]
            ends = accumulate(part.size for part in some)
            self._columns += [(p, slice(e - p.size, e)) for p, e in zip(some, ends, strict=True)]
        self._columns.sort(key=lambda pair: parts.index(pair[0]))

    def write(self, continuous: ndarray | None, discrete: ndarray, leading: Shape) -> Any:
        """From `[prod(leading), ...]` arrays."""
        leaves = []
        for part, columns in self._columns:
            flat: Any = continuous if part.is_continuous else discrete
            array = native_values(part, flat[:, columns].reshape(-1, *part.shape))
            array = array.reshape(leading + part.shape)
            is_int = not (array.ndim or part.is_continuous or part.is_integer_box)
            leaves.append((part.path, int(array) if is_int else array))
        return nest(leaves, lambda items: {str(name): value for name, value in items})


def _from_spec(part: ActionPart) -> ActionPart:
    """The likely native part of a TorchRL spec, which names a tuple's places "0", "1" and so on."""
    path = tuple(int(step) if str(step).isdecimal() else step for step in part.path)
    if part.is_continuous:
        dtype = "float32" if part.dtype == "bfloat16" else part.dtype
    else:
        dtype = "int64" if "one_hot" in part.form or "float" in part.dtype else part.dtype
    return dataclasses.replace(part, path=path, dtype=dtype)
