"""Turns what a user's function returns into a mask, or says what is wrong with it.

Each function takes `subject`, the start of its message, such as "the rule 'f' returned".
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchspecs._compat.torch import is_eager
from torchspecs.errors import MaskShapeError, MaskValueError, unknown_name
from torchspecs.spec.parts import ActionPart

# A mask's leading axes, by what they count: {"envs": (64,), "agents": (4,)}.
Axes = Mapping[str, tuple[int, ...]]


class UnsureAxes(dict[str, tuple[int, ...]]):
    """`Axes` under which a value that may have a row per env, and not per agent, is not read."""


class AmbiguousAxesError(Exception):
    """The value that it holds lacks the env axes, and has their shape all the same."""


_INDICES = (
    "These look like the indices of the allowed actions: make a mask of False, and set"
    " mask[indices] = True."
)


def as_tensor(value: object, subject: str) -> Tensor:
    """Read a tensor, an array or nested lists. The result may share the value's memory."""
    if isinstance(value, Tensor):
        return value
    value = _object_array_to_list(value)
    if value is None:
        raise MaskValueError(f"{subject} None. Is a `return` missing?")
    if isinstance(value, set | frozenset | range):
        raise MaskValueError(f"{subject} {value!r:.80}, a {type(value).__name__}. {_INDICES}")
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        rows = [as_tensor(item, subject) for item in value]
        if len({row.shape for row in rows}) > 1:
            shapes = [list(row.shape) for row in rows]
            raise MaskShapeError(f"{subject} rows of unequal length: shapes {shapes!r:.80}.")
        device = _device_of(rows)
        return torch.stack([row.to(device) for row in rows])
    try:
        # The copy also takes read-only and reversed arrays, which torch refuses.
        return torch.from_numpy(np.array(value))
    except ValueError as error:
        raise MaskShapeError(f"{subject} rows of unequal length: {value!r:.80}.") from error
    except TypeError as error:
        raise MaskValueError(
            f"{subject} {value!r:.80}, a {type(value).__name__}; expected a tensor, array or list"
            " of bools, or of 0 and 1, with one entry per action."
        ) from error


def _object_array_to_list(value: object) -> object:
    """An array of objects, which is how NumPy holds ragged rows, as a list."""
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype == object else value


def as_bool(
    value: object, subject: str, size: int | None = None, *, may_wait: bool = True
) -> Tensor:
    """Read bools, or 0 and 1. `size`, the number of actions, improves the error message.

    With `may_wait=False`, numbers on an accelerator are not checked, which avoids a GPU sync.
    """
    mask = as_tensor(value, subject)
    if mask.dtype == torch.bool:
        return mask
    allowed = mask != 0
    if not is_eager() or mask.is_meta or not (may_wait or mask.is_cpu):
        return allowed
    invalid = allowed & (mask != 1)
    if not invalid.any():
        return allowed
    found = mask.double()[invalid]
    if (found <= -10).all() or (found <= -1e4).any():
        cause = "This looks like an additive mask, made to be added to logits: pass `mask == 0`."
    elif ((found == found.round()) & (found > 1) & (found < (size or math.inf))).all():
        cause = _INDICES
    else:
        cause = "Compare scores with a threshold to get bools."
    raise MaskValueError(
        f"{subject} values such as {found[0].item():g}; a mask holds True (allowed) and False, or"
        f" 1 and 0. {cause}"
    )


def fit_shape(
    value: Tensor, axes: Axes | None, last: tuple[int, ...], subject: str, advice: str = ""
) -> Tensor:
    """Expand `value` to `[*axes, *last]`, from which it may leave leading dimensions out."""
    found = tuple(value.shape)
    if axes is None:
        expected = (*found[: max(len(found) - len(last), 0)], *last)
    else:
        expected = (*(size for sizes in axes.values() for size in sizes), *last)
    if found == expected:
        return value
    if len(found) >= len(last) and found == expected[len(expected) - len(found) :]:
        if isinstance(axes, UnsureAxes) and found[: -len(last)] == axes["envs"]:
            raise AmbiguousAxesError(value)
        return value.expand(expected)
    counts = [f"{math.prod(sizes)} {name}" for name, sizes in (axes or {}).items() if sizes]
    meaning = ", ".join([*counts, f"{' x '.join(map(str, last)) or 1} actions"])
    if len(found) > 1 and (*found[:-2], found[-1], found[-2]) == expected[-len(found) :]:
        advice = "The last two axes look swapped."
    elif not advice and found[-1:] != last[-1:]:
        advice = "A mask has one entry for every action, not the indices of the allowed ones."
    raise MaskShapeError(
        f"{subject} shape {list(found)}; expected {list(expected)} ({meaning})."
        f" {advice or 'Only leading dimensions may be left out.'}"
    )


def read_mask(
    value: object, parts: Sequence[ActionPart], axes: Axes | None, subject: str
) -> Tensor:
    """Read a mask in any of its forms as `[*axes, sum(branches)]`; it may share `value`'s memory.

    With `axes=None` any leading dimensions are accepted.
    """
    if hasattr(value, "items") and any(part.branches for part in parts):
        named = _by_name(value, [part for part in parts if part.branches], subject)
        return _concat(
            [
                read_mask(mask, [part], axes, f"{subject}, for {part.name!r},")
                for part, mask in named
            ],
            subject,
        )
    return read_branch_masks(value, [n for part in parts for n in part.branches], axes, subject)


def require_names(value: object, mask: Tensor, parts: Sequence[ActionPart], subject: str) -> None:
    """Raise if `value`, read as `mask`, goes by position and would differ in another order."""
    if hasattr(value, "items") or not is_eager():
        return
    branches = [size for part in parts for size in part.branches]
    is_by_branch = isinstance(value, list | tuple) and _lengths(value) == branches
    if (is_by_branch and len(set(branches)) == len(branches)) or mask.all():
        return
    sizes = {part.name: sum(part.branches) for part in parts if part.branches}
    first, *others = mask.split(list(sizes.values()), -1)
    if all(first.equal(other) for other in others):
        return
    by_name = ", ".join(f'"{name}": ...' for name in sizes)
    raise MaskShapeError(
        f"{subject} a mask without names, and Gymnasium sorts the keys of a Dict action, so it"
        f" would be read in the order {list(sizes)}, which may not be the one you wrote. Return it"
        f" by name, {{{by_name}}}. If it is one flat mask in that order, return"
        f" dict(zip({list(sizes)}, torch.as_tensor(mask).split({list(sizes.values())}, -1)))."
    )


def read_branch_masks(
    value: object,
    branches: Sequence[int],
    axes: Axes | None,
    subject: str,
    *,
    may_wait: bool = True,
) -> Tensor:
    """`read_mask` for branches without names: one flat mask, or a list with one mask per branch."""
    value = _object_array_to_list(value)
    if isinstance(value, (list, tuple)) and branches:
        lengths = _lengths(value)
        if lengths == list(branches):
            pairs = zip(value, branches, strict=True)
            masks = [as_bool(mask, subject, n, may_wait=may_wait) for mask, n in pairs]
            return _concat([fit_shape(m, axes, m.shape[-1:], subject) for m in masks], subject)
        if len(set(lengths)) > 1 and len(branches) > 1:
            raise MaskShapeError(f"{subject} masks of lengths {lengths!r:.80}. {_forms(branches)}")
    total = sum(branches)
    mask = as_bool(value, subject, total, may_wait=may_wait)
    several = len(branches) > 1 and mask.shape[-1:] != (total,)
    return fit_shape(mask, axes, (total,), subject, _forms(branches) if several else "")


def _forms(branches: Sequence[int]) -> str:
    return (
        f"Give one flat mask of length {sum(branches)}, a list with one mask per branch (lengths"
        f" {list(branches)!r:.80}, not padded), or, where actions have names, a dict of masks by"
        " action name."
    )


def _lengths(items: Sequence[object]) -> list[int | None]:
    """The size of each item's last axis; None for a scalar."""

    def last_axis(item: object) -> int | None:
        if isinstance(item, list | tuple):
            return (last_axis(item[0]) if item else None) or len(item)
        shape: Sequence[int] = getattr(item, "shape", ())
        return shape[-1] if len(shape) else None

    return [last_axis(item) for item in items]


def _concat(masks: Sequence[Tensor], subject: str) -> Tensor:
    try:
        leading = torch.broadcast_shapes(*(mask.shape[:-1] for mask in masks))
    except RuntimeError as error:
        shapes = [list(mask.shape) for mask in masks]
        raise MaskShapeError(f"{subject} shapes {shapes}, whose leading axes differ.") from error
    device = _device_of(masks)
    return torch.cat([mask.to(device).expand(*leading, -1) for mask in masks], dim=-1)


def _device_of(masks: Sequence[Tensor]) -> torch.device:
    # Lists arrive on the CPU, while tensors may be on another device.
    return next((mask.device for mask in masks if not mask.is_cpu), masks[0].device)


def _flattened(value: Any, prefix: str = "") -> dict[str, object]:
    flat: dict[str, object] = {}
    for key, item in value.items():
        name = prefix + (".".join(map(str, key)) if isinstance(key, tuple) else str(key))
        flat.update(_flattened(item, f"{name}.") if hasattr(item, "items") else {name: item})
    return flat


def _by_name(
    value: object, parts: Sequence[ActionPart], subject: str
) -> list[tuple[ActionPart, object]]:
    given = _flattened(value)
    names = [part.name for part in parts]
    for name in given:
        if name not in names:
            problem = unknown_name("discrete action", name, names)
            raise MaskValueError(f"{subject} a dict with an {problem}")
    missing = [name for name in names if name not in given]
    if missing:
        raise MaskValueError(
            f"{subject} a dict without {missing[0]!r}. Give a mask for each of {names}; use all"
            " True to leave an action unrestricted."
        )
    return [(part, given[part.name]) for part in parts]
