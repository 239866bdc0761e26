"""From a network's output and a state's limits to a distribution over the env's own actions."""

import math
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.distributions import Distribution, constraints, kl_divergence, register_kl

from torchspecs.actions.groups import Group, as_path
from torchspecs.actions.limits import Limits, own_bounds
from torchspecs.actions.spec import Actions
from torchspecs.actions.walk import BranchMasks, Path
from torchspecs.distributions.categorical import MaskedCategorical
from torchspecs.distributions.dependent import DependentCategorical
from torchspecs.distributions.hybrid import Hybrid
from torchspecs.distributions.multi_categorical import MaskedMultiCategorical
from torchspecs.distributions.truncated_normal import TruncatedNormal

# The spread of a continuous action, in half-widths of its range: at least, and at an output of 0.
_LEAST_SPREAD, _FIRST_SPREAD = 1e-3, 0.6
_SPREAD_SHIFT = math.log(math.expm1(_FIRST_SPREAD))


def location_and_scale(group: Group, output: Tensor) -> tuple[Tensor, Tensor]:
    """The normal's parameters. Outputs of -1 and 1 are a bounded dimension's two ends."""
    ranges = zip(group.spec.low, group.spec.high, strict=True)
    frames = [
        ((low + high) / 2, (high - low) / 2)
        if 0 < high - low < 1e30
        else (min(max(0, low), high), 1)
        for low, high in ranges
    ]
    centre, half_width = output.new_tensor(frames).unbind(-1)
    location, spread = output[..., group.spec.mask_size :].chunk(2, dim=-1)
    spread = torch.nn.functional.softplus(spread + _SPREAD_SHIFT) + _LEAST_SPREAD
    return centre + half_width * location, half_width * spread


class ActionDistribution(Distribution):
    """A group's distribution, whose values have the env's own form.

    That is a tensor for an action of one part, and otherwise a tensordict of the parts.

    Attributes:
        discrete: Over the branches, or None.
        continuous: Over the continuous dimensions, or None.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(
        self,
        group: Group,
        output: Tensor,
        limits: Limits,
        masks: BranchMasks | None = None,
        taken: Path | None = None,
        *,
        validate: bool = True,
    ) -> None:
        self._group, self._mask = group, limits.mask
        self.discrete: Any = None
        self.continuous: Any = None
        if limits.mask is not None:
            logits = output if group.spec.is_discrete else output[..., : group.spec.mask_size]
            if masks is not None:
                self.discrete = DependentCategorical(logits, group.branches, masks, taken, validate)
            elif len(group.branches) == 1:
                self.discrete = MaskedCategorical(logits, limits.mask, validate_args=validate)
            else:
                self.discrete = MaskedMultiCategorical(
                    logits, limits.mask, group.branches, validate_args=validate
                )
        if group.spec.continuous_size:
            bounds = own_bounds(group, output.device) if limits.bounds is None else limits.bounds
            self.continuous = TruncatedNormal(
                *location_and_scale(group, output), *bounds.unbind(-1)
            )
        self._flat: Any = self.discrete or self.continuous
        if group.spec.is_hybrid:
            self._flat = Hybrid(self.continuous, self.discrete)
        super().__init__(output.shape[:-1], validate_args=False)

    def simplest(self) -> Distribution:
        """The distribution inside, where its values already have the env's form; else this one."""
        part, *others = self._group.parts
        flat_form = "one_hot" not in part.form and part.shape == tuple(self._flat.event_shape)
        same_type = part.is_continuous or part.dtype == "int64"
        return self._flat if not others and not part.path and flat_form and same_type else self

    def _as_actions(self, continuous: Any, discrete: Any) -> Actions:
        """Flat actions from a value of `continuous` and one of `discrete`, either maybe None."""
        if isinstance(self.discrete, MaskedCategorical):
            discrete = discrete.unsqueeze(-1)
        return Actions(continuous, discrete)

    def choose(self, *, greedy: bool) -> tuple[Actions, Tensor | None]:
        """Flat actions, sampled or greedy, and the mask that the branches were chosen under."""

        def pick(distribution: Any) -> Any:
            return distribution and (distribution.mode if greedy else distribution.sample())

        is_dependent = isinstance(self.discrete, DependentCategorical)
        discrete, mask = (
            self.discrete.take(pick) if is_dependent else (pick(self.discrete), self._mask)
        )
        return self._as_actions(pick(self.continuous), discrete), mask

    def flat_log_prob(self, actions: Actions) -> Tensor:
        """The joint log-probability of flat actions."""
        continuous, discrete = actions
        if isinstance(self.discrete, MaskedCategorical):
            discrete = discrete.squeeze(-1)
        if self._group.spec.is_hybrid:
            return self._flat.log_prob((continuous, discrete))
        return self._flat.log_prob(discrete if self.discrete else continuous)

    def _in_env_form(self, value: Any) -> Any:
        group = self._group
        actions = self._as_actions(*(value if group.spec.is_hybrid else (value, value)))
        values = group.unflatten(actions)
        if len(values) == 1 and not group.parts[0].path:
            return values[0]
        leading = actions[self.discrete is not None].shape[:-1]
        names = [part.path for part in group.parts]
        return TensorDict(dict(zip(names, values, strict=True)), batch_size=leading)

    @property
    def mode(self) -> Any:
        return self._in_env_form(self._flat.mode)

    def sample(self, sample_shape: Any = ()) -> Any:
        return self._in_env_form(self._flat.sample(sample_shape))

    def log_prob(self, value: Any) -> Tensor:
        """Takes what `sample` gives, or a root tensordict that holds the group's action keys."""
        group = self._group
        if isinstance(value, Tensor):
            return self.flat_log_prob(group.flatten([value]))
        from_root = value.get(as_path(group.action_keys[0]), None) is not None
        keys = group.action_keys if from_root else [part.path for part in group.parts]
        return self.flat_log_prob(group.flatten([value.get(key) for key in keys]))

    def entropy(self) -> Tensor:
        return self._flat.entropy()


@register_kl(ActionDistribution, ActionDistribution)
def _kl(p: ActionDistribution, q: ActionDistribution) -> Tensor:
    return kl_divergence(p._flat, q._flat)
