"""Replays a loss, whose tensordicts, modules and autograd cost more than its arithmetic."""

import math
import operator
from collections.abc import Iterable

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import LossModule

from torchspecs._attached import Attached
from torchspecs._compat.torch import is_eager
from torchspecs._compat.torch_modules import Fingerprint
from torchspecs.kernels.graph_autograd import ReplayedFunction
from torchspecs.policy.recorded_net import is_static
from torchspecs.spec.batch import Batch, Key
from torchspecs.spec.tensordicts import as_batch, as_tensordict

Terms = dict[str, Tensor]


class ReplayedLoss(LossModule):
    """A loss whose `_terms` are a pure function of a batch, its weights and its settings."""

    def _terms(self, td: TensorDictBase) -> Terms:
        """The outputs. Those to minimise have names that start with "loss"."""
        raise NotImplementedError

    def _keys_read(self) -> Iterable[Key]:
        """The entries that `_terms` may read."""
        raise NotImplementedError

    def _networks_run(self) -> list[nn.Module] | None:
        """None if `_terms` may also run a user's function, or change a state."""
        raise NotImplementedError

    def _fast_terms(self, td: TensorDictBase) -> Terms:
        """`_terms`, up to rounding."""
        if not is_eager():
            return self._terms(td)
        slot = _replays.of(self)
        if slot.value is None or not slot.value.holds():
            slot.value = _Replay(self)
        return slot.value(td) or self._terms(td)


class _Replay:
    """One loss's graphs, for as long as its settings and its modules stay as they are."""

    def __init__(self, loss: ReplayedLoss) -> None:
        self._loss = loss
        self._fingerprint = Fingerprint(loss)
        parts = (loss, loss.tensor_keys, *loss.children())
        self._tables = [vars(part) for part in parts]
        self._settings = self._current_settings()
        networks = loss._networks_run()
        self._is_static = networks is not None and all(map(is_static, networks))
        self._is_static &= not any(map(_has_replaced_method, parts))
        self._keys = list(loss._keys_read())
        self._functions: dict[object, tuple[ReplayedFunction, list[str]]] = {}

    def _current_settings(self) -> list[object]:
        return [value for table in self._tables for value in table.values()]

    def holds(self) -> bool:
        settings = self._current_settings()
        is_same = len(settings) == len(self._settings)
        is_same &= all(map(operator.is_, settings, self._settings))
        return is_same and self._fingerprint.holds()

    def __call__(self, td: TensorDictBase) -> Terms | None:
        """None if the loss is to run itself."""
        if not self._is_static:
            return None
        batch = as_batch(td).select(self._keys)
        layout = (len(batch.batch_size), *batch, *batch.agent_axes.items())
        if layout not in self._functions:
            self._functions[layout] = self._function_for(batch)
        function, names = self._functions[layout]
        results = function(*batch.values())
        # A graph has none of the checks that would say why a loss is not finite.
        if results is None or not math.isfinite(results[-1]):
            return None
        return dict(zip(names, results, strict=False))

    def _function_for(self, example: Batch) -> tuple[ReplayedFunction, list[str]]:
        """From the entries of such a batch to the terms with these names, and then their sum."""
        loss = self._loss
        keys = list(example)
        axes = len(example.batch_size)
        agent_axes = example.agent_axes
        names: list[str] = []

        def terms_and_sum(*entries: Tensor) -> list[Tensor]:
            batch = Batch(zip(keys, entries, strict=True), entries[0].shape[:axes], agent_axes)
            terms = loss._terms(as_tensordict(batch))
            names[:] = terms
            losses = [terms[name].detach().flatten() for name in names if name.startswith("loss")]
            return [*terms.values(), torch.cat(losses).sum()]

        return ReplayedFunction(terms_and_sum, loss.parameters()), names


def _has_replaced_method(part: object) -> bool:
    return any(callable(getattr(type(part), name, None)) for name in vars(part))


_replays = Attached[_Replay]("_replay")
