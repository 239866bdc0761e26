"""Reads the weights of earlier releases."""

from torch import nn

_MARK = "unscaled_outputs"


def scale_to_huge_bounds(group_net: nn.Module) -> None:
    """Have a net's outputs span a range such as -1e10 to 1e10, as in the first release."""
    if hasattr(group_net, _MARK):
        group_net.group.scales_to_huge_bounds = True
        setattr(group_net, _MARK, None)
