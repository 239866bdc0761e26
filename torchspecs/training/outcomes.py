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


def results_by_seat(episodes: Iterable[Episode]) -> dict[tuple[str, int], list[int]]:
    """The `outcome` of each of the policy's games, by its group and its place there."""
    games = defaultdict(list)
    for episode in episodes:
        games[episode.env, episode.game].append(episode)
    results = defaultdict(list)
    for players in games.values():
        returns = [each.sums["return"] for each in players]
        for each in (player for player in players if player.scored):
            results[each.group, each.agent].append(outcome(each.sums["return"], returns))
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
