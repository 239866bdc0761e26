"""Wins, draws and losses, from the returns of the players of each game."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from torchspecs.evaluation.episodes import Episode
from torchspecs.evaluation.scores import mean

_KINDS = {1: ("wins", "win"), 0: ("draws", "draw"), -1: ("losses", "loss")}
_PAY_OF_A_WIN = 1.0


def outcome(own: float, returns: Sequence[float]) -> int:
    """1, 0 or -1: whether a player's return is above the mean of all players', or below it."""
    # Rewards are float32, so those of a zero-sum game need not add up to exactly 0.
    margin = 1e-6 * max(map(abs, returns))
    lead = own - mean(returns)
    return int(lead > margin) - int(lead < -margin)


def results_by_seat(
    episodes: Iterable[Episode], *, is_team: bool
) -> dict[tuple[str, int], list[int]]:
    """The `outcome` of each of the policy's games, by its group and its place there.

    The players of a team are compared with 0, and not with each other.
    """
    results = defaultdict(list)
    for players in _decided_games(episodes):
        returns = [0.0] if is_team else [each.sums["return"] for each in players]
        for each in players:
            if each.is_policys:
                results[each.group, each.agent].append(outcome(each.sums["return"], returns))
    return results


def returns_by_game(episodes: Iterable[Episode]) -> list[list[float]]:
    """The returns of all the players, for each game that has ended with finite ones."""
    return [[each.sums["return"] for each in players] for players in _decided_games(episodes)]


def seem_a_team(games: Sequence[Sequence[float]], *, against_random: bool) -> bool | None:
    """Whether players whose game does not say so are a team; None if the returns cannot tell.

    Equal returns alone prove nothing: rivals get those too, when every game is a draw.
    """
    if any(min(returns) != max(returns) for returns in games):
        return False
    pays = {returns[0] for returns in games}
    if len(pays) > 1:
        return True if against_random else None
    return False if all(abs(pay) < _PAY_OF_A_WIN for pay in pays) else None


def is_zero_sum(games: Sequence[Sequence[float]]) -> bool:
    """Whether the players' returns add up to 0 in every game."""
    return bool(games) and all(outcome(0.0, returns) == 0 for returns in games)


def _decided_games(episodes: Iterable[Episode]) -> list[list[Episode]]:
    """The players of each game that has ended with finite returns."""
    games = defaultdict(list)
    for episode in episodes:
        games[episode.env, episode.game].append(episode)
    return [
        players
        for players in games.values()
        if all(math.isfinite(each.totals["return"]) for each in players)
    ]


def record(results: Sequence[int]) -> dict[str, float]:
    """The number of games, then of each outcome its count, its rate and that rate's error."""
    games = len(results)
    found: dict[str, float] = {"games": games}
    for value, (plural, singular) in _KINDS.items():
        count = results.count(value)
        rate = count / games if games else math.nan
        error = math.sqrt(rate * (1 - rate) / (games - 1)) if games > 1 else math.nan
        found |= {plural: count, f"{singular}_rate": rate, f"{singular}_error": error}
    return found
