"""Converts and checks the arguments that the distributions share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchspecs.errors import MaskShapeError, SetupError


def _broadcast(first: Sequence[int], second: Sequence[int]) -> bool:
    return all(a == b or a == 1 or b == 1 for a, b in zip(first[::-1], second[::-1], strict=False))


def _expands(old: Sequence[int], new: Sequence[int]) -> bool:
    pairs = zip(old[::-1], new[::-1], strict=False)
    return len(old) <= len(new) and all(size == 1 or size == full for size, full in pairs)


def read_logits(logits: Any) -> Tensor:
    """Floating-point `[..., n]` logits from a tensor, an array or nested lists."""
    if not isinstance(logits, Tensor):
        logits = _tensor(logits, "the logits are")
    if not logits.ndim or not logits.shape[-1]:
        raise SetupError(
            f"the logits have shape {list(logits.shape)}; expected one entry per action on the"
            " last axis."
        )
    return logits if logits.is_floating_point() else logits.to(torch.get_default_dtype())


def upcast(logits: Tensor) -> Tensor:
    """Half-precision logits as float32, in which all the maths runs."""
    return logits if logits.dtype.itemsize >= 4 else logits.float()


def read_value(
    value: Any, batch_shape: tuple[int, ...], device: torch.device, event: tuple[int, ...] = ()
) -> Tensor:
    """A value to score: it ends in the `event` shape, and broadcasts against the batch."""
    if not isinstance(value, Tensor):
        value = _tensor(value, "the value is")
    found = value.shape
    expected = batch_shape + event
    if found != expected and (not _broadcast(found, expected) or (event and found[-1:] != event)):
        raise SetupError(
            f"the value has shape {list(found)}; expected {list(expected)}, as sample() gives, or"
            " more leading dimensions. A discrete action is a number, not a one-hot row."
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
    found = mask.shape
    expected = logits.shape
    if found == expected:
        return mask
    if found[-1:] != expected[-1:]:
        advice = "A mask has one entry for every action, not the indices of the allowed ones."
    elif not _expands(found, expected):
        advice = "Leading dimensions may be left out or have size 1; the logits never broadcast."
    else:
        return mask.expand(expected)
    if len(found) > 1 and (found[-1], found[-2]) == expected[-2:]:
        advice = "The last two axes look swapped."
    raise MaskShapeError(
        f"the mask has shape {list(found)}; expected that of the logits, {list(expected)}. {advice}"
    )


def expanded_shape(distribution: Distribution, batch_shape: Sequence[int]) -> torch.Size:
    """`batch_shape`, if the distribution can be expanded to it."""
    old = distribution.batch_shape
    new = torch.Size(batch_shape)
    if not _expands(old, new):
        raise SetupError(
            f"a batch of shape {list(old)} cannot be expanded to {list(new)}. Add leading"
            " dimensions, or enlarge ones of size 1."
        )
    return new


def check_comparable(p: Distribution, q: Distribution, p_sizes: object, q_sizes: object) -> None:
    """Refuse a KL divergence between different action spaces, or batches that do not broadcast."""
    if p_sizes != q_sizes or not _broadcast(p.batch_shape, q.batch_shape):
        raise SetupError(
            f"KL got action sizes {p_sizes} and {q_sizes}, in batches of shape"
            f" {list(p.batch_shape)} and {list(q.batch_shape)}; expected the same sizes, and"
            " batches that broadcast."
        )
