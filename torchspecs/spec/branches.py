"""Tensor operations on masks of several branches, with no loop over the branches."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torchspecs._compat.torch import is_eager

_HUGE = 1e9
_NEAR_ZERO = 1e6


@lru_cache(maxsize=64)
def _layout(branches: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    with torch.inference_mode(False):
        sizes = torch.tensor(branches, dtype=torch.int64)
        owner = torch.repeat_interleave(sizes)
        return sizes.to(device), (sizes.cumsum(0) - sizes).to(device), owner.to(device)


def branch_layout(branches: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Each branch's size and first column, and each column's branch."""
    if not is_eager():
        owner = [branch for branch, size in enumerate(branches) for _ in range(size)]
        sizes = torch.tensor(branches, device=device)
        return sizes, sizes.cumsum(0) - sizes, torch.tensor(owner, device=device)
    return _layout(branches, device)


def _allowed_so_far(mask: Tensor, branches: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """A running count of allowed columns, its value before each branch, and each branch's count."""
    sizes, first, _ = branch_layout(branches, mask.device)
    running = mask.cumsum(-1)
    padded = torch.nn.functional.pad(running, (1, 0))
    before = padded.index_select(-1, first)
    return running, before, padded.index_select(-1, first + sizes) - before


def empty_branches(mask: Tensor, branches: tuple[int, ...]) -> Tensor:
    """Which branches of a `[..., sum(branches)]` mask allow nothing, as `[..., branches]`."""
    if len(branches) == 1:
        # A maximum of bytes is ten times faster than `any`, but less portable when exported.
        return (
            mask.byte().amax(-1, keepdim=True) == 0 if is_eager() else ~mask.any(-1, keepdim=True)
        )
    return _allowed_so_far(mask, branches)[2] == 0


def open_branches(mask: Tensor, which: Tensor, branches: tuple[int, ...]) -> Tensor:
    """Allow everything in the branches that `which`, `[..., branches]`, marks."""
    if len(branches) == 1:
        return mask | which
    return mask | which.index_select(-1, branch_layout(branches, mask.device)[2])


def is_allowed(mask: Tensor, choices: Tensor, branches: tuple[int, ...]) -> Tensor:
    """Whether each of `[..., branches]` choices is in range and allowed."""
    if len(branches) == 1:
        inside = choices.clamp(0, branches[0] - 1)
        return mask.gather(-1, inside) & (inside == choices)
    sizes, first, _ = branch_layout(branches, mask.device)
    inside = torch.minimum(choices.clamp(min=0), sizes - 1)
    return mask.gather(-1, inside + first) & (inside == choices)


def draw_allowed(
    mask: Tensor, branches: tuple[int, ...], generator: torch.Generator | None = None
) -> Tensor:
    """Draw `[..., branches]` choices, uniform over what each non-empty branch allows."""
    if len(branches) == 1:
        noise = torch.rand(mask.shape, device=mask.device, generator=generator)
        return torch.where(mask, noise, -1).argmax(-1, keepdim=True)
    running, before, counts = _allowed_so_far(mask, branches)
    uniform = torch.rand(counts.shape, device=mask.device, generator=generator)
    rank = torch.minimum((uniform * counts).long(), counts - 1)
    columns = torch.searchsorted(running, before + rank + 1)
    return columns - branch_layout(branches, mask.device)[1]


def stands_for_unbounded(low: Any, high: Any) -> Any:
    """Whether a range, of numbers or tensors, is too wide to be meant, as -1e10 to 1e10 is.

    One that lies far from 0 as a whole is meant.
    """
    return (high / 2 - low / 2 >= _HUGE) & (low < _NEAR_ZERO) & (high > -_NEAR_ZERO)


def real_ends(low: Any, high: Any) -> tuple[Any, Any]:
    """Where `low` and `high`, tensors or arrays, are bounds, and do not stand for none."""
    is_meant = ~stands_for_unbounded(low, high)
    has_low = (low > -math.inf) & (is_meant | (low > -_HUGE))
    return has_low, (high < math.inf) & (is_meant | (high < _HUGE))


def draw_within(bounds: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Draw inside `[..., size, 2]` bounds: uniform where both are meant, else from a normal."""
    low, high = bounds.unbind(-1)
    has_low, has_high = real_ends(low, high)
    uniform = torch.rand(low.shape, dtype=low.dtype, device=low.device, generator=generator)
    normal = torch.randn(low.shape, dtype=low.dtype, device=low.device, generator=generator)
    one_sided = torch.where(has_low, low + normal.abs(), high - normal.abs())
    drawn = torch.where(has_low | has_high, one_sided, normal)
    between = low * (1 - uniform) + high * uniform
    return torch.where(has_low & has_high, between, drawn).clamp(low, high)
