"""What depends on the internals of `torch.nn.Module`, of views, and of torch's ONNX exporter."""

import copy
import traceback
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import tensordict
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)
_Slot = tuple[dict[str, Any], str, Any]
_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_LIBRARIES = ("torch", "torchrl", "tensordict", "torchspecs")
_own_hooks = attrgetter(*(f"_{name}" for name in _HOOKS))
_global_hooks = attrgetter(*(f"_global_{name}" for name in _HOOKS))


def shallow_copy(module: Module) -> Module:
    """A copy on the same weights, whose submodules can be replaced without changing `module`."""
    view = copy.copy(module)
    view._modules = dict(module._modules)
    return view


def parts_of(modules: Iterable[object]) -> list[nn.Module]:
    """The modules among these and all inside them, faster than by `modules()`."""
    found: list[nn.Module] = []
    level = list(modules)
    while parts := [part for part in level if isinstance(part, nn.Module)]:
        found += parts
        level = [child for part in parts if part._modules for child in part._modules.values()]
    return found


def first_weight(module: nn.Module) -> Tensor | None:
    """`next(module.parameters(), None)`, in a fifth of the time."""
    for weight in module._parameters.values():
        if weight is not None:
            return weight
    for part in module._modules.values():
        if part is not None and (found := first_weight(part)) is not None:
            return found
    return None


def is_unaltered(module: nn.Module) -> bool:
    """Whether calling `module` runs its class's `forward`, and no hook on it or its weights."""
    return not (
        "forward" in vars(module)
        or any(_own_hooks(module))
        or any(_global_hooks(torch.nn.modules.module))
        or any(_has_hooks(weight) for weight in module._parameters.values() if weight is not None)
    )


def _has_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def layer_addresses(layers: nn.Sequential) -> list[object] | None:
    """Each activation's type, and where each weight lies in memory.

    None unless a call would do no more than run plain `Linear`, `Tanh` and `ReLU` layers in turn.
    """
    everywhere = torch.nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return None
    if torch.is_autocast_enabled("cpu"):
        return None
    found: list[object] = []
    for layer in (layers, *layers._modules.values()):
        own = vars(layer)
        if own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own:
            return None
        kind = type(layer)
        if kind is nn.Linear:
            weight = own["_parameters"].get("weight")
            bias = own["_parameters"].get("bias")
            if not (type(weight) is type(bias) is nn.Parameter and weight.layout is torch.strided):
                return None
            found += weight.data_ptr(), bias.data_ptr()
        elif kind is nn.Tanh or kind is nn.ReLU:
            found.append(kind)
        elif layer is not layers:
            return None
    return found


class Fingerprint:
    """Tells quickly whether a module still has the same parts, settings, hooks and memory."""

    def __init__(self, module: nn.Module) -> None:
        tables: list[Any] = list(_global_hooks(torch.nn.modules.module))
        for part in module.modules():
            tables += part._modules, part._parameters, part._buffers
            tables += _own_hooks(part)
        self._empty = [table for table in tables if not table]
        self._filled = [table.values() for table in tables if table]
        # Lazy and sparse weights have no memory to point to.
        self._weights = [
            weight
            for weight in (*module.parameters(), *module.buffers())
            if type(weight) in (nn.Parameter, Tensor) and weight.layout == torch.strided
        ]
        self._attributes = [vars(part) for part in module.modules()]
        # A notebook may give a user's class another `forward`, or reload its code.
        kinds = {type(part) for part in module.modules()}
        self._users = [kind for kind in kinds if kind.__module__.split(".")[0] not in _LIBRARIES]
        # torch's layers list their settings, such as a `negative_slope`, for TorchScript.
        self._settings = [
            (vars(part), name)
            for part in module.modules()
            for name in getattr(part, "__constants__", ())
            if isinstance(vars(part).get(name), int | float | str | None)
        ]
        # Holding the entries keeps their ids from being reused.
        self._entries = [list(entries) for entries in self._filled]
        self._taken = self._take()

    def _take(self) -> list[object]:
        found: list[object] = [attributes.get(name) for attributes, name in self._settings]
        found += map(id, chain.from_iterable(self._filled))
        found += ["forward" in attributes for attributes in self._attributes]
        found += [_forward_code(kind) for kind in self._users]
        found.append(torch.is_autocast_enabled("cpu"))
        for weight in self._weights:
            found += weight.requires_grad, _has_hooks(weight), weight.data_ptr()
        return found

    def holds(self) -> bool:
        return not any(self._empty) and self._take() == self._taken


def _forward_code(kind: type) -> object:
    """None where there is no Python function, as in TorchScript."""
    return getattr(getattr(kind, "forward", None), "__code__", None)


def storage_owner(value: Tensor) -> Tensor:
    """The tensor that a view looks into; any other tensor itself."""
    return value if value._base is None else value._base


def calling_line(outside: str) -> traceback.FrameSummary:
    """The user's line that led into torch, for a message. The file `outside` is skipped."""
    libraries = (str(Path(module.__file__ or "").parent) for module in (torch, tensordict))
    skipped = (*libraries, outside, __file__)
    return next(f for f in traceback.extract_stack()[::-1] if not f.filename.startswith(skipped))


def silence_onnx_log() -> None:
    """Turn off the log that the exporter turns on, which prints the whole graph upon an error."""
    torch._C._jit_set_onnx_log_enabled(False)


def using_weights(module: nn.Module, params: TensorDictBase) -> AbstractContextManager[Any]:
    """A context in which `module` runs on `params`.

    For a small net, tensordict's own swap costs as much as the forward pass. It is needed only for
    modules that keep their weights in a tensordict.
    """
    slots: list[_Slot] = []
    for key, weight in params.items(True, True):
        *path, name = (key,) if isinstance(key, str) else key
        owner: Any = module
        for step in path:
            owner = owner._modules[step]
            if isinstance(owner, TensorDictBase):
                return _swapped_by_tensordict(module, params)
        table = owner._parameters if name in owner._parameters else owner._buffers
        if table[name] is not weight:
            slots.append((table, name, weight))
    return swapped(slots) if slots else nullcontext()


@contextmanager
def _swapped_by_tensordict(module: nn.Module, params: TensorDictBase) -> Iterator[None]:
    """Its own context returns a tensordict on leaving, on which an `ExitStack` fails."""
    with params.to_module(module):
        yield


@contextmanager
def swapped(slots: list[_Slot]) -> Iterator[None]:
    """Within the block, each `(dict, key, value)` is set."""
    before = [(table, name, table[name]) for table, name, _ in slots]
    try:
        for table, name, weight in slots:
            table[name] = weight
        yield
    finally:
        for table, name, weight in before:
            table[name] = weight
