"""Keeps the `StaticGraph`s of the functions that run one module, by the shapes of their inputs."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchspecs._attached import Attached
from torchspecs._compat.torch_modules import Fingerprint
from torchspecs.kernels.static_graph import NotStaticError, StaticGraph, UnexpectedValueError

_MOST_GRAPHS_PER_FUNCTION = 8
# A larger graph gains little, and would hold its memory for as long as the module lives.
_MOST_BYTES = 2**24
# A module that changes more often, as when a loss swaps its weights, is not worth recording.
_MOST_CHANGES = 16


class GraphCache:
    """For one module, whose weights may change in place. Nothing else about it may."""

    def __init__(self) -> None:
        # By function, and then by thread and inputs. None for what cannot be recorded.
        self._graphs: dict[Hashable, dict[Hashable, StaticGraph | None]] = defaultdict(dict)

    @classmethod
    def of(cls, module: nn.Module, is_static: Callable[[nn.Module], bool]) -> "GraphCache | None":
        """The cache for the module as it is now; None unless it `is_static`."""
        slot = _caches.of(module)
        known = slot.value
        if known is not None and (known.changes == _MOST_CHANGES or known.fingerprint.holds()):
            return known.cache
        changes = 0 if known is None else known.changes + 1
        cache = cls() if changes < _MOST_CHANGES and is_static(module) else None
        slot.value = _Known(Fingerprint(module), cache, changes)
        return cache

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
            graph = graphs[signature] = recorded(lambda *given: [function(*given)], inputs)
            if graph is None:
                return result
        try:
            return graph(*inputs)[0]
        except UnexpectedValueError:
            return _computed(function, inputs)


def _computed(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
    with torch.no_grad():
        return function(*inputs)


def recorded(
    function: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor]
) -> StaticGraph | None:
    """The graph of a function without gradients; None if it has none, or too large a one."""
    try:
        with torch.inference_mode(False), torch.no_grad():
            graph = StaticGraph(function, examples)
    except NotStaticError:
        return None
    return graph if graph.size <= _MOST_BYTES else None


class _Known(NamedTuple):
    fingerprint: Fingerprint
    cache: GraphCache | None
    changes: int


# In a copy of a module, the graphs would not follow the copied weights.
_caches = Attached[_Known]("_graph_cache")
