"""Replays the draw from an `ActionDistribution`, whose many small calls cost more than a net."""

import threading
from collections.abc import Callable

import numpy as np
from torch import Tensor

from torchspecs._compat.torch import is_plain_cpu
from torchspecs.kernels.branch_arrays import all_true
from torchspecs.kernels.graph_cache import recorded
from torchspecs.kernels.static_graph import StaticGraph, UnexpectedValueError
from torchspecs.masks.constraints import Constraints
from torchspecs.spec.groups import Group

# From scores, constraints and `greedy` to each part of the action, and last its log-probability.
Choose = Callable[[Tensor, Constraints, bool], list[Tensor]]
_MOST_GRAPHS = 8


class RecordedChoice:
    """The graphs of one actor's choice, for branches that do not depend on each other."""

    def __init__(self) -> None:
        # None for what cannot be recorded.
        self._graphs: dict[tuple[object, ...], StaticGraph | None] = {}

    def __reduce__(self) -> tuple[type["RecordedChoice"], tuple[()]]:
        """A graph's steps point into its own memory, so a copy records anew."""
        return RecordedChoice, ()

    def __call__(
        self, choose: Choose, group: Group, scores: Tensor, constraints: Constraints, greedy: bool
    ) -> list[Tensor] | None:
        """What `choose` gives for the group; None where it must run itself, as to raise."""
        if not is_plain_cpu(scores):
            return None
        limits = [limit for limit in constraints if limit is not None]
        kinds = [None if limit is None else (limit.shape, limit.dtype) for limit in constraints]
        scaling = group.scales_to_huge_bounds  # Loading a state dict may change it.
        signature = (threading.get_ident(), greedy, scaling, scores.shape, scores.dtype, *kinds)
        if signature not in self._graphs and len(self._graphs) < _MOST_GRAPHS:
            self._graphs[signature] = _record(choose, scores, constraints, greedy)
        graph = self._graphs.get(signature)
        if graph is None:
            return None
        try:
            results = graph(scores, *limits)
        except UnexpectedValueError:
            return None
        if not all_true(np.isfinite(results[-1].numpy())):
            return None
        return [result.clone() for result in results]


def _record(
    choose: Choose, scores: Tensor, constraints: Constraints, greedy: bool
) -> StaticGraph | None:
    given = {name: limit for name, limit in constraints._asdict().items() if limit is not None}

    def choice(scores: Tensor, *limits: Tensor) -> list[Tensor]:
        return choose(scores, Constraints(**dict(zip(given, limits, strict=True))), greedy)

    return recorded(choice, [scores, *given.values()])
