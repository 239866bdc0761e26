"""Equivalent forms of calls that torch's exporter refuses or gets wrong, and that hooks often make.

Each returns NotImplemented where the call is best left as it is.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchspecs.export.single_step import SINGLE_STEP


def _logic(operation: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Any], Any]:
    """`mask &= other` and its kin, which rebind the name to their result."""

    def rewritten(mask: Tensor, other: Any) -> Any:
        is_mask = mask.dtype == torch.bool
        return operation(mask, torch.as_tensor(other)) if is_mask else NotImplemented

    return rewritten


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    """The exporter knows `copy_` only into a slice."""
    if target._base is not None or not target.is_floating_point():
        return NotImplemented
    return target.fill_(0).add_(source)


def _squeeze(value: Tensor, dim: Any = None) -> Any:
    """The exporter would ask at run time whether the axis has size 1, with an `If`."""
    if not isinstance(dim, int) or not value.ndim:
        return NotImplemented
    return value.select(dim, 0) if value.shape[dim] == 1 else value


def _assign(target: Tensor, index: Any, value: Any) -> Any:
    """`mask[rows, 2] = False` with `rows` a bool tensor, as a `where` on a plain slice."""
    items = list(index) if isinstance(index, tuple) else [index]
    others = [at for at, item in enumerate(items) if not _is_plain(item)]
    rows = items[others[0]] if len(others) == 1 else None
    if not isinstance(rows, Tensor) or rows.dtype != torch.bool or not rows.ndim:
        return NotImplemented
    before, after = items[: others[0]], items[others[0] + 1 :]
    plain = (*before, *[slice(None)] * rows.ndim, *after)
    old, new = target[plain], torch.as_tensor(value).to(target.dtype)
    if any(item is Ellipsis for item in before):
        trailing = sum(isinstance(item, slice) for item in after)
    else:
        trailing = old.ndim - rows.ndim - sum(isinstance(item, slice) for item in before)
    if new.ndim > trailing:  # One value for each chosen row.
        return NotImplemented
    target[plain] = torch.where(rows[(..., *[None] * trailing)], new, old)
    return None


def _is_plain(item: Any) -> bool:
    return item is Ellipsis or type(item) in (int, slice)


# By the name of the torch function that each stands in for.
REWRITES: dict[str, Callable[..., Any]] = {
    "__iand__": _logic(torch.logical_and),
    "__ior__": _logic(torch.logical_or),
    "__ixor__": _logic(torch.logical_xor),
    "copy_": _copy,
    "squeeze": _squeeze,
    "__setitem__": _assign,
    **SINGLE_STEP,
}
