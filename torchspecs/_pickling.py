"""Pickling for objects that hold lambdas and closures."""

import io
import pickle
from collections.abc import Callable
from typing import Any, SupportsIndex

import cloudpickle
import torch


class SharedByIdentity:
    """Stays one object with the references to it from outside a `PickledWhole` that holds it."""


class PickledWhole:
    """Makes plain pickle store an object, and all it refers to, in one pass of cloudpickle.

    One pass keeps identities: a rule that closes over its simulator closes over the copy's.
    """

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return loads_with, dumps_without(self, lambda part: isinstance(part, SharedByIdentity))


class _OnePassPickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, PickledWhole):
            return object.__reduce_ex__(obj, pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(obj)


class _HostPickler(_OnePassPickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.device):
            return torch.device, ("cpu",)
        if type(obj) is torch.Tensor and not obj.is_cpu:  # A parameter's data comes here too.
            return obj.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(obj)


def dumps_for_cpu(value: object) -> bytes:
    """Pickle `value` in one pass, as if all its tensors were on the CPU."""
    stream = io.BytesIO()
    _HostPickler(stream).dump(value)
    return stream.getvalue()


def dumps_without(value: Any, kept_apart: Callable[[Any], bool]) -> tuple[bytes, list[Any]]:
    """Pickle `value` less some objects that it refers to, which are returned for `loads_with`."""
    stream, apart = io.BytesIO(), []

    class Pickler(_OnePassPickler):
        def persistent_id(self, obj: Any) -> int | None:
            if not kept_apart(obj):
                return None
            apart.append(obj)
            return len(apart) - 1

    Pickler(stream).dump(value)
    return stream.getvalue(), apart


def loads_with(data: bytes, apart: list[Any]) -> Any:
    """The inverse of `dumps_without`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return apart[index]

    return Unpickler(io.BytesIO(data)).load()
