"""Branches chosen in order under a joint mask, which lists the combinations for exact sums."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.distributions import register_kl

from torchspecs.distributions.arguments import check_comparable, upcast
from torchspecs.distributions.branch_order import BranchMasks, Path
from torchspecs.distributions.chunks import in_chunks
from torchspecs.distributions.dependent import DependentCategorical

# Finite stand-ins for -inf, so that a first choice that leads nowhere makes no NaN.
_LOWEST_LOGIT = -1e30
_FORBIDDEN = -1e35
_IMPOSSIBLE = _LOWEST_LOGIT / 2


def combination_log_probs(logits: Sequence[Tensor], joint: Tensor) -> Tensor:
    """The `[..., prod(branches)]` log-probability of each combination, last branch fastest.

    `logits` has one `[..., n]` tensor per branch, and `joint` is the flattened joint mask. A
    forbidden combination gets a huge negative number. An exported graph runs this too.
    """
    leading = joint.shape[:-1]
    options: list[Tensor] = []  # By branch: [..., earlier combinations, n].
    for own in reversed(logits):
        options.insert(0, joint.reshape(*leading, -1, int(own.shape[-1])))
        joint = options[0].any(-1)
    table = torch.zeros_like(logits[0][..., :1])
    for own, allowed in zip(logits, options, strict=True):
        masked = torch.where(allowed, own.clamp(min=_LOWEST_LOGIT).unsqueeze(-2), _FORBIDDEN)
        table = (table.unsqueeze(-1) + masked.log_softmax(-1)).flatten(-2)
    return table


def combination_values(values: Sequence[Tensor]) -> Tensor:
    """The sum of the branches' `[..., n]` values for each combination, last branch fastest."""
    table = values[0]
    for own in values[1:]:
        table = (table.unsqueeze(-1) + own.unsqueeze(-2)).flatten(-2)
    return table


def choices_of(combination: Tensor, branches: Sequence[int]) -> list[Tensor]:
    """Each branch's choice in the combinations of these numbers."""
    choices: list[Tensor] = []
    for size in reversed(branches):
        rest = combination.div(size, rounding_mode="floor")
        choices.insert(0, combination - rest * size)
        combination = rest
    return choices


class JointCategorical(DependentCategorical):
    """A `DependentCategorical` whose entropy, KL and mode are exact.

    Args:
        combinations: Gives the allowed ones as `[..., prod(branches)]`. Sampling does not ask.
    """

    def __init__(
        self,
        logits: Tensor,
        branches: Sequence[int],
        masks: BranchMasks,
        taken: Path | None = None,
        validate_args: bool | None = None,
        *,
        combinations: Callable[[], Tensor],
    ) -> None:
        super().__init__(logits, branches, masks, taken, validate_args)
        self._combinations = combinations

    def greedy_path(self) -> Path:
        """The likeliest combination; the first of them in a tie."""
        mode = in_chunks(partial(_mode, self.branches), self._logits.detach(), self._combinations())
        choices = iter(mode.unbind(-1))
        return self.choose_branches(lambda _: next(choices))

    def entropy(self) -> Tensor:
        entropy = in_chunks(partial(_entropy, self.branches), self._logits, self._combinations())
        return entropy.to(self._logits.dtype)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "JointCategorical":
        wide = super().expand(batch_shape)
        return JointCategorical(
            wide._logits,
            self.branches,
            wide._masks,
            wide._taken,
            self._validate,
            combinations=lambda: self._combinations().expand(*wide.batch_shape, -1),
        )


def _table(branches: Sequence[int], logits: Tensor, joint: Tensor) -> Tensor:
    return combination_log_probs(upcast(logits).split(list(branches), -1), joint)


def _mode(branches: Sequence[int], logits: Tensor, joint: Tensor) -> Tensor:
    likeliest = _argmax(_table(branches, logits, joint), joint)
    return torch.stack(choices_of(likeliest, branches), -1)


def _entropy(branches: Sequence[int], logits: Tensor, joint: Tensor) -> Tensor:
    table = _table(branches, logits, joint)
    return -(table.exp() * _zero_impossible(table)).sum(-1)


def _divergence(
    branches: Sequence[int], p_logits: Tensor, p_joint: Tensor, q_logits: Tensor, q_joint: Tensor
) -> Tensor:
    ours = _table(branches, p_logits, p_joint)
    theirs = _table(branches, q_logits, q_joint)
    total = (ours.exp() * (_zero_impossible(ours) - _zero_impossible(theirs))).sum(-1)
    uncovered = ((ours >= _IMPOSSIBLE) & (theirs < _IMPOSSIBLE)).any(-1)
    return torch.where(uncovered, math.inf, total)


def _argmax(table: Tensor, joint: Tensor) -> Tensor:
    # NaN ranks first, so that the walk meets the broken logit and names it.
    ranked = torch.where(table.isnan(), math.inf, table)  # An exported nan_to_num needs float64.
    return torch.where(joint, ranked, -math.inf).argmax(-1)


def _zero_impossible(table: Tensor) -> Tensor:
    # A huge factor would overflow when the loss is scaled up.
    return torch.where(table < _IMPOSSIBLE, 0, table)


@register_kl(JointCategorical, JointCategorical)
def _kl(p: JointCategorical, q: JointCategorical) -> Tensor:
    check_comparable(p, q, p.branches, q.branches)
    shape = torch.broadcast_shapes(p.batch_shape, q.batch_shape)
    tensors = p._logits, p._combinations(), q._logits, q._combinations()
    total = in_chunks(partial(_divergence, p.branches), *(t.expand(*shape, -1) for t in tensors))
    return total.to(torch.promote_types(p._logits.dtype, q._logits.dtype))
