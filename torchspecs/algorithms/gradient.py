"""Takes the gradient of a loss: by autograd, or from a graph of the calls that autograd made."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchspecs._compat.torch_modules import Fingerprint
from torchspecs.kernels.static_graph import NotStaticError, StaticGraph
from torchspecs.policy.recorded_net import is_static
from torchspecs.spec.batch import Batch

Figures = dict[str, Tensor]
# From a minibatch to the scalar to minimise, and to what is reported about it.
Loss = Callable[[Batch], tuple[Tensor, Figures]]

_MOST_GRAPHS = 8


class _Recording(NamedTuple):
    """A graph whose results are these figures, and then the gradients of these weights."""

    graph: StaticGraph
    figures: list[str]
    weights: list[nn.Parameter]


class Gradient:
    """Adds the gradient of `loss` to the `grad` of each weight of `modules`.

    Where no code of a user's can run in it, the loss and its backward pass are recorded as a
    `StaticGraph`, once per shape of minibatch. So whatever varies must be a tensor: an entry of the
    minibatch, or one that is changed in place. While it is recorded, `is_eager()` is False.

    Args:
        loss: A pure function of the minibatch and the weights.
        modules: All that `loss` runs, target networks and normalisers included.
        may_record: False if `loss` itself calls a user's function.
    """

    def __init__(
        self, loss: Loss, modules: Iterable[nn.Module], *, may_record: bool = True
    ) -> None:
        self._loss = loss
        self._modules = nn.ModuleList(modules)
        self._may_record = may_record
        self._start_again()

    def refresh(self) -> bool:
        """Call it before each update. True if a callback has frozen, moved or hooked a layer."""
        # Each weight's `grad` is a graph's result, which moving the module moves too.
        is_intact = all(recording.graph.is_intact() for recording in self._recordings.values())
        has_changed = not (is_intact and self._fingerprint.holds())
        if has_changed:
            self._start_again()
        return has_changed

    def _start_again(self) -> None:
        self._fingerprint = Fingerprint(self._modules)
        self._recordings: dict[object, _Recording] = {}
        self.is_recorded = self._may_record and is_static(self._modules)

    def backward(self, batch: Batch, rows: Tensor | None = None) -> Figures:
        """Add the gradient on `batch`, or on its `rows`.

        Returns the figures and "loss", which the next call may overwrite.
        """
        if self.is_recorded:
            try:
                figures = self._replayed(batch, rows)
            except NotStaticError:
                self.is_recorded = False
            else:
                if figures is not None:
                    return figures
        with torch.enable_grad():
            loss, figures = self._loss(batch if rows is None else batch.rows(rows))
        if loss.requires_grad:
            loss.backward()
        return {name: value.detach() for name, value in {**figures, "loss": loss}.items()}

    def _replayed(self, batch: Batch, rows: Tensor | None) -> Figures | None:
        """None if the loss is not finite: a graph has none of the checks that would say why."""
        batch = batch.like({key: each for key, each in batch.items() if isinstance(each, Tensor)})
        graph, names, weights = self._recording_for(batch, rows)
        for weight in weights:
            if weight.grad is not None:  # It may lie in the graph's own memory.
                weight.grad = weight.grad.clone()
        results = graph(*batch.values(), rows=rows)
        figures = dict(zip(names, results, strict=False))
        if not math.isfinite(figures["loss"]):
            return None
        for weight, gradient in zip(weights, results[len(names) :], strict=True):
            weight.grad = gradient if weight.grad is None else weight.grad + gradient
        return figures

    def _recording_for(self, batch: Batch, rows: Tensor | None) -> _Recording:
        size = batch.batch_size[:1] if rows is None else rows.shape
        layout = (size, *[(key, value.shape[1:], value.dtype) for key, value in batch.items()])
        recording = self._recordings.pop(layout, None)
        if recording is None:
            recording = self._record(batch if rows is None else batch.rows(rows))
        self._recordings[layout] = recording  # The one that has been idle longest comes first.
        if len(self._recordings) > _MOST_GRAPHS:
            del self._recordings[next(iter(self._recordings))]
        return recording

    def _record(self, example: Batch) -> _Recording:
        trainable = [weight for weight in self._modules.parameters() if weight.requires_grad]
        names: list[str] = []
        weights: list[nn.Parameter] = []

        @torch.enable_grad()
        def figures_and_gradients(*entries: Tensor) -> list[Tensor]:
            loss, figures = self._loss(example.like(dict(zip(example, entries, strict=True))))
            names.extend([*figures, "loss"])
            results = [*figures.values(), loss]
            if loss.requires_grad:
                gradients = torch.autograd.grad(loss, trainable, allow_unused=True)
                for weight, gradient in zip(trainable, gradients, strict=True):
                    if gradient is not None:
                        weights.append(weight)
                        results.append(gradient)
            return results

        return _Recording(StaticGraph(figures_and_gradients, example.values()), names, weights)


def padded_size(rows: int) -> int:
    """At most an eighth more rows, so that minibatches of varying size share a few graphs."""
    step = max(8, 2 ** rows.bit_length() // 16)
    return math.ceil(rows / step) * step
