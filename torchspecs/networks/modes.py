"""Switches dropout and BatchNorm's updates off, so that one state always gives one output."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torchrl.modules import BatchRenorm1d

_BATCH_NORMS = (
    nn.BatchNorm1d,
    nn.BatchNorm2d,
    nn.BatchNorm3d,
    nn.LazyBatchNorm1d,
    nn.LazyBatchNorm2d,
    nn.LazyBatchNorm3d,
    nn.SyncBatchNorm,
    BatchRenorm1d,
)


@contextmanager
def eval_mode(*owners: Any) -> Iterator[None]:
    """For those of `owners` that are modules. Each part then gets its own mode back."""
    modules = (owner for owner in owners if isinstance(owner, nn.Module))
    training = [part for module in modules for part in module.modules() if part.training]
    # cuDNN's RNNs give gradients only in train mode, so they just lose their dropout.
    rates = [(part, part.dropout) for part in training if isinstance(part, nn.RNNBase)]
    others = [part for part in training if not isinstance(part, nn.RNNBase)]
    for part in others:
        part.training = False
    for rnn, _ in rates:
        rnn.dropout = 0.0
    try:
        yield
    finally:
        for part in others:
            part.training = True
        for rnn, rate in rates:
            rnn.dropout = rate


def set_eval_mode(module: nn.Module) -> None:
    """`eval_mode`, for good."""
    for part in module.modules():
        part.training = isinstance(part, nn.RNNBase)
        if isinstance(part, nn.RNNBase):
            part.dropout = 0.0


def batch_norms(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The BatchNorm layers, with their names."""
    return [(name, part) for name, part in module.named_modules() if isinstance(part, _BATCH_NORMS)]


def tracks_statistics(layer: Any) -> bool:
    """Whether a BatchNorm layer ignores the rest of the batch in eval mode."""
    return layer.running_mean is not None


def has_statistics(layer: Any) -> bool:
    """Whether a BatchNorm layer's running statistics have ever been fitted."""
    if not tracks_statistics(layer) or nn.parameter.is_lazy(layer.running_mean):
        return False
    return bool(layer.running_mean.any() or (layer.running_var != 1).any())
