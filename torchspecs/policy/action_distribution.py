"""From a network's output and a state's limits to a distribution over the env's own actions."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import starmap
from typing import TypeAlias

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.distributions import Distribution, kl_divergence, register_kl

from torchspecs._compat.torch import is_eager
from torchspecs._devices import has_float64, moved
from torchspecs.distributions.base import BaseDistribution
from torchspecs.distributions.branch_order import Path
from torchspecs.distributions.categorical import MaskedCategorical
from torchspecs.distributions.dependent import DependentCategorical
from torchspecs.distributions.joint import JointCategorical
from torchspecs.distributions.multi_categorical import MaskedMultiCategorical
from torchspecs.distributions.truncated_normal import TruncatedNormal
from torchspecs.errors import SetupError
from torchspecs.masks.constraints import Constraints, narrow_joint
from torchspecs.masks.dependent import NextBranchMask
from torchspecs.spec.actions import Actions, bounds_of
from torchspecs.spec.batch import as_path
from torchspecs.spec.branches import stands_for_unbounded
from torchspecs.spec.groups import Group

# The spread of a continuous action, in half-widths of its range: at least, and at an output of 0.
_LEAST_SPREAD = 1e-3
_FIRST_SPREAD = 0.6
_SPREAD_SHIFT = math.log(math.expm1(_FIRST_SPREAD))
# Outputs are never scaled to a wider range.
WIDEST_SCALED = 1e30

# An action in the env's form: a tensor if it has one part, and else a tensordict of the parts.
Action: TypeAlias = Tensor | TensorDictBase
Discrete = MaskedCategorical | MaskedMultiCategorical | DependentCategorical


def location_and_scale(group: Group, output: Tensor) -> tuple[Tensor, Tensor]:
    """The normal's parameters. Outputs of -1 and 1 are a bounded dimension's two ends."""
    ranges = zip(group.spec.low, group.spec.high, strict=True)
    frames = [_centre_and_half_width(group, low, high) for low, high in ranges]
    centre, half_width = moved(torch.tensor(frames, dtype=output.dtype), output.device).unbind(-1)
    location, spread = output[..., group.spec.mask_size :].chunk(2, dim=-1)
    spread = torch.nn.functional.softplus(spread + _SPREAD_SHIFT) + _LEAST_SPREAD
    return centre + half_width * location, half_width * spread


def _centre_and_half_width(group: Group, low: float, high: float) -> tuple[float, float]:
    is_meant = group.scales_to_huge_bounds or not stands_for_unbounded(low, high)
    if is_meant and 0 < high - low < WIDEST_SCALED:
        return (low + high) / 2, (high - low) / 2
    return min(max(0, low), high), 1


def _require_float64(group: Group, output: Tensor) -> None:
    if not output.is_cpu and is_eager() and not has_float64(output.device):
        raise SetupError(
            f"{group} has continuous actions, whose distribution is computed in float64, and the"
            f' device "{output.device}" has no float64. Use device="cpu", or create the env with'
            " discrete actions."
        )


def _discrete_part(
    branches: tuple[int, ...],
    logits: Tensor,
    constraints: Constraints,
    masks: NextBranchMask | None,
    taken: Path | None,
    validate: bool,
) -> Discrete:
    mask, joint, _ = constraints
    assert mask is not None
    if masks is None and len(branches) == 1:
        return MaskedCategorical(logits, mask, validate_args=validate)
    if masks is None:
        return MaskedMultiCategorical(logits, mask, branches, validate_args=validate)
    if joint is not None and not masks.functions:
        allowed = partial(_combinations, mask, joint, branches)
        return JointCategorical(logits, branches, masks, taken, validate, combinations=allowed)
    # The mask of the draw itself follows the choices, so it is no baseline.
    widest = None if taken is not None and taken.mask is mask else mask
    return DependentCategorical(logits, branches, masks, taken, validate, widest=widest)


def _combinations(mask: Tensor, joint: Tensor, branches: tuple[int, ...]) -> Tensor:
    """What both masks allow, as `[..., prod(branches)]`."""
    return narrow_joint(mask, joint, branches)[1].flatten(-len(branches))


class ActionDistribution(BaseDistribution):
    """The product of a group's discrete and continuous parts, with values in the env's form.

    Args:
        output: The net's, `[..., output_size]`.
        constraints: With no empty row.
        masks: For branches that depend on each other.
        taken: The stored choices of such branches, and the masks that they met.
        validate: Whether a row that has no distribution is an error.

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
        self._mask = constraints.mask
        self._factors: list[Distribution] = []
        self.continuous: TruncatedNormal | None = None
        self.discrete: Discrete | None = None
        if group.spec.continuous_size:
            _require_float64(group, output)
            bounds = constraints.bounds
            if bounds is None:
                bounds = bounds_of(group.spec, output.device)
            low, high = bounds.unbind(-1)
            self.continuous = TruncatedNormal(*location_and_scale(group, output), low, high)
            self._factors.append(self.continuous)
        if constraints.mask is not None:
            logits = output if group.spec.is_discrete else output[..., : group.spec.mask_size]
            self.discrete = _discrete_part(
                group.branches, logits, constraints, masks, taken, validate
            )
            self._factors.append(self.discrete)
        super().__init__(output.shape[:-1], validate_args=False)

    def note_draw(self, actions: Actions, log_prob: Tensor) -> None:
        """Tell `Dependent` branches how likely the stored actions were when they were drawn."""
        assert isinstance(self.discrete, DependentCategorical)
        if log_prob.shape != self.batch_shape:
            return
        if self.continuous is not None:
            log_prob = log_prob - self.continuous.log_prob(actions.continuous)
        self.discrete.drawn_log_prob = log_prob.detach().clone()

    def simplest(self) -> Distribution:
        """The distribution inside, where its values already have the env's form; else this one."""
        part, *others = self._group.parts
        inner = self._factors[0]
        is_flat = "one_hot" not in part.form and part.shape == tuple(inner.event_shape)
        has_same_dtype = part.is_continuous or part.dtype == "int64"
        return inner if is_flat and has_same_dtype and not (others or part.path) else self

    def _flat_actions(self, pick: Callable[[Distribution], Tensor]) -> Actions:
        """What `pick` takes from each part. A part that the action lacks has no entries."""
        if self.discrete is None:
            values = pick(self._factors[0])
            return Actions(values, values[..., :0])
        choices = pick(self.discrete)
        if not self.discrete.event_shape:
            choices = choices.unsqueeze(-1)
        values = choices[..., :0] if self.continuous is None else pick(self.continuous)
        return Actions(values, choices)

    def choose(self, *, greedy: bool) -> tuple[Actions, Tensor | None]:
        """Flat actions, sampled or greedy, and the mask that the branches were chosen under."""

        def pick(part: Distribution) -> Tensor:
            return part.mode if greedy else part.sample()

        if not isinstance(self.discrete, DependentCategorical):
            return self._flat_actions(pick), self._mask
        choices, mask = self.discrete.take(greedy=greedy)
        values = choices[..., :0] if self.continuous is None else pick(self.continuous)
        return Actions(values, choices), mask

    def flat_log_prob(self, actions: Actions) -> Tensor:
        """The joint log-probability of flat actions."""
        terms = []
        if self.continuous is not None:
            terms.append(self.continuous.log_prob(actions.continuous))
        if self.discrete is not None:
            choices = actions.discrete if self.discrete.event_shape else actions.discrete[..., 0]
            terms.append(self.discrete.log_prob(choices))
        return reduce(torch.add, terms)

    def _in_env_form(self, actions: Actions) -> Action:
        group = self._group
        values = group.unflatten(actions)
        if len(values) == 1 and not group.parts[0].path:
            return values[0]
        names = [part.path for part in group.parts]
        return TensorDict(dict(zip(names, values, strict=True)), actions.discrete.shape[:-1])

    @property
    def mode(self) -> Action:
        return self._in_env_form(self._flat_actions(lambda part: part.mode))

    def sample(self, sample_shape: Sequence[int] = ()) -> Action:
        shape = torch.Size(sample_shape)
        return self._in_env_form(self._flat_actions(lambda part: part.sample(shape)))

    def log_prob(self, value: Action) -> Tensor:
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
