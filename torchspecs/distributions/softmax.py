"""Reads logits, masks and values, and picks the quickest masked softmax that can take them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchspecs.actions.eager import is_eager
from torchspecs.distributions.fast_softmax import FastSoftmax
from torchspecs.distributions.plain_softmax import PlainSoftmax
from torchspecs.errors import MaskShapeError, NoLegalActionError, SetupError

Softmax = FastSoftmax | PlainSoftmax

_ORDINARY = (Tensor, torch.nn.Parameter)


def read_logits(logits: Any) -> Tensor:
    """Floating-point `[..., n]` logits from a tensor, an array or nested lists."""
    if not isinstance(logits, Tensor):
        logits = _tensor(logits, "the logits are")
    if not logits.ndim or not logits.shape[-1]:
        raise SetupError(
            f"the logits have shape {list(logits.shape)}; expected a last axis with one entry an"
            " action."
        )
    return logits if logits.is_floating_point() else logits.to(torch.get_default_dtype())


def widened(logits: Tensor) -> Tensor:
    """Half-precision logits as float32, in which all the maths runs."""
    return logits if logits.dtype.itemsize >= 4 else logits.float()


def read_value(
    value: Any, batch_shape: tuple[int, ...], device: torch.device, event: tuple[int, ...] = ()
) -> Tensor:
    """A value to score: it ends in the `event` shape, and broadcasts against the batch."""
    if not isinstance(value, Tensor):
        value = _tensor(value, "the value is")
    found, expected = value.shape, batch_shape + event
    if found != expected:
        pairs = zip(found[::-1], expected[::-1], strict=False)
        clash = any(given != size and given != 1 and size != 1 for given, size in pairs)
        if clash or (event and found[-1:] != event):
            raise SetupError(
                f"the value has shape {list(found)}; expected {list(expected)}, as sample() gives,"
                " or more leading dimensions. Pass action numbers, not one-hot rows."
            )
    return value if value.device == device else value.to(device)


def _tensor(value: Any, subject: str) -> Tensor:
    try:
        # The copy also takes read-only and reversed arrays, which torch refuses.
        return torch.as_tensor(value.copy() if hasattr(value, "flags") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SetupError(
            f"{subject} {value!r:.80}; expected a tensor, an array or a list of numbers."
        ) from error


def fit_mask(mask: Tensor, logits: Tensor) -> Tensor:
    """The mask on the logits' device and in their shape. It may share the given one's memory."""
    if mask.device != logits.device:
        mask = mask.to(logits.device)
    found, expected = mask.shape, logits.shape
    if found == expected:
        return mask
    pairs = zip(found[::-1], expected[::-1], strict=False)
    if found[-1:] != expected[-1:]:
        advice = "A mask has one entry for every action, not the indices of the allowed ones."
    elif len(found) > len(expected) or any(size != 1 and size != full for size, full in pairs):
        advice = "Leading dimensions may be left out or have size 1; the logits never broadcast."
    else:
        return mask.expand(expected)
    if len(found) > 1 and (found[-1], found[-2]) == expected[-2:]:
        advice = "The last two axes look swapped."
    raise MaskShapeError(
        f"the mask has shape {list(found)}; expected that of the logits, {list(expected)}. {advice}"
    )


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

    An empty row raises if it can be checked. Otherwise it allows every entry, or the `real` ones
    where the rows are padded.
    """
    eager = is_eager()
    fast = eager and logits.is_cpu and type(logits) in _ORDINARY and logits.numel() > 0
    if fast and (softmax := FastSoftmax.attempt(logits, mask)):
        return softmax
    empty = ~mask.any(-1, keepdim=True)
    opened = mask | (empty if real is None else empty & real)
    if fast and not validate and (softmax := FastSoftmax.attempt(logits, opened)):
        return softmax
    plain = PlainSoftmax(logits, opened)
    if validate and eager and not logits.is_meta:
        faulty = empty.squeeze(-1) | plain.broken_rows()
        if faulty.any():
            index = faulty.nonzero()[0].tolist()
            raise _fault(name(index), logits[tuple(index)].detach(), mask[tuple(index)])
    return plain


def _fault(row: str, logits: Tensor, mask: Tensor) -> Exception:
    if not mask.any():
        return NoLegalActionError(
            f"the mask allows no action in {row}. Allow at least one (True means allowed), or pass"
            " validate_args=False to count an empty row as all allowed."
        )
    stray = (mask & (logits.isnan() | logits.isposinf())).nonzero()
    if len(stray):
        return SetupError(
            f"the logit of allowed action {int(stray[0])} in {row} is {float(logits[stray[0]])};"
            " expected a finite number or -inf. Look for NaN in the observations, or for training"
            " that has diverged."
        )
    return NoLegalActionError(
        f"every allowed action in {row} has a logit of -inf, so none can be chosen. Pass the"
        " logits as the network gave them, and let the mask alone forbid actions."
    )
