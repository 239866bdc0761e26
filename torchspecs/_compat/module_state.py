"""What a `torch.nn.Module` keeps in private tables."""

from collections.abc import Iterator, Mapping

from torch import Tensor, nn

_CALL_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_is_full_backward_hook",
)


def children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """`named_children`, with a child that has several names under each."""
    return ((name, child) for name, child in module._modules.items() if child is not None)


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor, str]]:
    """The module's own tensors by name, each a "parameter", a "buffer", or "transient".

    The last is a buffer that its state dict leaves out.
    """
    for name, parameter in module._parameters.items():
        if parameter is not None:
            yield name, parameter, "parameter"
    for name, buffer in module._buffers.items():
        if buffer is not None:
            is_transient = name in module._non_persistent_buffers_set
            yield name, buffer, "transient" if is_transient else "buffer"


def put_tensor(module: nn.Module, name: str, tensor: Tensor, role: str) -> None:
    """The inverse of `own_tensors`. A collector may have put plain tensors for parameters."""
    if role == "parameter":
        module._parameters[name] = tensor  # type: ignore[assignment]
    else:
        module.register_buffer(name, tensor, persistent=role == "buffer")


def call_hooks(module: nn.Module) -> dict[str, object]:
    """The forward and backward hooks on `module`, as attributes to set on another."""
    state: Mapping[str, object] = vars(module)
    return {name: state[name] for name in _CALL_HOOKS if state.get(name)}
