"""Watches torch calls during a trace, so that the graph holds for every state and batch size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchspecs._compat.torch_modules import calling_line, storage_owner
from torchspecs.errors import ExportError
from torchspecs.export.tracing.rewrites import REWRITES

_PYTHON_NUMBER = "turns a tensor into a Python number"
# Calls that take a value out of the graph, and how a message describes each.
_LEAKS = {
    **dict.fromkeys(["__bool__", "is_nonzero", "__contains__"], "branches in Python on a tensor"),
    **dict.fromkeys(["equal", "allclose"], "compares tensors in Python"),
    **dict.fromkeys(["item", "tolist", "__int__", "__float__", "__index__"], _PYTHON_NUMBER),
    **dict.fromkeys(["numpy", "__array__", "__dlpack__"], "turns a tensor into a NumPy array"),
    **dict.fromkeys(["data", "__deepcopy__"], "copies a tensor out of the trace (use .clone())"),
}
_CONSTRUCTORS = {"tensor", "new_tensor"}
# Calls that use no more of their first argument than its shape and type.
_SHAPE_ONLY = {"size", "shape", "numel", "nelement", "__len__", "new_tensor"} | {
    form.format(fill) for fill in ("zeros", "ones", "full") for form in ("new_{}", "{}_like")
}
_TAKE_SIZES = {"reshape", "view", "expand", "broadcast_to", "repeat", "tile", "unflatten", "arange"}
_TAKE_SIZES |= {new + fill for fill in ("zeros", "ones", "empty") for new in ("", "new_")}


class TraceGuard(TorchFunctionMode):
    """Keeps every value that follows from the inputs in the graph, and frees the batch size.

    A tensordict's batch size, like `len(x)`, is a plain int that a trace would keep. The example
    batch has a prime size that divides no other dimension, so each multiple of it in a shape is
    replaced by that multiple of the batch size at run time.
    """

    def __init__(self, inputs: Iterable[Tensor], batch: int, traced_batch: int | Tensor) -> None:
        super().__init__()
        self._live = {id(value): value for value in inputs}
        self._batch = batch
        self._traced_batch = traced_batch
        self._weights: dict[Tensor, Tensor] = {}
        # Kept as well as raised, since the traced code may catch the error.
        self.leak: ExportError | None = None

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        args, kwargs = _mapped(self._as_constant, (args, kwargs or {}))
        used = [args[1:] if name in _SHAPE_ONLY else args, kwargs]
        live = any(id(storage_owner(value)) in self._live for value in _tensors(used))
        from_list = name == "as_tensor" and args and not isinstance(args[0], Tensor)
        if live and (name in _LEAKS or name in _CONSTRUCTORS or from_list):
            self._refuse(_LEAKS.get(name, "builds a new tensor from values (use torch.stack)"))
        if name in ("full", "new_full"):  # A fill value is no size.
            args = tuple(_mapped(self._as_size, a) if isinstance(a, Sequence) else a for a in args)
        elif name in _TAKE_SIZES:
            args, kwargs = _mapped(self._as_size, (args, kwargs))
        result = REWRITES[name](*args, **kwargs) if name in REWRITES else NotImplemented
        if result is NotImplemented:
            result = func(*args, **kwargs)
        if live:
            for value in _tensors(args[0] if name == "__setitem__" else result):
                self._live[id(storage_owner(value))] = storage_owner(value)
        return result

    def _as_constant(self, value: object) -> object:
        # The tracer takes a weight only from a module that it was given; a hook may hold others.
        if not (isinstance(value, Tensor) and value.requires_grad and value.is_leaf):
            return value
        return self._weights.setdefault(value, value.data)

    def _as_size(self, value: object) -> object:
        if type(value) is not int or value <= 0 or value % self._batch:
            return value
        multiple = value // self._batch
        return self._traced_batch if multiple == 1 else self._traced_batch * multiple

    def _refuse(self, cause: str) -> None:
        frame = calling_line(outside=__file__)
        code = f": {frame.line}" if frame.line else ""
        self.leak = ExportError(
            f"{frame.name!r} cannot be traced: it {cause} ({Path(frame.filename).name}, line"
            f" {frame.lineno}{code}). The model would keep one state's result for every state."
            " Write the hook or net with torch operations, such as torch.where in place of `if`;"
            " or give the function to the env as a rule, and let the game send the mask."
        )
        raise self.leak


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def _mapped(fn: Callable[[object], object], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(fn, item) for key, item in value.items()}
    if type(value) in (list, tuple, torch.Size):
        items = [_mapped(fn, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return fn(value)
