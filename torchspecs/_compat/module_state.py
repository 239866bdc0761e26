"""What a `torch.nn.Module` keeps in private tables."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

# With "forward", which an instance may have in place of its class's.
_HOOK_TABLES = (
    "forward",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_backward_hooks",
    "_backward_pre_hooks",
    "_is_full_backward_hook",
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
# The only kind that we register ourselves. Each holds a weak reference to its module.
_BEFORE_LOADING = "_load_state_dict_pre_hooks"


def children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """`named_children`, with a child that has several names under each."""
    return ((name, child) for name, child in module._modules.items() if child is not None)


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor, str]]:
    """The module's own tensors by name, each with its role.

    That is "parameter", "buffer", "transient" for a buffer that its state dict leaves out, or
    "derived" for what a hook may compute in place of a parameter, as pruning does.
    """
    for name, parameter in module._parameters.items():
        if parameter is not None:
            yield name, parameter, "parameter"
    for name, buffer in module._buffers.items():
        if buffer is not None:
            is_transient = name in module._non_persistent_buffers_set
            yield name, buffer, "transient" if is_transient else "buffer"
    if module._forward_pre_hooks:
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                yield name, value.detach(), "derived"


def put_tensor(module: nn.Module, name: str, tensor: Tensor, role: str) -> None:
    """The inverse of `own_tensors`. A collector may have put plain tensors for parameters."""
    if role == "parameter":
        module._parameters[name] = tensor  # type: ignore[assignment]
    elif role == "derived":
        module._parameters.pop(name, None)
        vars(module)[name] = tensor
    else:
        module.register_buffer(name, tensor, persistent=role == "buffer")


def users_hooks(module: nn.Module) -> dict[str, Any]:
    """All hooks on `module` but our own, by kind, for `put_hooks`."""
    hooks = {name: vars(module)[name] for name in _HOOK_TABLES if vars(module).get(name)}
    if before_loading := [pair for pair in _before_loading(module) if not _is_ours(pair[0])]:
        hooks[_BEFORE_LOADING] = before_loading
    return hooks


def put_hooks(module: nn.Module, hooks: Mapping[str, Any]) -> None:
    """The tables are not copied, so a handle that was saved with them still removes its hook."""
    vars(module).update({name: hooks[name] for name in _HOOK_TABLES if name in hooks})
    for hook, takes_module in hooks.get(_BEFORE_LOADING, ()):
        module._register_load_state_dict_pre_hook(hook, takes_module)


def rebind_hooks(twin: nn.Module) -> None:
    """Have a shallow copy's hooks refer to it, since it may outlive the original."""
    hooks = _before_loading(twin)
    twin._load_state_dict_pre_hooks = OrderedDict()
    put_hooks(twin, {_BEFORE_LOADING: hooks})


def _before_loading(module: nn.Module) -> list[tuple[Callable[..., object], bool]]:
    return [(each.hook, each.with_module) for each in vars(module)[_BEFORE_LOADING].values()]


def _is_ours(hook: Callable[..., object]) -> bool:
    function = hook.func if isinstance(hook, partial) else hook
    return str(getattr(function, "__module__", "")).startswith("torchspecs.")
