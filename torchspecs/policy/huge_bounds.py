"""Tells weights whose outputs span a range such as -1e10 to 1e10 from those that take it for none.

The first release scaled them. Newer weights say that they are unscaled by an entry of their own.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from torchspecs.spec.branches import stands_for_unbounded
from torchspecs.spec.groups import Group

_MARK = "unscaled_outputs"
# No release has scaled to a wider range.
WIDEST_SCALED = 1e30


def mark_huge_bounds(net: nn.Module, group: Group, device: Any) -> None:
    """If the group has such a range, make `net`'s state dict say how its outputs are read."""
    ranges = zip(group.spec.low, group.spec.high, strict=True)
    if any(stands_for_unbounded(low, high) and high - low < WIDEST_SCALED for low, high in ranges):
        net.register_buffer(_MARK, torch.ones((), device=device))
        net.register_load_state_dict_pre_hook(_follow_mark)


def _follow_mark(net: Any, weights: Mapping[str, Any], prefix: str, *_: Any) -> None:
    if any(key.startswith(prefix) for key in weights):
        mark = weights.get(prefix + _MARK)
        net.group.scales_to_huge_bounds = mark is None
        device = next((weight.device for weight in net.parameters()), None)
        setattr(net, _MARK, None if mark is None else torch.ones((), device=device))
