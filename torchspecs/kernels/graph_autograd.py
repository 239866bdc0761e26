"""Puts a function that is replayed as a `StaticGraph` into autograd's graph, as one node.

The forward pass is one graph, which also gives the tensors that autograd would save. The backward
pass is another, which reads them where they lie. So a caller may weigh the results in any way.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, saved_tensors_hooks

from torchspecs._compat.torch import is_batched_gradient, is_eager, times_changed
from torchspecs.kernels.static_graph import NotStaticError, StaticGraph, UnexpectedValueError

Function = Callable[..., Sequence[Tensor]]
Gradients = Sequence[Tensor | None]

_MOST_SHAPES = 8
# A loop holds its last results while it computes the next, so it needs two.
_MOST_PASSES_PER_SHAPE = 3
# Each pass keeps its activations. Beyond this many inputs, that costs more than the calls do.
_MOST_ENTRIES = 2**20


class ReplayedFunction:
    """`function` of CPU tensors, as `StaticGraph` takes one, with gradients for `weights`."""

    def __init__(self, function: Function, weights: Iterable[Tensor]) -> None:
        self._function = function
        self._weights = [weight for weight in weights if weight.requires_grad]
        self._passes: dict[object, list[_Pass]] = {}
        self._is_static = True

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor] | None:
        """The results, which the caller owns; None if it is to run the function itself."""
        is_plain = all(type(each) is Tensor and not each.requires_grad for each in inputs)
        if not (self._is_static and is_plain and is_eager()) or torch.is_inference_mode_enabled():
            return None
        if sum(each.numel() for each in inputs) > _MOST_ENTRIES:
            return None
        try:
            free = self._free_pass(inputs)
            return None if free is None else _Replay.apply(free.lend(inputs), *self._weights)
        except UnexpectedValueError:
            return None
        except NotStaticError:
            self._is_static = False
            return None

    def _free_pass(self, inputs: Sequence[Tensor]) -> "_Pass | None":
        """One whose saved tensors no backward pass can ask for any more."""
        layout = (threading.get_ident(), *[(each.shape, each.dtype) for each in inputs])
        if layout not in self._passes:
            if len(self._passes) == _MOST_SHAPES:
                return None
            self._function(*inputs)  # Its checks are off while it is recorded.
            self._passes[layout] = []
        passes = self._passes[layout]
        free = next((each for each in passes if each.is_free()), None)
        if free is None and len(passes) < _MOST_PASSES_PER_SHAPE:
            free = _Pass(self._function, inputs, self._weights)
            passes.append(free)
        return free


@dataclass(eq=False)
class _Loan:
    """One call's hold on a pass, with how often each weight had been changed by then."""

    recorded: "_Pass"
    inputs: Sequence[Tensor]
    changes: list[int]


class _Pass:
    """The graphs of a forward pass and of its backward passes, on memory of their own."""

    def __init__(
        self, function: Function, examples: Sequence[Tensor], weights: list[Tensor]
    ) -> None:
        self._function = function
        self._weights = weights
        self._loan: Callable[[], _Loan | None] = lambda: None
        # By which results have a gradient: the graph, and the places of the weights that get one.
        self._backward: dict[tuple[bool, ...], tuple[Function, list[int]]] = {}
        self._traced: list[Tensor] = []
        saved: list[Tensor] = []
        changes: list[tuple[Tensor, int]] = []

        def pack(tensor: Tensor) -> int:
            saved.append(tensor.detach())
            changes.append((tensor, times_changed(tensor)))
            return len(saved) - 1

        def results_and_saved(*inputs: Tensor) -> list[Tensor]:
            with torch.enable_grad(), saved_tensors_hooks(pack, saved.__getitem__):
                self._traced += function(*inputs)
            return [*self._traced, *saved]

        self._forward = StaticGraph(results_and_saved, examples)
        _refuse_custom_nodes(self._traced)
        # Under these hooks autograd does not check this itself, and the gradient would be wrong.
        if any(times_changed(tensor) != count for tensor, count in changes):
            raise NotStaticError("a tensor that the gradient needs is changed in place")
        changes.clear()
        self._addresses = _addresses(weights)
        saved[:] = self._forward(*examples)[len(self._traced) :]
        self.is_differentiable = [result.requires_grad for result in self._traced]

    def is_free(self) -> bool:
        return self._loan() is None

    def lend(self, inputs: Sequence[Tensor]) -> _Loan:
        """The pass is taken for as long as this object lives."""
        loan = _Loan(self, inputs, [times_changed(weight) for weight in self._weights])
        self._loan = weakref.ref(loan)
        return loan

    def forward(self, loan: _Loan) -> list[Tensor]:
        results = self._forward(*loan.inputs)[: len(self._traced)]
        return [result.clone() for result in results]

    def backward(self, loan: _Loan, of_results: Gradients) -> Gradients:
        """Each weight's gradient; None for one that these results do not depend on."""
        used = tuple(each is not None for each in of_results)
        given = [each for each in of_results if each is not None]
        is_nested = (
            torch.is_grad_enabled() or not is_eager() or any(map(is_batched_gradient, given))
        )
        # It takes autograd's own graph to differentiate or map this pass, or to follow a weight.
        if is_nested or _addresses(self._weights) != self._addresses:
            with torch.enable_grad():
                results = self._function(*loan.inputs)
            gradients = self._by_autograd(results, used, given)
        else:
            gradients = self._replayed(used, given)
        for weight, gradient, changes in zip(self._weights, gradients, loan.changes, strict=True):
            if gradient is not None and times_changed(weight) != changes:
                raise RuntimeError(
                    "a weight that this gradient needs has been modified by an inplace operation,"
                    " such as an optimiser's step. Call backward() before that, or compute the"
                    " loss again."
                )
        return gradients

    def _replayed(self, used: tuple[bool, ...], given: list[Tensor]) -> Gradients:
        if used not in self._backward:
            self._backward[used] = self._record_backward(used, given)
        graph, places = self._backward[used]
        gradients: list[Tensor | None] = [None] * len(self._weights)
        for place, gradient in zip(places, graph(*given), strict=True):
            gradients[place] = gradient.clone()  # Autograd may keep it as the weight's `grad`.
        return gradients

    def _record_backward(
        self, used: tuple[bool, ...], examples: list[Tensor]
    ) -> tuple[Function, list[int]]:
        places: list[int] = []

        def gradients(*given: Tensor) -> list[Tensor]:
            found = self._by_autograd(self._traced, used, given)
            places[:] = [place for place, each in enumerate(found) if each is not None]
            return [each for each in found if each is not None]

        try:
            return StaticGraph(gradients, examples), places
        except NotStaticError:
            return gradients, places

    def _by_autograd(
        self, results: Sequence[Tensor], used: tuple[bool, ...], given: Sequence[Tensor]
    ) -> Gradients:
        return torch.autograd.grad(
            [result for result, is_used in zip(results, used, strict=True) if is_used],
            self._weights,
            given,
            retain_graph=True,
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )


def _addresses(weights: list[Tensor]) -> list[int]:
    return [weight.data_ptr() for weight in weights]


def _refuse_custom_nodes(results: Sequence[Tensor]) -> None:
    """A Python `autograd.Function` may keep tensors without saving them, which would go stale."""
    seen: set[Node] = set()
    waiting = [result.grad_fn for result in results]
    while waiting:
        node = waiting.pop()
        if isinstance(node, BackwardCFunction):
            raise NotStaticError(f"{type(node).__name__} has a backward pass of its own")
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]


class _Replay(torch.autograd.Function):
    """It saves nothing through autograd, so each result can have a backward pass of its own."""

    @staticmethod
    def forward(ctx: Any, loan: _Loan, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.loan = loan
        ctx.set_materialize_grads(False)
        results = loan.recorded.forward(loan)
        pairs = zip(results, loan.recorded.is_differentiable, strict=True)
        ctx.mark_non_differentiable(*(result for result, is_so in pairs if not is_so))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *of_results: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.loan.recorded.backward(ctx.loan, of_results)
