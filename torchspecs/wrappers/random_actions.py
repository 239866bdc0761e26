"""A full action spec whose random draws obey the masks."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import Composite

from torchspecs._compat import tensordict_being_filled
from torchspecs.actions.branches import draw_allowed, draw_within
from torchspecs.actions.dependent import NextBranchMask
from torchspecs.actions.groups import Group, groups_in
from torchspecs.actions.limits import (
    Limits,
    limit_keys,
    narrow,
    read_limits,
    settle_empty_rows,
    spec_bounds,
)
from torchspecs.actions.rules import Rule
from torchspecs.actions.spec import Actions


class LiveState:
    """The state that an env is about to act in, shared with the copies of its action spec."""

    td: TensorDictBase | None = None


def _keeping_ties(name: str) -> Callable[..., Any]:
    def method(self: "MaskedActions", *args: Any, **kwargs: Any) -> Any:
        result = getattr(Composite, name)(self, *args, **kwargs)
        return self if result is self else MaskedActions.of(result, self.live, self.dependent_rules)

    return method


class MaskedActions(Composite):
    """TorchRL draws random actions from copies of the full action spec, so the spec must obey.

    Only the container is ours: its leaves stay TorchRL's own classes, which losses and actors
    look up by exact type.
    """

    live: LiveState | None = None
    dependent_rules: dict[str, list[Rule]] = {}  # noqa: RUF012
    _groups: dict[str, Group] | None = None

    @classmethod
    def of(
        cls, spec: Composite, live: LiveState | None, dependent_rules: dict[str, list[Rule]]
    ) -> "MaskedActions":
        """`spec`'s leaves, tied to an env's current state and its `Dependent` rules."""
        masked = cls(dict(spec.items()), shape=spec.shape, device=spec.device)
        masked.live, masked.dependent_rules = live, dependent_rules
        return masked

    clone = _keeping_ties("clone")
    expand = _keeping_ties("expand")
    squeeze = _keeping_ties("squeeze")
    to = _keeping_ties("to")
    unsqueeze = _keeping_ties("unsqueeze")

    def __getstate__(self) -> dict[str, Any]:
        # A copy in another process must not draw from a state that will never be updated.
        return {**super().__getstate__(), "live": None}

    def rand(self, shape: Any = None) -> TensorDictBase:
        """Draw uniformly among the allowed actions, branch by branch."""
        filled = tensordict_being_filled()
        wanted = (*(shape or ()), *self.shape)
        states = [td for td in (filled, self.live and self.live.td) if td is not None]
        states = [td for td in states if tuple(td.batch_size) in (wanted, tuple(self.shape))]
        if not states:
            return super().rand(shape)
        if self._groups is None:
            self._groups = groups_in(self, states[-1])
        drawn = self.zero(shape)
        for name, group in self._groups.items():
            holders = (td for td in states if any(k in td.keys(True) for k in limit_keys(group)))
            state = next(holders, states[-1])
            state = state if tuple(state.batch_size) == wanted else state.expand(wanted)
            group.write_actions(drawn, _draw(group, state, self.dependent_rules.get(name, [])))
        return drawn


def _draw(group: Group, td: TensorDictBase, dependent: list[Rule]) -> Actions:
    limits = settle_empty_rows(group, td, narrow(group, td, read_limits(group, td), (), "rule"))
    continuous = draw_within(spec_bounds(group, td) if limits.bounds is None else limits.bounds)
    return Actions(continuous, _draw_discrete(group, td, limits, dependent))


def _draw_discrete(
    group: Group, td: TensorDictBase, limits: Limits, dependent: list[Rule]
) -> torch.Tensor:
    if limits.mask is None:
        return torch.zeros(*group.leading_shape(td), 0, dtype=torch.int64)
    if not dependent and limits.joint is None:
        return draw_allowed(limits.mask, group.branches)
    next_mask = NextBranchMask(group, td, limits, dependent)
    chosen: list[torch.Tensor] = []
    for size in group.branches:
        chosen.append(draw_allowed(next_mask(chosen), (size,)).squeeze(-1))
    return torch.stack(chosen, dim=-1)
