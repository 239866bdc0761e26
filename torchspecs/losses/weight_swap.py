"""Runs a module on other weights, such as its target copy's."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from tensordict import TensorDictBase
from torch import nn

from torchspecs.actions.groups import as_path

_Slot = tuple[dict[str, Any], str, Any]


def holding(module: nn.Module, params: TensorDictBase) -> AbstractContextManager[Any]:
    """A context in which `module` runs on `params`.

    For a small net, tensordict's own swap costs as much as the forward pass. It is needed only for
    modules that keep their weights in a tensordict.
    """
    slots: list[_Slot] = []
    for key, weight in params.items(True, True):
        *path, name = as_path(key)
        owner: Any = module
        for step in path:
            owner = owner._modules[step]
            if isinstance(owner, TensorDictBase):
                return params.to_module(module)
        table = owner._parameters if name in owner._parameters else owner._buffers
        if table[name] is not weight:
            slots.append((table, name, weight))
    return _swapped(slots) if slots else nullcontext()


@contextmanager
def _swapped(slots: list[_Slot]) -> Iterator[None]:
    before = [(table, name, table[name]) for table, name, _ in slots]
    try:
        for table, name, weight in slots:
            table[name] = weight
        yield
    finally:
        for table, name, weight in before:
            table[name] = weight
