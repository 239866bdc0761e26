"""Wins, draws and losses, from the returns of the players of each game."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from torchspecs.training.scores import mean
from torchspecs.training.tally import Episode

_KINDS = {1: ("wins", "win"), 0: ("draws", "draw"), -1: ("losses", "loss")}


def outcome(own: float, returns: Sequence[float]) -> int:
    """1, 0 or -1: whether a player's return is above the mean of all players', or below it."""
    # Rewards are float32, so those of a zero-sum game need not add up to exactly 0.
    lead, margin = own - mean(returns), 1e-6 * max(map(abs, returns))
    return int(lead > margin) - int(lead < -margin)


def results_by_seat(
    episodes: Iterable[Episode], *, may_cooperate: bool
) -> dict[tuple[str, int], list[int]]:
    """The `outcome` of each of the policy's games, by its group and its place there.

    With `may_cooperate`, players whose returns never differ are a team, and are compared with 0.
    """
    games = defaultdict(list)
    for episode in episodes:
        games[episode.env, episode.game].append(episode)
    returns = {game: [each.sums["return"] for each in some] for game, some in games.items()}
    is_team = may_cooperate and all(len(set(some)) == 1 for some in returns.values())
    results = defaultdict(list)
    for game, players in games.items():
        for each in (player for player in players if player.scored):
            result = outcome(each.sums["return"], [0.0] if is_team else returns[game])
            results[each.group, each.agent].append(result)
    return results


def record(results: Sequence[int]) -> dict[str, float]:
    """The number of games, then of each outcome its count, its rate and that rate's error."""
    games = len(results)
    found: dict[str, float] = {"games": games}
    for value, (plural, singular) in _KINDS.items():
        count = results.count(value)
        rate = count / games if games else math.nan
        error = math.sqrt(rate * (1 - rate) / (games - 1)) if games > 1 else 0.0
        found |= {plural: count, f"{singular}_rate": rate, f"{singular}_error": error}
    return found
