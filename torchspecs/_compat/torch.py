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
