"""What a model allows where its limits leave nothing, since a graph cannot raise an error.

The policy's hooks are dropped first, then the env's Joint, Dependent and Bounds rules. The game's
mask is ignored only where it is empty itself.
"""

from collections.abc import Sequence
from functools import reduce

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchspecs.actions.dependent import NextBranchMask
from torchspecs.actions.limits import narrow
from torchspecs.actions.spec import bounds_of
from torchspecs.policies.actor import Actor


class Fallbacks:
    """Runs the hooks and the net on `td`, and keeps their limits from strictest to loosest.

    Attributes:
        output: The net's output.
        is_dependent: Whether a branch's mask follows from the choices in other branches.
    """

    def __init__(self, actor: Actor, td: TensorDictBase) -> None:
        group, given = actor.group, actor.limits_from_env(td)
        if given.mask is not None:
            opened = [own | _is_empty(own) for own in split(given.mask, group.branches)]
            given = given._replace(mask=torch.cat(opened, -1))
        self.output, self.strictest = actor.scores_and_limits(td, given)
        self.is_dependent = bool(actor.dependent) or self.strictest.joint is not None
        levels = [(self.strictest, actor.dependent)]
        if actor.hooks or actor.net.takes_tensordict:
            of_env = [rule for rule in actor.dependent if rule not in actor.hooks]
            levels.append((narrow(group, td, given, (), "hook"), of_env))
        if levels[-1][1] or given.joint is not None:
            levels.append((given._replace(joint=None), []))
        self._group, self._td, self._levels = group, td, levels

    def mask(self, chosen: Sequence[Tensor]) -> Tensor:
        """The mask of branch `len(chosen)`, which is never empty."""
        each = (NextBranchMask(self._group, self._td, *level) for level in self._levels)
        return _first_not_empty([masks(chosen, strict=False) for masks in each])

    def combinations(self) -> Tensor:
        """The joint mask, flattened, which is never empty."""
        full, axes = self.strictest.joint, len(self._group.branches)
        assert full is not None
        joints = [
            narrow(self._group, self._td, limits._replace(joint=full | ~full), (), "hook").joint
            if limits.joint is None
            else limits.joint
            for limits, _ in self._levels
        ]
        return _first_not_empty([own.flatten(-axes) for own in joints if own is not None])

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The low and the high end of each continuous dimension, which are never crossed."""
        low, high = bounds_of(self._group.spec).unbind(-1)
        for limits, _ in reversed(self._levels):
            if limits.bounds is not None:
                own_low, own_high = limits.bounds.unbind(-1)
                empty = own_low > own_high
                low, high = torch.where(empty, low, own_low), torch.where(empty, high, own_high)
        return low, high


def _first_not_empty(masks: Sequence[Tensor]) -> Tensor:
    return reduce(lambda looser, own: own | (looser & _is_empty(own)), reversed(masks))


def split(value: Tensor, branches: Sequence[int]) -> Sequence[Tensor]:
    """One view per branch, with no operator where there is one branch."""
    return value.split(list(branches), dim=-1) if len(branches) > 1 else [value]


def _is_empty(mask: Tensor) -> Tensor:
    return mask.float().amax(-1, keepdim=True) < 0.5
