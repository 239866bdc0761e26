"""A full action spec whose random draws obey the masks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import EnvBase

from torchspecs._compat.torchrl import tensordict_being_filled
from torchspecs.actions.branches import draw_allowed, draw_within
from torchspecs.actions.dependent import NextBranchMask
from torchspecs.actions.groups import Group, groups_in
from torchspecs.actions.limits import (
    limit_keys,
    narrow,
    read_limits,
    settle_empty_rows,
    spec_bounds,
)
from torchspecs.actions.rules import Rule
from torchspecs.actions.spec import Actions
from torchspecs.envs.annotated_spec import AnnotatedSpec


class LiveState:
    """The state that an env is about to act in, shared with the copies of its action spec."""

    td: TensorDictBase | None = None


class MaskNotes(NamedTuple):
    """What a masked env's action spec knows beyond shapes.

    `unmasked` names the groups whose mask is only a filler, with everything always allowed.
    """

    live: LiveState | None = None
    dependent: Mapping[str, list[Rule]] = {}
    unmasked: frozenset[str] = frozenset()


def mask_notes(env: EnvBase) -> MaskNotes:
    """The notes of an env's action spec; empty ones if it has no mask of ours."""
    spec = env.full_action_spec
    return spec.notes if isinstance(spec, MaskedActions) else MaskNotes()


class MaskedActions(AnnotatedSpec):
    """TorchRL draws random actions from copies of the full action spec, so the spec must obey.

    Only the container is ours: its leaves stay TorchRL's own classes, which losses and actors
    look up by exact type.
    """

    notes = MaskNotes()
    _groups: dict[str, Group] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A copy in another process must not draw from a state that will never be updated.
        return {**super().__getstate__(), "notes": self.notes._replace(live=None)}

    def rand(self, shape: Any = None) -> TensorDictBase:
        """Draw uniformly among the allowed actions, branch by branch."""
        filled = tensordict_being_filled()
        wanted = (*(shape or ()), *self.shape)
        live = self.notes.live.td if self.notes.live else None
        states = [td for td in (filled, live) if td is not None]
        states = [td for td in states if tuple(td.batch_size) in (wanted, tuple(self.shape))]
        if not states:
            return super().rand(shape)
        if self._groups is None:
            self._groups = groups_in(self, states[-1])
        drawn = TensorDict(batch_size=wanted, device=self.device)
        for name, group in self._groups.items():
            holders = (
                td for td in states if any(td.get(k, None) is not None for k in limit_keys(group))
            )
            state = next(holders, states[-1])
            state = state if tuple(state.batch_size) == wanted else state.expand(wanted)
            dependent = self.notes.dependent.get(name, [])
            # The env's own state, if it is in reach: outer transforms may have changed `state`.
            own = states[-1] if tuple(states[-1].batch_size) == wanted else state
            if group.agent_shape:
                drawn.set(group.prefix, TensorDict(batch_size=group.leading_shape(drawn)))
            group.write_actions(drawn, _draw(group, state, dependent, own))
        return drawn


def _draw(group: Group, td: TensorDictBase, dependent: list[Rule], own: TensorDictBase) -> Actions:
    limits = settle_empty_rows(group, td, narrow(group, td, read_limits(group, td), (), "rule"))
    continuous = discrete = torch.empty(0)
    if group.spec.continuous_size:
        continuous = draw_within(spec_bounds(group, td) if limits.bounds is None else limits.bounds)
    if dependent or limits.joint is not None:
        discrete = _draw_in_turn(group, NextBranchMask(group, own, limits, dependent))
    elif limits.mask is not None:
        discrete = draw_allowed(limits.mask, group.branches)
    return Actions(continuous, discrete)


def _draw_in_turn(group: Group, next_mask: NextBranchMask) -> torch.Tensor:
    chosen: list[torch.Tensor] = []
    for size in group.branches:
        chosen.append(draw_allowed(next_mask(chosen), (size,)).squeeze(-1))
    return torch.stack(chosen, dim=-1)
