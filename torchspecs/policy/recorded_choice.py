"""Replays the draw from an `ActionDistribution`, whose many small calls cost more than a net."""

import threading
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchspecs._compat.torch import is_plain_cpu
from torchspecs.kernels.branch_arrays import all_true
from torchspecs.kernels.static_graph import NotStaticError, StaticGraph, UnexpectedValueError
from torchspecs.masks.constraints import Constraints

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
        self, choose: Choose, scores: Tensor, constraints: Constraints, greedy: bool, setting: bool
    ) -> list[Tensor] | None:
        """What `choose` gives; None where it must run itself, as to say what is wrong.

        `setting` is what else `choose` reads that may change.
        """
        if not is_plain_cpu(scores):
            return None
        limits = [limit for limit in constraints if limit is not None]
        kinds = [None if limit is None else (limit.shape, limit.dtype) for limit in constraints]
        signature = (threading.get_ident(), greedy, setting, scores.shape, scores.dtype, *kinds)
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

    try:
        with torch.inference_mode(False), torch.no_grad():
            return StaticGraph(choice, [scores, *given.values()])
    except NotStaticError:
        return None
