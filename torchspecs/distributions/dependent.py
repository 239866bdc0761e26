"""Branches chosen one after another, each under a mask that follows from the earlier choices."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributions import kl_divergence, register_kl

from torchspecs._compat.torch import is_eager
from torchspecs.distributions.arguments import check_comparable, expanded_shape, read_value
from torchspecs.distributions.base import BaseDistribution, all_combinations
from torchspecs.distributions.branch_order import BranchMasks, Path, choose_branches
from torchspecs.distributions.categorical import MaskedCategorical
from torchspecs.distributions.multi_categorical import MaskedMultiCategorical
from torchspecs.kernels.static_graph import expect_none
from torchspecs.spec.branches import branch_layout, empty_branches, is_allowed

# Keeps an importance weight finite, in float16 too.
_LARGEST_LOG_RATIO = 8.0


class _RepeatedMasks:
    """Masks over a larger batch. A mask function sees one state's batch, so each copy asks anew."""

    def __init__(self, masks: BranchMasks, own: torch.Size, wanted: torch.Size) -> None:
        self._masks = masks
        self._own = own
        self._wanted = wanted
        added = len(wanted) - len(own)
        self._axes = [k for k, size in enumerate(wanted) if k < added or size != own[k - added]]
        self._front = list(range(len(self._axes)))

    def _each_copy(self, ask: Callable[[Tensor], Tensor], choices: Tensor) -> Tensor:
        moved = choices.movedim(self._axes, self._front)
        copies = moved.reshape(-1, *self._own, moved.shape[-1])
        masks = torch.stack([ask(copy) for copy in copies])
        return masks.reshape(*moved.shape[:-1], -1).movedim(self._front, self._axes)

    def __call__(self, chosen: Sequence[Tensor]) -> Tensor:
        if not chosen:
            return self._masks(chosen).expand(*self._wanted, -1)
        choices = torch.stack(list(chosen), -1)
        return self._each_copy(lambda copy: self._masks(copy.unbind(-1)), choices)

    def along(self, choices: Tensor) -> Tensor:
        return self._each_copy(self._masks.along, choices)


class DependentCategorical(BaseDistribution):
    """An autoregressive distribution over branches. `log_prob` is exact for any action.

    `entropy` and KL sum over the branches along one path: `taken` if given, else a fresh sample.
    They and their gradients are unbiased estimates. If other weights drew `taken`, that needs its
    `drawn_log_prob` under those, for an importance weight.
    `widest`, the mask from before any choice, only lowers the variance of the entropy's gradient.

    The taken action is scored under its stored masks, without asking `masks` again. Telling that
    action from others reads values; where that is ruled out (`torch.compile`, or an accelerator
    with `validate_args=False`), `masks` is asked and its answer for that action is dropped.
    """

    has_enumerate_support = True
    drawn_log_prob: Tensor | None = None

    def __init__(
        self,
        logits: Tensor,
        branches: Sequence[int],
        masks: BranchMasks,
        taken: Path | None = None,
        validate_args: bool | None = None,
        widest: Tensor | None = None,
    ) -> None:
        self.branches = tuple(branches)
        self._widest = widest
        self._logits = logits
        self._masks = masks
        self._validate = validate_args is not False
        self._taken = None if taken is None else _copied(taken)
        super().__init__(logits.shape[:-1], torch.Size([len(branches)]), validate_args=False)

    def choose_branches(self, pick: Callable[[MaskedCategorical], Tensor]) -> Path:
        """Choose every branch in turn with `pick`."""
        logits = self._logits.detach().split(list(self.branches), dim=-1)
        return choose_branches(
            self.branches,
            self._masks,
            lambda branch, mask: pick(MaskedCategorical(logits[branch], mask, self._validate)),
        )

    def greedy_path(self) -> Path:
        """The greedy choice in each branch in turn, since mask functions cannot be searched."""
        return self.choose_branches(lambda branch: branch.mode)

    def take(self, *, greedy: bool) -> Path:
        """Choose an action, and score it under the masks it met from now on."""
        path = self.greedy_path() if greedy else self.choose_branches(MaskedCategorical.sample)
        self._taken = _copied(path)
        self.drawn_log_prob = None
        return path

    def _under(self, mask: Tensor) -> MaskedMultiCategorical:
        return MaskedMultiCategorical(self._logits, mask, self.branches, validate_args=False)

    def _path(self) -> Path:
        return self._taken or self.choose_branches(MaskedCategorical.sample)

    def _masks_along(self, choices: Tensor) -> Tensor:
        if self._taken is None:
            return self._masks.along(choices)
        same = (choices == self._taken.choices).all(-1, keepdim=True)
        if expect_none(~same) or (is_eager() and self._validate and same.all()):
            return self._taken.mask
        return torch.where(same, self._taken.mask, self._masks.along(choices))

    @property
    def mode(self) -> Tensor:
        return self.greedy_path().choices

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = (*sample_shape, *self.batch_shape)
        if not math.prod(shape):
            return self._logits.new_zeros(*shape, len(self.branches), dtype=torch.int64)
        return self.expand(shape).choose_branches(MaskedCategorical.sample).choices

    def log_prob(self, value: Tensor) -> Tensor:
        value = read_value(value, self.batch_shape, self._logits.device, self.event_shape)
        if value.shape[:-1] != self.batch_shape:
            shape = torch.broadcast_shapes(value.shape[:-1], self.batch_shape)
            if not math.prod(shape):
                return self._logits.new_zeros(shape)
            return self.expand(shape).log_prob(value.expand(*shape, -1))
        choices = value.long()
        mask = self._masks_along(choices)
        # An illegal choice may leave a later branch empty, which _under would open.
        legal = is_allowed(mask, choices, self.branches).all(-1)
        return torch.where(legal, self._under(mask).log_prob(value), -math.inf)

    def entropy(self) -> Tensor:
        path = self._path()
        along = self._under(path.mask)
        entropy = along.entropy()
        if not entropy.requires_grad:
            return self._reweighted(entropy, path, along)
        log_probs = along.logits
        terms = _entropy_terms(log_probs.detach())
        if self._widest is not None:  # A baseline, which no choice changes.
            terms = terms - _entropy_terms(self._under(self._widest).logits.detach())
        return self._reweighted(entropy + self._path_term(path, log_probs, terms), path, along)

    def _reweighted(self, estimate: Tensor, path: Path, along: MaskedMultiCategorical) -> Tensor:
        """`estimate` times the path's probability, over the one that it was drawn with."""
        if self.drawn_log_prob is None:
            return estimate
        with torch.no_grad():
            log_ratio = along.log_prob(path.choices) - self.drawn_log_prob
            # A row without a usable path, such as a dead agent's, is left as it is.
            ratio = log_ratio.nan_to_num(0, 0, 0).clamp(max=_LARGEST_LOG_RATIO).exp()
        return estimate * ratio.to(estimate.dtype)

    def _path_term(self, path: Path, log_probs: Tensor, terms: Tensor) -> Tensor:
        """Zero, with the gradient that a sum of `terms` has through which path is taken.

        Each choice is credited with the terms of the branches after it, as in REINFORCE. Both
        tensors are `[..., sum(branches)]`.
        """
        sizes, first, _ = branch_layout(self.branches, log_probs.device)
        running = terms.cumsum(-1)
        later = running[..., -1:] - running.index_select(-1, first + sizes - 1)
        inside = torch.minimum(path.choices.clamp(min=0), sizes - 1)
        chosen = log_probs.gather(-1, first + inside)
        chosen = torch.where((inside == path.choices) & chosen.isfinite(), chosen, 0)
        return ((chosen - chosen.detach()) * later).sum(-1)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return all_combinations(self, self.branches, self._logits.device, expand=expand)

    def expand(
        self, batch_shape: Sequence[int], _instance: object = None
    ) -> "DependentCategorical":
        shape = expanded_shape(self, batch_shape)
        if shape == self.batch_shape:
            return self
        taken = self._taken
        if taken is not None:
            taken = Path(taken.choices.expand(*shape, -1), taken.mask.expand(*shape, -1))
        wide = DependentCategorical(
            self._logits.expand(*shape, -1),
            self.branches,
            _RepeatedMasks(self._masks, self.batch_shape, shape),
            taken,
            self._validate,
            None if self._widest is None else self._widest.expand(*shape, -1),
        )
        wide.drawn_log_prob = self.drawn_log_prob
        return wide


def _entropy_terms(log_probs: Tensor) -> Tensor:
    return (-log_probs.exp() * log_probs).nan_to_num(0, 0, 0)


def _copied(path: Path) -> Path:
    return Path(path.choices.clone(), path.mask.clone())


@register_kl(DependentCategorical, DependentCategorical)
def _kl(p: DependentCategorical, q: DependentCategorical) -> Tensor:
    check_comparable(p, q, p.branches, q.branches)
    shape = torch.broadcast_shapes(p.batch_shape, q.batch_shape)
    p = p.expand(shape)
    q = q.expand(shape)
    path = p._path()
    theirs = q._masks_along(path.choices)
    p_along = p._under(path.mask)
    q_along = q._under(theirs)
    total = kl_divergence(p_along, q_along)
    if total.requires_grad:
        log_probs = p_along.logits
        terms = (log_probs.exp() * (log_probs - q_along.logits)).detach().nan_to_num(0, 0, 0)
        total = total + p._path_term(path, log_probs, terms)
    total = p._reweighted(total, path, p_along)
    return torch.where(empty_branches(theirs, q.branches).any(-1), math.inf, total)
