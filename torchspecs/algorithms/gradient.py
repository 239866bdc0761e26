"""Takes the gradient of a loss: by autograd, or from a graph of the calls that autograd made."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchspecs._compat.torch_modules import Fingerprint
from torchspecs.kernels.static_graph import NotStaticError, StaticGraph, UnexpectedValueError
from torchspecs.policy.recorded_net import is_static
from torchspecs.spec.batch import Batch, Key

Figures = dict[str, Tensor]
# From a minibatch to the scalar to minimise, and to what is reported about it.
Loss = Callable[[Batch], tuple[Tensor, Figures]]
# Adds the gradient on the rows at these indices.
Backward = Callable[[Tensor], Figures]

_MOST_GRAPHS = 8


class _Recording(NamedTuple):
    """A graph whose results are these figures, then the gradients of these weights and entries."""

    graph: StaticGraph
    figures: list[str]
    weights: list[nn.Parameter]
    keys: list[Key]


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

    def backward(self, batch: Batch) -> Figures:
        """Add the gradient on `batch`. An entry that requires one, which `loss` must use, gets it.

        Returns the figures and "loss", which the next call may overwrite.
        """
        tensors = _tensors_of(batch)
        figures = None
        if recording := self._recording_for(tensors):
            figures = _replayed(recording, partial(recording.graph, *tensors.values()), batch)
        return figures or self._by_autograd(batch)

    def on_rows_of(self, batch: Batch) -> Backward:
        """`backward` on the rows at some indices, until `refresh` finds a change.

        No entry requires a gradient.
        """
        tensors = _tensors_of(batch)
        by_size: dict[int, tuple[_Recording, Callable[[Tensor], list[Tensor]]]] = {}

        def backward(rows: Tensor) -> Figures:
            size = rows.numel()
            is_new = self.is_recorded and size not in by_size
            if is_new and (recording := self._recording_for(tensors, rows)):
                by_size[size] = recording, recording.graph.on_rows_of(*tensors.values())
            figures = None
            if size in by_size:
                recording, run = by_size[size]
                figures = _replayed(recording, partial(run, rows), batch)
            return figures or self._by_autograd(batch.rows(rows))

        return backward

    def _by_autograd(self, batch: Batch) -> Figures:
        with torch.enable_grad():
            loss, figures = self._loss(batch)
        if loss.requires_grad:
            loss.backward()
        return {name: value.detach() for name, value in {**figures, "loss": loss}.items()}

    def _recording_for(self, batch: Batch, rows: Tensor | None = None) -> _Recording | None:
        if not self.is_recorded:
            return None
        size = batch.batch_size[:1] if rows is None else rows.shape
        kinds = [
            (key, each.shape[1:], each.dtype, each.requires_grad) for key, each in batch.items()
        ]
        layout = (size, *kinds)
        recording = self._recordings.pop(layout, None)
        try:
            recording = recording or self._record(batch if rows is None else batch.rows(rows))
        except NotStaticError:
            self.is_recorded = False
            return None
        self._recordings[layout] = recording  # The one that has been idle longest comes first.
        if len(self._recordings) > _MOST_GRAPHS:
            del self._recordings[next(iter(self._recordings))]
        return recording

    def _record(self, example: Batch) -> _Recording:
        trainable = [weight for weight in self._modules.parameters() if weight.requires_grad]
        keys = [key for key, entry in example.items() if entry.requires_grad]
        names: list[str] = []
        weights: list[nn.Parameter] = []

        @torch.enable_grad()
        def figures_and_gradients(*entries: Tensor) -> list[Tensor]:
            batch = example.like(dict(zip(example, entries, strict=True)))
            computed = [batch[key].requires_grad_() for key in keys]
            loss, figures = self._loss(batch)
            names.extend([*figures, "loss"])
            results = [*figures.values(), loss]
            if loss.requires_grad:
                gradients = torch.autograd.grad(loss, [*trainable, *computed], allow_unused=True)
                for weight, gradient in zip(trainable, gradients, strict=False):
                    if gradient is not None:
                        weights.append(weight)
                        results.append(gradient)
                results += gradients[len(trainable) :]
            return results

        return _Recording(
            StaticGraph(figures_and_gradients, example.values()), names, weights, keys
        )


def _tensors_of(batch: Batch) -> Batch:
    return batch.like({key: each for key, each in batch.items() if isinstance(each, Tensor)})


def _replayed(
    recording: _Recording, run: Callable[[], list[Tensor]], batch: Batch
) -> Figures | None:
    """None where the graph does not hold, or the loss is not finite: it could not say why."""
    for weight in recording.weights:
        if weight.grad is not None:  # It may lie in the graph's own memory.
            weight.grad = weight.grad.clone()
    try:
        results = iter(run())
    except UnexpectedValueError:
        return None
    figures = dict(zip(recording.figures, results, strict=False))
    if not math.isfinite(figures["loss"]):
        return None
    for weight, gradient in zip(recording.weights, results, strict=False):
        weight.grad = gradient if weight.grad is None else weight.grad + gradient
    if recording.keys:
        torch.autograd.backward([batch[key] for key in recording.keys], list(results))
    return figures


def padded_size(rows: int) -> int:
    """At most an eighth more rows, so that minibatches of varying size share a few graphs."""
    step = max(8, 2 ** rows.bit_length() // 16)
    return math.ceil(rows / step) * step
