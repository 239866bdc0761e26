"""Switches dropout and BatchNorm's updates off, so that one state always gives one output."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TypeAlias

from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import BatchRenorm1d

from torchspecs._compat.torch_modules import parts_of

BatchNorm: TypeAlias = (
    nn.BatchNorm1d
    | nn.BatchNorm2d
    | nn.BatchNorm3d
    | nn.LazyBatchNorm1d
    | nn.LazyBatchNorm2d
    | nn.LazyBatchNorm3d
    | nn.SyncBatchNorm
    | BatchRenorm1d
)
# Common layers that ignore their mode. Switching one costs more than running it.
_MODELESS = {
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Identity, nn.Flatten),
    *(TensorDictModule, TensorDictSequential),
    *(nn.Linear, nn.Conv2d, nn.MaxPool2d, nn.Embedding, nn.LayerNorm),
    *(nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU),
}


def eval_mode(*owners: object) -> AbstractContextManager[None]:
    """For those of `owners` that are modules. Each part then gets its own mode back.

    One thread may enter it again and again, for as long as the modules keep their parts.
    """
    return _EvalMode(owners)


class _EvalMode:
    def __init__(self, owners: Iterable[object]) -> None:
        self._parts = _parts_with_a_mode(owners)
        # cuDNN's RNNs give gradients only in train mode, so they just lose their dropout.
        self._rnns = [part for part in self._parts if isinstance(part, nn.RNNBase)]

    def __enter__(self) -> None:
        self._settings = [(rnn, rnn.training, rnn.dropout) for rnn in self._rnns]
        self._training = [part for part in self._parts if part.training]
        for part in self._training:
            _set_training(part, False)
        for rnn in self._rnns:
            rnn.training = True
            rnn.dropout = 0.0

    def __exit__(self, *_: object) -> None:
        for part in self._training:
            _set_training(part, True)
        for rnn, was_training, rate in self._settings:
            rnn.training = was_training
            rnn.dropout = rate


def _set_training(part: nn.Module, on: bool) -> None:
    if "training" in vars(part):  # A module's own `__setattr__` takes as long as a small layer.
        vars(part)["training"] = on
    else:
        part.training = on


def set_eval_mode(module: nn.Module) -> None:
    """`module.eval()`, except for the RNNs that it makes no difference to, as cuDNN needs."""
    for part in module.modules():
        part.training = isinstance(part, nn.RNNBase) and not part.dropout


def _parts_with_a_mode(owners: Iterable[object]) -> list[nn.Module]:
    return [part for part in parts_of(owners) if _may_have_a_mode(type(part))]


def _may_have_a_mode(kind: type) -> bool:
    return kind not in _MODELESS and not kind.__module__.startswith("torchspecs.networks.")


def batch_norms(module: nn.Module) -> list[BatchNorm]:
    """The BatchNorm layers."""
    return [part for part in _parts_with_a_mode([module]) if isinstance(part, BatchNorm)]


def tracks_statistics(layer: BatchNorm) -> bool:
    """Whether a BatchNorm layer ignores the rest of the batch in eval mode."""
    return layer.running_mean is not None


def has_statistics(layer: BatchNorm) -> bool:
    """Whether a BatchNorm layer's running statistics have ever been fitted."""
    mean = layer.running_mean
    variance = layer.running_var
    if mean is None or variance is None or nn.parameter.is_lazy(mean):
        return False
    return bool(mean.any() or (variance != 1).any())
