"""Takes the gradient of a loss: by autograd, or from a graph of the calls that autograd made."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from torchspecs._compat.torch_modules import Fingerprint, is_unaltered, parts_of
from torchspecs.kernels.static_graph import NotStaticError, StaticGraph
from torchspecs.networks.recurrent import RecurrentNetwork
from torchspecs.networks.shaped.base import ShapedNet
from torchspecs.spec.batch import Batch

Figures = dict[str, Tensor]
# From a minibatch to the scalar to minimise, and to what is reported about it.
Loss = Callable[[Batch], tuple[Tensor, Figures]]

# torch's layers that make the same calls in every run, and in either mode.
_STATIC_LAYERS = {
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Identity, nn.Flatten),
    *(nn.Linear, nn.Embedding, nn.LayerNorm),
    *(nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Sigmoid),
}
# Our networks whose calls follow their inputs' values.
_DYNAMIC_NETWORKS = ShapedNet, RecurrentNetwork
_MOST_GRAPHS = 8


class Recorded:
    """A function of a batch, which runs as a `StaticGraph` where no code of a user's is in it.

    It is recorded once per shape of batch, and while it is, `is_eager()` is False. So whatever
    varies must be a tensor: an entry of the batch, or one that is changed in place.

    Args:
        function: A pure function of the batch and the weights.
        modules: All that it runs, target networks and normalisers included.
        may_record: False if `function` itself calls a user's function.
    """

    def __init__(
        self,
        function: Callable[[Batch], Figures],
        modules: Iterable[nn.Module],
        *,
        may_record: bool = True,
    ) -> None:
        self.modules = nn.ModuleList(modules)
        self._function = function
        self._may_record = may_record
        self._start_again()

    def refresh(self) -> None:
        """Call it before each update: a callback may have frozen, moved or hooked a layer."""
        if not self._fingerprint.holds():
            self._start_again()

    def _start_again(self) -> None:
        self._fingerprint = Fingerprint(self.modules)
        self._graphs: dict[object, tuple[list[str], StaticGraph]] = {}
        self.is_recorded = self._may_record and _is_static(self.modules)

    def __call__(self, batch: Batch, rows: Tensor | None = None) -> Figures:
        """The results for `batch` or its `rows`, without gradients, until the next call."""
        results = self.replayed(batch, rows)
        if results is not None:
            return results
        with torch.no_grad():
            return self._function(batch if rows is None else batch.rows(rows))

    def replayed(self, batch: Batch, rows: Tensor | None) -> Figures | None:
        """The results from a graph; None if the function has to run as itself."""
        if not self.is_recorded:
            return None
        batch = batch.like({key: each for key, each in batch.items() if isinstance(each, Tensor)})
        size = batch.batch_size[:1] if rows is None else rows.shape
        layout = (size, *[(key, value.shape[1:], value.dtype) for key, value in batch.items()])
        try:
            found = self._graphs.pop(layout, None) or self._record(batch, rows)
        except NotStaticError:
            self.is_recorded = False
            return None
        self._graphs[layout] = found  # The one that has been idle longest comes first.
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        names, graph = found
        return dict(zip(names, graph(*batch.values(), rows=rows), strict=True))

    def _record(self, batch: Batch, rows: Tensor | None) -> tuple[list[str], StaticGraph]:
        example = batch if rows is None else batch.rows(rows)
        names: list[str] = []

        @torch.no_grad()
        def on_tensors(*entries: Tensor) -> list[Tensor]:
            results = self._function(example.like(dict(zip(example, entries, strict=True))))
            names.extend(results)
            return list(results.values())

        return names, StaticGraph(on_tensors, example.values())


class Gradient:
    """Adds the gradient of `loss` to the `grad` of each weight of `modules`.

    The loss and its backward pass are `Recorded` together where they can be, on the same terms.
    """

    def __init__(
        self, loss: Loss, modules: Iterable[nn.Module], *, may_record: bool = True
    ) -> None:
        self._loss = loss
        self._recorded = Recorded(self._figures_and_gradients, modules, may_record=may_record)
        self._weights: dict[str, nn.Parameter] = {}

    @property
    def is_recorded(self) -> bool:
        return self._recorded.is_recorded

    def refresh(self) -> None:
        """Call it before each update: a callback may have frozen, moved or hooked a layer."""
        self._recorded.refresh()

    def backward(self, batch: Batch, rows: Tensor | None = None) -> Figures:
        """Add the gradient on `batch`, or its `rows`. The figures hold until the next call."""
        for weight in self._weights.values():
            if weight.grad is not None:  # It may lie in the memory of the graph that runs next.
                weight.grad = weight.grad.clone()
        results = self._recorded.replayed(batch, rows)
        # A graph has none of the checks that would say why a loss is not finite.
        if results is None or not math.isfinite(results["loss"]):
            return self._by_autograd(batch if rows is None else batch.rows(rows))
        for name, weight in self._weights.items():
            gradient = results.pop(name, None)
            if gradient is not None:
                weight.grad = gradient if weight.grad is None else weight.grad + gradient
        return results

    @torch.enable_grad()
    def _by_autograd(self, minibatch: Batch) -> Figures:
        loss, figures = self._loss(minibatch)
        if loss.requires_grad:
            loss.backward()
        return {name: value.detach() for name, value in {**figures, "loss": loss}.items()}

    @torch.enable_grad()
    def _figures_and_gradients(self, minibatch: Batch) -> Figures:
        """The gradients go by the names of their weights."""
        named = self._recorded.modules.named_parameters()
        self._weights = {name: weight for name, weight in named if weight.requires_grad}
        loss, figures = self._loss(minibatch)
        gradients = {}
        if loss.requires_grad:
            found = torch.autograd.grad(loss, list(self._weights.values()), allow_unused=True)
            pairs = zip(self._weights, found, strict=True)
            gradients = {name: gradient for name, gradient in pairs if gradient is not None}
        return {**figures, "loss": loss, **gradients}


def padded_size(rows: int) -> int:
    """At most an eighth more rows, so that minibatches of varying size share a few graphs."""
    step = max(8, 2 ** rows.bit_length() // 16)
    return math.ceil(rows / step) * step


def _is_static(module: nn.Module) -> bool:
    """Whether all its parts are ours or torch's plain layers, without hooks, on the CPU."""
    for part in parts_of([module]):
        is_ours = type(part).__module__.startswith("torchspecs.")
        is_known = is_ours or type(part) in _STATIC_LAYERS
        if not is_known or isinstance(part, _DYNAMIC_NETWORKS) or not is_unaltered(part):
            return False
    plain = all(type(weight) is nn.Parameter and weight.is_cpu for weight in module.parameters())
    return plain and not torch.is_autocast_enabled("cpu")
