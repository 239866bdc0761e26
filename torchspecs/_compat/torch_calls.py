"""Watches the ATen calls that a piece of code makes, those of its backward pass included."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TypeAlias

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Operator: TypeAlias = torch._ops.OpOverload
# Gets an operator, its positional and keyword arguments, and its result.
Listener = Callable[[Operator, tuple[object, ...], dict[str, object], object], None]
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

# What `to`, `reshape`, `softmax` and `log_softmax` come down to.
TO_COPY = torch.ops.aten._to_copy
UNSAFE_VIEW = torch.ops.aten._unsafe_view
SOFTMAX = torch.ops.aten._softmax
SOFTMAX_BACKWARD = torch.ops.aten._softmax_backward_data
LOG_SOFTMAX = torch.ops.aten._log_softmax
LOG_SOFTMAX_BACKWARD = torch.ops.aten._log_softmax_backward_data


class WatchedCalls(TorchDispatchMode):
    """A context in which each call runs as usual, and is then passed to `listener`.

    An operator that has one of the `stand_ins` runs that in its place.
    """

    def __init__(
        self, listener: Listener, stand_ins: Mapping[Operator, Callable[..., object]] | None = None
    ) -> None:
        super().__init__()
        self._listener = listener
        self._stand_ins = stand_ins or {}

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
        result = self._stand_ins.get(func, func)(*args, **kwargs)
        self._listener(func, args, kwargs, result)
        return result


def works_in_place(operator: Operator) -> bool:
    """Whether the operator changes one of its arguments."""
    return bool(operator._schema.is_mutable)


def named_arguments(
    operator: Operator, args: tuple[object, ...], kwargs: dict[str, object]
) -> dict[str, object]:
    """All of a call's arguments, defaults included, in the order and by the names of its schema."""
    named = dict(_defaults(operator))
    named.update(zip(list(named), args, strict=False))
    return named | kwargs


@cache
def _defaults(operator: Operator) -> list[tuple[str, object]]:
    return [(argument.name, argument.default_value) for argument in operator._schema.arguments]


class BasicCalls(WatchedCalls):
    """`WatchedCalls` that is shown the same calls in inference mode as outside it."""

    def __torch_dispatch__(
        self,
        func: Operator,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        with torch._C.DisableTorchFunction():
            # Elsewhere, autograd has already split an operator such as `linear` into its parts.
            if torch.is_inference_mode_enabled() and _is_composite(func):
                with self:
                    return func._op_dk(_COMPOSITE, *args, **(kwargs or {}))
            return super().__torch_dispatch__(func, types, args, kwargs)


def _is_composite(operator: Operator) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE)


def uncompiled() -> AbstractContextManager[object]:
    """A context in which compiled code makes its calls one by one."""
    if "torch._dynamo" not in sys.modules:  # Nothing is compiled, and the import takes seconds.
        return nullcontext()
    return torch.compiler.set_stance("force_eager")
