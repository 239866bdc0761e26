"""Tells whether tensors hold values that Python may look at."""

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


def is_batched_gradient(grad: torch.Tensor | None) -> bool:
    """Whether `grad` comes from `autograd.grad(is_grads_batched=True)`, and so has no storage."""
    return grad is not None and torch._C._functorch.is_legacy_batchedtensor(grad)
