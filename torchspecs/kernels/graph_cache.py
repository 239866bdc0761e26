"""Keeps the `StaticGraph`s of the functions that run one module, by the shapes of their inputs."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from torchspecs._compat.torch_modules import Fingerprint
from torchspecs.kernels.static_graph import NotStaticError, StaticGraph, UnexpectedValueError

_MOST_GRAPHS_PER_FUNCTION = 8


class GraphCache:
    """For one module, whose weights may change in place. Nothing else about it may."""

    def __init__(self) -> None:
        # By function, and then by thread and inputs. None for what cannot be recorded.
        self._graphs: dict[Hashable, dict[Hashable, StaticGraph | None]] = defaultdict(dict)

    @classmethod
    def of(cls, module: nn.Module, is_static: Callable[[nn.Module], bool]) -> "GraphCache | None":
        """The cache for the module as it is now; None unless it `is_static`."""
        known = _caches.get(module)
        if known is None or not known[0].holds():
            known = _caches[module] = Fingerprint(module), (cls() if is_static(module) else None)
        return known[1]

    def run(
        self, name: Hashable, function: Callable[..., Tensor], inputs: Sequence[Tensor]
    ) -> Tensor:
        """`function(*inputs)`, without gradients. The next run overwrites it.

        `name` tells the function from the module's others.
        """
        signature: tuple[object, ...] = (threading.get_ident(),)
        for value in inputs:
            if type(value) is not Tensor:
                return _computed(function, inputs)
            signature += (value.shape, value.dtype)
        graphs = self._graphs[name]
        graph = graphs.get(signature)
        if graph is None:
            result = _computed(function, inputs)  # It raises for inputs that do not fit.
            if signature in graphs or len(graphs) == _MOST_GRAPHS_PER_FUNCTION:
                return result
            graph = graphs[signature] = _recorded(function, inputs)
            if graph is None:
                return result
        try:
            return graph(*inputs)[0]
        except UnexpectedValueError:
            return _computed(function, inputs)


def _computed(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
    with torch.no_grad():
        return function(*inputs)


def _recorded(function: Callable[..., Tensor], examples: Sequence[Tensor]) -> StaticGraph | None:
    try:
        with torch.inference_mode(False), torch.no_grad():
            return StaticGraph(lambda *inputs: [function(*inputs)], examples)
    except NotStaticError:
        return None


# Kept apart from the module: in a copy of it, the graphs would not follow the copied weights.
_caches: WeakKeyDictionary[nn.Module, tuple[Fingerprint, GraphCache | None]] = WeakKeyDictionary()
