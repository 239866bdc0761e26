"""Watches the ATen calls that a piece of code makes, those of its backward pass included."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Operator: TypeAlias = torch._ops.OpOverload
# Gets an operator, its positional and keyword arguments, and its result.
Listener = Callable[[Operator, tuple[object, ...], dict[str, object], object], None]


class WatchedCalls(TorchDispatchMode):
    """A context in which each call runs as usual, and is then passed to `listener`."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """No compiler runs in here, and torch's guard against one costs more than most calls."""
        return False

    def __torch_dispatch__(
        self,
        func: Operator,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self._listener(func, args, kwargs, result)
        return result


def works_in_place(operator: Operator) -> bool:
    """Whether the operator changes one of its arguments."""
    return bool(operator._schema.is_mutable)
