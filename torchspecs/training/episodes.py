"""Sums rewards and other figures over each agent's episodes."""

from collections.abc import Mapping

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchspecs.actions.branches import is_allowed
from torchspecs.actions.groups import Group
from torchspecs.losses.advantage import active_agents, agent_flags


class EpisodeSums:
    """One group's running sums, by agent. An agent's episode runs from its first action to its end.

    Attributes:
        started: Which agents are in an episode, as `[*batch, n_agents]`.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._sums: dict[str, Tensor] = {}
        self.started: Tensor | bool = False

    def moves(self, td: TensorDictBase) -> tuple[Tensor, Tensor]:
        """Which agents act, and which end their episode, in the steps that `td` holds."""
        done = agent_flags(self._group, td.get("next"), "done")
        acts = active_agents(self._group, td)
        return torch.ones_like(done) if acts is None else acts, done

    def add(
        self, acts: Tensor, done: Tensor, figures: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Add one step. Return which agents it ends an episode for, and the sums including it."""
        sums = {name: self._sums.get(name, 0) + value for name, value in figures.items()}
        started = acts | self.started
        self._sums = {name: total * ~done for name, total in sums.items()}
        self.started = started & ~done
        return started & done, sums


def mask_figures(group: Group, td: TensorDictBase) -> tuple[int, float]:
    """How many actions in `td` its masks forbid, and the share of actions that they allow."""
    mask = td.get(group.mask_key, None)
    if mask is None:
        return 0, 1.0
    forbidden = ~is_allowed(mask, group.read_actions(td).discrete, group.branches).all(-1)
    if (acts := active_agents(group, td)) is not None:
        mask, forbidden = mask[acts], forbidden[acts]
    return int(forbidden.sum()), int(mask.sum()) / max(mask.numel(), 1)
