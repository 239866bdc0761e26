"""Follows the episodes of an evaluation, and picks those that count."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

from tensordict import TensorDictBase
from torch import Tensor

from torchspecs.envs.infos import Ending
from torchspecs.evaluation.episodes import EpisodeSums, missions_where
from torchspecs.evaluation.figures import Figures, figures_where, info_entries
from torchspecs.spec.groups import Group

# Marks, in a game with an opponent, the player whose moves are the policy's.
SCORED = "plays_the_policy"


class Episode(NamedTuple):
    """One agent's episode. `number` counts the agent's earlier ones, and `game` its env's.

    An opponent's is not `scored`.
    """

    group: str
    env: int
    game: int
    agent: int
    number: int
    cut: bool
    scored: bool
    mission: tuple[int, ...]
    sums: dict[str, float]
    info: Figures

    @property
    def totals(self) -> dict[str, float]:
        """The `sums` of a whole episode. Those of one that was cut are unknown."""
        return dict.fromkeys(self.sums, math.nan) if self.cut else self.sums


class Endings:
    """Keeps the figures that the simulators report, until their episodes are counted."""

    def __init__(self) -> None:
        self._figures: dict[Any, list[Figures]] = defaultdict(list)

    def put(self, ending: Ending) -> None:
        self._figures[ending.env, ending.game, ending.agent].append(ending.figures)

    def of(self, env: int, game: int, group: str, agent: int) -> Figures:
        """Those of an agent's next episode in this game, with those of the whole env."""
        shared, own = (self._figures.get((env, game, who)) for who in (None, (group, agent)))
        return (shared[0] if shared else {}) | (own.pop(0) if own else {})


class GroupEpisodes:
    """Tracks one group's episodes. Every agent of every env plays the same number of them.

    Taking the first episodes to end would favour short ones.
    """

    def __init__(
        self, group: Group, quota: Tensor, endings: Endings, *, has_missions: bool
    ) -> None:
        self.group, self.sums, self._endings = group, EpisodeSums(group), endings
        self._has_missions = has_missions
        self.quota = quota.reshape(quota.shape + (1,) * len(group.agent_shape))
        self.played = quota.new_zeros(len(quota), *group.agent_shape)
        self._games = quota.new_zeros(len(quota))

    def add(
        self, batch: TensorDictBase, figures: dict[str, Tensor], games: Tensor
    ) -> list[Episode]:
        """The episodes that end in an `[envs, time]` batch, and count.

        `games` is the number of episodes that each env had finished before each step.
        """
        seated = batch.get(self.group.key(SCORED), None) is not None
        ended, sums = self.sums.add(batch, figures, seated=seated)
        self._newest = batch, games, sums
        last = batch.get(("next", "done"), None)
        self._games = games[:, -1] + (
            0 if last is None else last[:, -1].reshape(len(games), -1).any(-1)
        )
        return self._counted(ended, cut=False) if ended.any() else []

    def cut(self, envs: Tensor) -> list[Episode]:
        """End the episodes that are under way in the envs that `envs` marks."""
        ended = self._newest[2]["return"].bool().zero_()
        ended[-1] = envs.reshape(-1, *[1] * len(self.group.agent_shape)) & self.sums.started
        return self._counted(ended, cut=True)

    def _counted(self, ended: Tensor, *, cut: bool) -> list[Episode]:
        batch, games, sums = self._newest
        numbers = self.played + ended.cumsum(0) - 1
        self.played = numbers[-1] + 1
        counted = ended & (numbers < self.quota)
        marks = batch.get(self.group.key(SCORED), None)
        scored = (counted if marks is None else marks.transpose(0, 1))[counted].tolist()
        missions = missions_where(self.group, batch, counted) if self._has_missions else None
        totals = {name: total[counted].tolist() for name, total in sums.items()}
        held = {} if cut else info_entries(self.group, batch.get("next"))
        infos = figures_where({name: one.transpose(0, 1) for name, one in held.items()}, counted)
        times, envs, agents = counted.reshape(*counted.shape[:2], -1).nonzero(as_tuple=True)
        columns = (one.tolist() for one in (envs, games[envs, times], agents, numbers[counted]))
        return [
            Episode(
                self.group.name or "agent",
                *(env, game, agent, number, cut, scored[i]),
                mission=missions[i] if missions else (),
                sums={name: column[i] for name, column in totals.items()},
                info=infos[i] | self._endings.of(env, game, self.group.name, agent),
            )
            for i, (env, game, agent, number) in enumerate(zip(*columns, strict=True))
        ]

    def by_env(self) -> Tensor:
        """The episodes that each env has finished, even if this group had no part in them."""
        return self.played.reshape(len(self.played), -1).amax(-1).maximum(self._games)

    def needs_more(self, td: TensorDictBase) -> bool:
        """Whether an agent that is playing, or about to, has not finished its quota."""
        active = td.get(self.group.active_key, None)
        if active is None:
            return bool((self.played < self.quota).any())
        playing = active.reshape(self.played.shape) | self.sums.started
        is_behind = (self.by_env() < self.quota.flatten()).any()
        return bool(is_behind or ((self.played < self.quota) & playing).any())
