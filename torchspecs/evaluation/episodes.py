"""One agent's episode, and the sums over its steps."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from torchspecs.algorithms.returns.advantage import active_agents, agent_flags, agent_rewards
from torchspecs.evaluation.figures import Figures
from torchspecs.kernels.branch_arrays import any_set
from torchspecs.kernels.scan import scan_forward
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import Group


class Episode(NamedTuple):
    """One agent's episode in an evaluation.

    Attributes:
        game: The number of episodes that its env had finished before.
        number: The same for the agent alone.
        is_cut: Whether the evaluation stopped before it had ended.
        is_interrupted: Whether something above the simulator ended it.
        is_policys: False for an opponent's.
        mission: Its "mission" and any "scenario"; empty without missions.
        sums: Of its rewards, as "return", and of the figures that each step has.
        figures: Those of its last info.
    """

    group: str
    env: int
    agent: int
    game: int
    number: int
    is_cut: bool
    is_interrupted: bool
    is_policys: bool
    mission: tuple[int, ...]
    sums: Figures
    figures: Figures

    @property
    def totals(self) -> Figures:
        """The `sums` of a whole episode. Those of one that was cut are unknown."""
        return dict.fromkeys(self.sums, math.nan) if self.is_cut else self.sums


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
        self, batch: Batch, figures: Mapping[str, Tensor], *, whole_games: bool = False
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Add an `[envs, time]` batch's rewards, as "return", and its figures for each step.

        With `whole_games`, an agent has an episode even in a game that ends before its turn.

        Returns:
            Where an agent's episode ends, and the sums so far, as `[time, envs, n_agents]`.
        """
        group = self._group
        following = batch.following()
        done = agent_flags(group, following, "done").transpose(0, 1)
        goes_on = torch.cat([torch.ones_like(done[:1]), ~done[:-1]])
        acts = ~agent_flags(group, batch, "done") if whole_games else active_agents(group, batch)
        if acts is None:
            started = torch.ones_like(done)
        else:
            started = scan_forward(acts.transpose(0, 1), goes_on, self.started)
        sums = {
            name: scan_forward(value.transpose(0, 1).double(), goes_on, self._sums.get(name, 0))
            for name, value in {**figures, "return": agent_rewards(group, following)}.items()
        }
        self._sums = {name: total[-1].masked_fill(done[-1], 0) for name, total in sums.items()}
        self.started = started[-1] & ~done[-1]
        return started & done, sums

    def returns(self, batch: Batch) -> tuple[list[float], Tensor | None]:
        """`add` without figures: the returns of the episodes that end in the batch, and where."""
        group = self._group
        if group.prefix or group.active_key in batch or any_set(batch["next", "done"]):
            ended, sums = self.add(batch, {})
            return sums["return"][ended].tolist(), ended
        # Most short batches end no episode, and the scans would cost a third of a gradient step.
        reward = agent_rewards(group, batch.following()).sum(1, dtype=torch.float64)
        self._sums["return"] = reward.add_(self._sums.get("return", 0))
        return [], None


def missions_where(group: Group, batch: Batch, chosen: Tensor) -> list[tuple[int, ...]]:
    """The "mission", and any "scenario", where the `[time, envs, n_agents]` flags are set."""
    keys = [key for key in (group.key("mission"), group.key("scenario")) if key in batch]
    columns = [batch[key].transpose(0, 1)[chosen].tolist() for key in keys]
    return list(zip(*columns, strict=True))
