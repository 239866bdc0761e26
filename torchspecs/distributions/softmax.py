"""Picks the fastest masked softmax for the given logits, and reports invalid rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchspecs._compat.torch import is_eager
from torchspecs.distributions.plain_softmax import PlainSoftmax
from torchspecs.errors import NoLegalActionError, SetupError
from torchspecs.kernels.large import LargeSoftmax
from torchspecs.kernels.small import SmallSoftmax

Softmax = LargeSoftmax | PlainSoftmax

_FAST_TYPES = (Tensor, torch.nn.Parameter)
# Up to this many logits, a Python node on the autograd graph costs more than NumPy saves.
_MAX_SMALL = 1024


def name_row(index: list[int]) -> str:
    """Name a row of a batch in a message."""
    return f"row {index}" if index else "the only row"


def masked_softmax(
    logits: Tensor,
    mask: Tensor,
    *,
    validate: bool,
    name: Callable[[list[int]], str] = name_row,
    real: Tensor | None = None,
) -> Softmax:
    """The softmax of float32 or float64 logits under a mask of their shape.

    An empty row raises if values can be checked. Otherwise it counts as all allowed, except for
    padding, which is False in `real`.
    """
    eager = is_eager()
    fast = eager and logits.is_cpu and type(logits) in _FAST_TYPES and logits.numel() > 0
    attempt = SmallSoftmax.attempt if logits.numel() <= _MAX_SMALL else LargeSoftmax.attempt
    if fast and (softmax := attempt(logits, mask)):
        return softmax
    empty = ~mask.any(-1, keepdim=True)
    opened = mask | (empty if real is None else empty & real)
    if fast and not validate and (softmax := attempt(logits, opened)):
        return softmax
    plain = PlainSoftmax(logits, opened)
    if validate and eager and not logits.is_meta:
        invalid = empty.squeeze(-1) | plain.broken_rows()
        if invalid.any():
            index = invalid.nonzero()[0].tolist()
            raise _row_error(name(index), logits[tuple(index)].detach(), mask[tuple(index)])
    return plain


def broken_score(kind: str, action: int, row: str, score: float) -> SetupError:
    """The error for a "logit" or a "value" that is NaN or +inf."""
    return SetupError(
        f"the {kind} of allowed action {action} in {row} is {score}; expected a finite number or"
        " -inf. Look for NaN in the observations, or for training that has diverged."
    )


def _row_error(row: str, logits: Tensor, mask: Tensor) -> Exception:
    if not mask.any():
        return NoLegalActionError(
            f"the mask allows no action in {row}. Allow at least one (True means allowed), or pass"
            " validate_args=False to count an empty row as all allowed."
        )
    broken = (mask & (logits.isnan() | logits.isposinf())).nonzero()
    if len(broken):
        return broken_score("logit", int(broken[0]), row, float(logits[broken[0]]))
    return NoLegalActionError(
        f"every allowed action in {row} has a logit of -inf, so none can be chosen. Pass the"
        " logits as the network gave them, and let the mask alone forbid actions."
    )
