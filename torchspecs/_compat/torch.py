"""What depends on the internals of torch's tensors, autograd and Adam."""

from collections.abc import Callable

import torch
from torch.autograd import forward_ad


def is_eager() -> bool:
    """False while torch compiles, traces, or runs a transform such as `vmap` or forward-mode AD."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
    )


def is_plain_cpu(value: object) -> bool:
    """Whether this is a tensor that NumPy may work on in torch's place."""
    return type(value) is torch.Tensor and value.is_cpu and is_eager()


def is_batched_gradient(grad: torch.Tensor | None) -> bool:
    """Whether `grad` comes from `autograd.grad(is_grads_batched=True)`, and so has no storage."""
    return grad is not None and torch._C._functorch.is_legacy_batchedtensor(grad)


def bare_adam_step(
    adam: torch.optim.Adam, weights: list[torch.Tensor], gradients: list[torch.Tensor]
) -> Callable[[torch.Tensor | None], None]:
    """`step` of a fused Adam with one group, without the bookkeeping that takes most of its time.

    It holds on to the state of `weights`, which are of one dtype, and to `gradients`. The step
    takes None, or a float32 scalar on their device, and changes nothing if that is 1.
    """
    (options,) = adam.param_groups
    states = [adam.state[weight] for weight in weights]
    for weight, state in zip(weights, states, strict=True):
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
            state["exp_avg"] = torch.zeros_like(weight)
            state["exp_avg_sq"] = torch.zeros_like(weight)
    values = [weight.detach() for weight in weights]
    means = [state["exp_avg"] for state in states]
    squares = [state["exp_avg_sq"] for state in states]
    all_counts = torch.stack([state["step"] for state in states])
    counts = list(all_counts)
    for state, count in zip(states, counts, strict=True):
        state["step"] = count
    fixed = {name: options[name] for name in ("weight_decay", "eps", "amsgrad", "maximize")}
    fixed["beta1"], fixed["beta2"] = options["betas"]

    one = torch.ones_like(all_counts)  # torch would make a tensor of a number in each call.

    def step(skip: torch.Tensor | None) -> None:
        all_counts.add_(one if skip is None else one - skip)
        torch._fused_adam_(
            values, gradients, means, squares, [], counts, lr=options["lr"], found_inf=skip, **fixed
        )

    return step


def copy_all(tensors: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """`copy_` to each tensor, in one call."""
    torch._foreach_copy_(tensors, sources)


def lerp_all(tensors: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    """`lerp_` of each tensor, in one call."""
    torch._foreach_lerp_(tensors, ends, weight)


def has_fast_linear() -> bool:
    """Whether `fast_linear` is there, on a CPU where it can gain."""
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(usable) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def fast_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`linear` by oneDNN, which also uses AVX-512 on AMD, where torch's default does not.

    Each new shape costs some milliseconds and about a megabyte.
    """
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def times_changed(tensor: torch.Tensor) -> int:
    """A count that grows whenever torch writes to this tensor, or to a view of it."""
    return tensor._version
