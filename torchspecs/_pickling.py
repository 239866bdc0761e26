"""Pickling for objects that hold lambdas and closures."""

import io
import pickle
from typing import Any, SupportsIndex

import cloudpickle


class PickledWhole:
    """Makes plain pickle store an object, and all it refers to, in one pass of cloudpickle.

    One pass keeps identities: a rule that closes over its simulator closes over the copy's.
    """

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        stream = io.BytesIO()
        _OnePassPickler(stream).dump(self)
        return pickle.loads, (stream.getvalue(),)


class _OnePassPickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, PickledWhole):
            return object.__reduce_ex__(obj, pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(obj)
