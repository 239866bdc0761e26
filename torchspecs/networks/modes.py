"""Switches dropout and BatchNorm's updates off for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def eval_mode(*owners: Any) -> Iterator[None]:
    """For those of `owners` that are modules. Each part then gets its own mode back."""
    modules = (owner for owner in owners if isinstance(owner, nn.Module))
    training = [part for module in modules for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True
