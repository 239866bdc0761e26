"""From a network's output and a state's limits to a distribution over the env's own actions."""

import math
from collections.abc import Callable
from functools import partial, reduce
from itertools import starmap
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.distributions import Distribution, kl_divergence, register_kl

from torchspecs.distributions.base import BaseDistribution
from torchspecs.distributions.branch_order import Path
from torchspecs.distributions.categorical import MaskedCategorical
from torchspecs.distributions.dependent import DependentCategorical
from torchspecs.distributions.joint import JointCategorical
from torchspecs.distributions.multi_categorical import MaskedMultiCategorical
from torchspecs.distributions.truncated_normal import TruncatedNormal
from torchspecs.masks.constraints import Constraints, narrow_joint
from torchspecs.masks.dependent import NextBranchMask
from torchspecs.spec.actions import Actions, bounds_of
from torchspecs.spec.batch import as_path
from torchspecs.spec.branches import stands_for_unbounded
from torchspecs.spec.groups import Group

# The spread of a continuous action, in half-widths of its range: at least, and at an output of 0.
_LEAST_SPREAD, _FIRST_SPREAD = 1e-3, 0.6
_SPREAD_SHIFT = math.log(math.expm1(_FIRST_SPREAD))
# Outputs are never scaled to a wider range.
WIDEST_SCALED = 1e30


def location_and_scale(group: Group, output: Tensor) -> tuple[Tensor, Tensor]:
    """The normal's parameters. Outputs of -1 and 1 are a bounded dimension's two ends."""
    frames = [
        ((low + high) / 2, (high - low) / 2)
        if 0 < high - low < WIDEST_SCALED
        and (group.scales_to_huge_bounds or not stands_for_unbounded(low, high))
        else (min(max(0, low), high), 1)
        for low, high in zip(group.spec.low, group.spec.high, strict=True)
    ]
    centre, half_width = output.new_tensor(frames).unbind(-1)
    location, spread = output[..., group.spec.mask_size :].chunk(2, dim=-1)
    spread = torch.nn.functional.softplus(spread + _SPREAD_SHIFT) + _LEAST_SPREAD
    return centre + half_width * location, half_width * spread


def _combinations(mask: Tensor, joint: Tensor, branches: tuple[int, ...]) -> Tensor:
    """What both masks allow, as `[..., prod(branches)]`."""
    return narrow_joint(mask, joint, branches)[1].flatten(-len(branches))


class ActionDistribution(BaseDistribution):
    """The product of a group's discrete and continuous parts, with values in the env's form.

    That is a tensor for an action of one part, and otherwise a tensordict of the parts.

    Attributes:
        discrete: Over the branches, or None.
        continuous: Over the continuous dimensions, or None.
    """

    def __init__(
        self,
        group: Group,
        output: Tensor,
        constraints: Constraints,
        masks: NextBranchMask | None = None,
        taken: Path | None = None,
        *,
        validate: bool = True,
    ) -> None:
        self._group = group
        self._mask: Any = constraints.mask
        self.discrete: Any = None
        self.continuous: Any = None
        if constraints.mask is not None:
            logits = output if group.spec.is_discrete else output[..., : group.spec.mask_size]
            if masks is not None and constraints.joint is not None and not masks.functions:
                allowed = partial(
                    _combinations, constraints.mask, constraints.joint, group.branches
                )
                self.discrete = JointCategorical(
                    logits, group.branches, masks, taken, validate, combinations=allowed
                )
            elif masks is not None:
                # The mask of the draw itself follows the choices, so it is no baseline.
                widest = None if taken and taken.mask is constraints.mask else constraints.mask
                self.discrete = DependentCategorical(
                    logits, group.branches, masks, taken, validate, widest=widest
                )
            elif len(group.branches) == 1:
                self.discrete = MaskedCategorical(logits, constraints.mask, validate_args=validate)
            else:
                self.discrete = MaskedMultiCategorical(
                    logits, constraints.mask, group.branches, validate_args=validate
                )
        if group.spec.continuous_size:
            ends = (
                bounds_of(group.spec, output.device)
                if constraints.bounds is None
                else constraints.bounds
            )
            self.continuous = TruncatedNormal(*location_and_scale(group, output), *ends.unbind(-1))
        self._factors = [each for each in (self.continuous, self.discrete) if each is not None]
        super().__init__(output.shape[:-1], validate_args=False)

    def note_draw(self, actions: Actions, log_prob: Tensor) -> None:
        """Tell `Dependent` branches how likely the stored actions were when they were drawn."""
        if log_prob.shape != self.batch_shape:
            return
        if self.continuous:
            log_prob = log_prob - self.continuous.log_prob(actions.continuous)
        self.discrete.drawn_log_prob = log_prob.detach().clone()

    def simplest(self) -> Distribution:
        """The distribution inside, where its values already have the env's form; else this one."""
        (part, *others), inner = self._group.parts, self._factors[0]
        flat_form = "one_hot" not in part.form and part.shape == tuple(inner.event_shape)
        same_type = part.is_continuous or part.dtype == "int64"
        return inner if not others and not part.path and flat_form and same_type else self

    def _as_actions(self, continuous: Any, discrete: Any) -> Actions:
        """Flat actions from a value of `continuous` and one of `discrete`, either maybe None."""
        is_scalar = isinstance(self.discrete, MaskedCategorical)
        return Actions(continuous, discrete.unsqueeze(-1) if is_scalar else discrete)

    def choose(self, *, greedy: bool) -> tuple[Actions, Tensor | None]:
        """Flat actions, sampled or greedy, and the mask that the branches were chosen under."""

        def pick(distribution: Any) -> Any:
            return distribution and (distribution.mode if greedy else distribution.sample())

        if isinstance(self.discrete, DependentCategorical):
            path = self.discrete.take(greedy=greedy)
        else:
            path = Path(pick(self.discrete), self._mask)
        return self._as_actions(pick(self.continuous), path.choices), path.mask

    def flat_log_prob(self, actions: Actions) -> Tensor:
        """The joint log-probability of flat actions."""
        terms = [self.continuous.log_prob(actions.continuous)] if self.continuous else []
        if self.discrete:
            choices = actions.discrete if self.discrete.event_shape else actions.discrete[..., 0]
            terms.append(self.discrete.log_prob(choices))
        return reduce(torch.add, terms)

    def _in_env_form(self, pick: Callable[[Any], Tensor]) -> Any:
        group = self._group
        actions = self._as_actions(*(d and pick(d) for d in (self.continuous, self.discrete)))
        values = group.unflatten(actions)
        if len(values) == 1 and not group.parts[0].path:
            return values[0]
        leading = actions[self.discrete is not None].shape[:-1]
        names = [part.path for part in group.parts]
        return TensorDict(dict(zip(names, values, strict=True)), batch_size=leading)

    @property
    def mode(self) -> Any:
        return self._in_env_form(lambda factor: factor.mode)

    def sample(self, sample_shape: Any = ()) -> Any:
        return self._in_env_form(lambda factor: factor.sample(sample_shape))

    def log_prob(self, value: Any) -> Tensor:
        """Takes what `sample` gives, or a root tensordict that holds the group's action keys."""
        group = self._group
        if isinstance(value, Tensor):
            return self.flat_log_prob(group.flatten([value]))
        from_root = value.get(as_path(group.action_keys[0]), None) is not None
        keys = group.action_keys if from_root else [part.path for part in group.parts]
        return self.flat_log_prob(group.flatten([value.get(key) for key in keys]))

    def entropy(self) -> Tensor:
        return reduce(torch.add, [factor.entropy() for factor in self._factors])


@register_kl(ActionDistribution, ActionDistribution)
def _kl(p: ActionDistribution, q: ActionDistribution) -> Tensor:
    return reduce(torch.add, starmap(kl_divergence, zip(p._factors, q._factors, strict=True)))
