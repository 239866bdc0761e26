"""First-order recurrences over time, without a Python loop over the steps."""

import torch
from torch import Tensor


def scan_forward(terms: Tensor, carry: Tensor, first: Tensor | float = 0) -> Tensor:
    """`x[t] = terms[t] + carry[t] * x[t - 1]` along axis 0, where `x[-1]` is `first`.

    Each pass doubles the number of steps that an entry covers. Bools scan with "or" and "and".
    """
    total = terms.clone(memory_format=torch.contiguous_format)
    carry = carry.to(total.dtype, memory_format=torch.contiguous_format, copy=True)
    total[0] += _carried(carry[0], torch.as_tensor(first, dtype=total.dtype, device=total.device))
    reach = 1
    while reach < len(total):
        total[reach:] += _carried(carry[reach:], total[:-reach])
        carry[reach:] = carry[reach:] * carry[:-reach]
        reach *= 2
    return total


def scan_backward(terms: Tensor, carry: Tensor) -> Tensor:
    """`x[t] = terms[t] + carry[t] * x[t + 1]` along axis 0, with nothing after the last step."""
    return scan_forward(terms.flip(0), carry.flip(0)).flip(0)


def _carried(carry: Tensor, value: Tensor) -> Tensor:
    # A NaN or inf must not cross the end of an episode, as 0 * NaN would.
    return (carry * value).masked_fill_(carry.logical_not(), 0)
