"""Branches chosen one after another, each under a mask that follows from the earlier choices."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints, kl_divergence, register_kl

from torchspecs.actions.branches import is_allowed
from torchspecs.distributions.categorical import MaskedCategorical
from torchspecs.distributions.multi_categorical import MaskedMultiCategorical


class BranchMasks(Protocol):
    """The mask of the next branch after some choices, and of all branches along a whole action."""

    def __call__(self, chosen: Sequence[Tensor]) -> Tensor: ...

    def along(self, choices: Tensor) -> Tensor: ...


class Path(NamedTuple):
    """`[..., branches]` choices, and the `[..., sum(branches)]` masks they were made under."""

    choices: Tensor
    mask: Tensor


class DependentCategorical(Distribution):
    """An autoregressive distribution over branches. `log_prob` is exact for any action.

    `entropy` and KL sum over the branches along one path: `taken` if given, else a fresh sample.
    Both are unbiased estimates of the joint quantity when the path comes from this distribution.
    The taken action is scored under its stored masks, without asking `masks` again.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(
        self, logits: Tensor, branches: Sequence[int], masks: BranchMasks, taken: Path | None = None
    ) -> None:
        self.branches = tuple(branches)
        self._logits, self._masks, self._taken = logits, masks, taken
        super().__init__(logits.shape[:-1], torch.Size([len(branches)]), validate_args=False)

    def walk(self, pick: Callable[[MaskedCategorical], Tensor]) -> Path:
        """Choose every branch in turn with `pick`."""
        chosen: list[Tensor] = []
        masks = []
        for logits in self._logits.detach().split(list(self.branches), dim=-1):
            masks.append(self._masks(chosen))
            chosen.append(pick(MaskedCategorical(logits, masks[-1], validate_args=False)))
        return Path(torch.stack(chosen, -1), torch.cat(masks, -1))

    def take(self, pick: Callable[[MaskedCategorical], Tensor]) -> Path:
        """Walk, and score that action under the masks it met from now on."""
        self._taken = self.walk(pick)
        return self._taken

    def _under(self, mask: Tensor) -> MaskedMultiCategorical:
        return MaskedMultiCategorical(self._logits, mask, self.branches, validate_args=False)

    def _path(self) -> Path:
        return self._taken or self.walk(MaskedCategorical.sample)

    def _masks_along(self, choices: Tensor) -> Tensor:
        if self._taken is None:
            return self._masks.along(choices)
        if choices is self._taken.choices:
            return self._taken.mask
        same = (choices == self._taken.choices).all(-1, keepdim=True)
        if same.all():
            return self._taken.mask
        return torch.where(same, self._taken.mask, self._masks.along(choices))

    @property
    def mode(self) -> Tensor:
        """The greedy choice in each branch in turn."""
        return self.walk(lambda branch: branch.mode).choices

    def sample(self, sample_shape: Any = ()) -> Tensor:
        # A mask function sees one state's batch, so samples cannot share a call.
        draws = [
            self.walk(MaskedCategorical.sample).choices for _ in range(math.prod(sample_shape))
        ]
        return torch.stack(draws).reshape(*sample_shape, *draws[0].shape)

    def log_prob(self, value: Tensor) -> Tensor:
        one_draw = (*self.batch_shape, *self.event_shape)
        if value.shape != one_draw:
            value = value.expand(torch.broadcast_shapes(value.shape, one_draw))
        value = value.long()
        if value.ndim > len(one_draw):
            return torch.stack([self.log_prob(draw) for draw in value])
        mask = self._masks_along(value)
        legal = is_allowed(mask, value, self.branches).all(-1)
        return torch.where(legal, self._under(mask).log_prob(value), -math.inf)

    def entropy(self) -> Tensor:
        return self._under(self._path().mask).entropy()


@register_kl(DependentCategorical, DependentCategorical)
def _kl(p: DependentCategorical, q: DependentCategorical) -> Tensor:
    path = p._path()
    return kl_divergence(p._under(path.mask), q._under(q._masks_along(path.choices)))
