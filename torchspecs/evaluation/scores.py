"""What an evaluation reports, and the statistics behind it."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from torchspecs.missions.numbering import Numbering

Key = TypeVar("Key", bound=Hashable)


@dataclass
class Evaluation:
    """What `evaluate` returns. In a game with an opponent, it is of the policy's seat.

    Attributes:
        mean_return: The return, averaged over agents and episodes.
        episodes: The number of episodes that the means cover.
        frames: Env steps played.
        illegal_actions: Actions that their mask forbade.
        figures: The means of the task's own figures, and of the numbers that the env puts in
            `info` at the end of an episode.
        by_mission: The mean return by mission name.
        standard_error: That of `mean_return`, over the env's episodes. NaN for one episode.
        mask_source: Where the mask came from. With None nothing masked, so no action could count
            as illegal.
        by_group: The mean return by group name. A single agent is the group "agent".
        cut_episodes: Episodes that did not end. They have no return, so the means are NaN, and
            the figure "return_so_far" counts them as far as they got.
        nonfinite_episodes: Episodes whose return is NaN or infinite.
        outcomes: In a game with an opponent: "games", "wins", "draws" and "losses", with
            "win_rate" and its standard error "win_error", and the same for "draw" and "loss".
        by_seat: The same by the name of the agent that the policy played.
        is_complete: False if `train` stopped it after fewer episodes than it had asked for.
        episode_returns: Each episode's mean return, by its env and its number there. That of a cut
            one is as far as it got.
        game_returns: For each episode that ended, the returns of all its agents.
    """

    mean_return: float
    episodes: int
    frames: int
    illegal_actions: int
    figures: dict[str, float] = field(default_factory=dict)
    by_mission: dict[str, float] = field(default_factory=dict)
    is_complete: bool = field(default=True, repr=False)
    standard_error: float = 0.0
    mask_source: str | None = None
    by_group: dict[str, float] = field(default_factory=dict)
    cut_episodes: int = 0
    nonfinite_episodes: int = 0
    outcomes: dict[str, float] = field(default_factory=dict)
    by_seat: dict[str, dict[str, float]] = field(default_factory=dict)
    episode_returns: dict[tuple[int, int], float] = field(
        default_factory=dict, repr=False, compare=False
    )
    game_returns: list[list[float]] = field(default_factory=list, repr=False, compare=False)

    @property
    def win_rate(self) -> float | None:
        """The share of games won, in a game with an opponent or where a figure has this name."""
        return self.figures.get("win_rate")


def mean(values: Sequence[float]) -> float:
    """NaN for no values. `statistics.fmean` raises for those, and for opposite infinities."""
    if not values:
        return math.nan
    plain = sum(values)
    return (math.fsum(values) if math.isfinite(plain) else plain) / len(values)


def means_by_key(pairs: Iterable[tuple[Key, float]]) -> dict[Key, float]:
    """The mean of each key's values, in the order of first appearance."""
    values = defaultdict(list)
    for key, value in pairs:
        values[key].append(value)
    return {key: mean(some) for key, some in values.items()}


def means_by_mission(
    numbering: Numbering, pairs: Iterable[tuple[tuple[int, ...], float]]
) -> dict[str, float]:
    """The mean by name, from values that each come with their "mission" and any "scenario"."""
    means = means_by_key(pairs)
    return {numbering.name(*numbers): means[numbers] for numbers in sorted(means)}


def standard_error(values: Sequence[float], episodes: Sequence[Hashable]) -> float:
    """The standard error of the mean of `values`, where those of one episode may be correlated.

    With as many values in each episode, it is the usual one of the episodes' own means. One
    episode shows no spread, which gives NaN.
    """
    centre = mean(values)
    if not math.isfinite(centre):
        return math.nan
    residuals: dict[Hashable, float] = defaultdict(float)
    for value, episode in zip(values, episodes, strict=True):
        residuals[episode] += value - centre
    count = len(residuals)
    if count == 1:
        return math.nan
    return math.hypot(*residuals.values()) * math.sqrt(count / (count - 1)) / len(values)
