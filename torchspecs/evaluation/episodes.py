"""Sums rewards and other figures over each agent's episodes."""

from collections.abc import Mapping

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchspecs.algorithms.returns.advantage import active_agents, agent_flags, agent_rewards
from torchspecs.algorithms.returns.scan import scan_forward
from torchspecs.spec.groups import Group


class EpisodeSums:
    """One group's running sums, by agent. An agent's episode runs from its first action to its end.

    Attributes:
        started: Which agents are in an episode, as `[envs, n_agents]`.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._sums: dict[str, Tensor] = {}
        self.started: Tensor | bool = False

    def add(
        self, batch: TensorDictBase, figures: Mapping[str, Tensor], *, seated: bool = False
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Add an `[envs, time]` batch's rewards, as "return", and its figures for each step.

        Returns where an agent's episode ends, and the sums so far, as `[time, envs, n_agents]`.
        For `seated` agents an episode is a whole game, even one that ends before their turn.
        """
        group, following = self._group, batch.get("next")
        done = agent_flags(group, following, "done").transpose(0, 1)
        goes_on = torch.cat([torch.ones_like(done[:1]), ~done[:-1]])
        acts = ~agent_flags(group, batch, "done") if seated else active_agents(group, batch)
        started = torch.ones_like(done)
        if acts is not None:
            started = scan_forward(acts.transpose(0, 1), goes_on, self.started)
        sums = {
            name: scan_forward(value.transpose(0, 1).double(), goes_on, self._sums.get(name, 0))
            for name, value in {**figures, "return": agent_rewards(group, following)}.items()
        }
        self._sums = {name: total[-1].masked_fill(done[-1], 0) for name, total in sums.items()}
        self.started = started[-1] & ~done[-1]
        return started & done, sums

    def returns(self, batch: TensorDictBase) -> tuple[list[float], Tensor | None]:
        """`add` without figures: the returns of the episodes that end in the batch, and where."""
        group, following = self._group, batch.get("next")
        if group.prefix or group.active_key in batch.keys() or following.get("done").any():
            ended, sums = self.add(batch, {})
            return sums["return"][ended].tolist(), ended
        # Most short batches end no episode, and the scans would cost a third of a gradient step.
        reward = agent_rewards(group, following).sum(1, dtype=torch.float64)
        self._sums["return"] = reward.add_(self._sums.get("return", 0))
        return [], None


def missions_where(group: Group, batch: TensorDictBase, chosen: Tensor) -> list[tuple[int, ...]]:
    """The "mission", and any "scenario", where the `[time, envs, n_agents]` flags are set."""
    entries = (batch.get(group.key(name), None) for name in ("mission", "scenario"))
    columns = (one.transpose(0, 1)[chosen].tolist() for one in entries if one is not None)
    return list(zip(*columns, strict=True))
