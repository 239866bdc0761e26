"""Bounds the memory of a computation that makes a large table for each row of a batch."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchspecs._compat.torch import is_eager

# The allocator gives a table of this size back to the system. Smaller ones fragment the heap.
_MOST_ENTRIES = 2**24


def in_chunks(compute: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`compute(*tensors)`, a few rows at a time. All are `[..., n]`, with the same leading shape.

    The backward pass computes each chunk's tables again, so that none are kept.
    """
    leading = tensors[0].shape[:-1]
    if not is_eager() or not leading:
        return compute(*tensors)
    rows = max(_MOST_ENTRIES // max(tensor.shape[-1] for tensor in tensors), 1)
    if math.prod(leading) <= rows:
        return compute(*tensors)
    chunks = zip(*(tensor.flatten(0, -2).split(rows) for tensor in tensors), strict=True)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        compute = partial(checkpoint, compute, use_reentrant=False)
    results = [compute(*chunk) for chunk in chunks]
    return torch.cat(results).unflatten(0, leading)
