"""First-order recurrences over time, without a Python loop over the steps."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchspecs._compat.torch import is_plain_cpu

Array = TypeVar("Array", Tensor, ndarray)


def scan_forward(terms: Tensor, carry: Tensor, first: Tensor | float = 0) -> Tensor:
    """`x[t] = terms[t] + carry[t] * x[t - 1]` along axis 0, where `x[-1]` is `first`.

    Bools scan with "or" and "and".
    """
    total = terms.clone(memory_format=torch.contiguous_format)
    carry = carry.to(total.dtype, memory_format=torch.contiguous_format, copy=True)
    # `as_tensor` would copy a number from the host, and wait for an accelerator.
    first = first.to(total) if isinstance(first, Tensor) else total.new_full((), first)
    is_plain = all(is_plain_cpu(each) and not each.requires_grad for each in (total, carry, first))
    if is_plain and total.dtype != torch.bfloat16:  # On a short batch, torch's calls are the cost.
        with np.errstate(all="ignore"):
            _scan_in_place(np.where, total.numpy(), carry.numpy(), first.numpy())
    else:
        _scan_in_place(torch.where, total, carry, first)
    return total


def scan_backward(terms: Tensor, carry: Tensor) -> Tensor:
    """`x[t] = terms[t] + carry[t] * x[t + 1]` along axis 0, with nothing after the last step."""
    return scan_forward(terms.flip(0), carry.flip(0)).flip(0)


def _scan_in_place(where: Callable[..., Array], total: Array, carry: Array, first: Array) -> None:
    """Each pass doubles the number of steps that an entry covers."""

    def carried(factor: Array, value: Array) -> Array:
        # A NaN or inf must not cross the end of an episode, as 0 * NaN would.
        return where(factor == 0, factor, factor * value)

    total[0] += carried(carry[0], first)
    reach = 1
    while reach < len(total):
        total[reach:] += carried(carry[reach:], total[:-reach])
        carry[reach:] = carry[reach:] * carry[:-reach]
        reach *= 2
