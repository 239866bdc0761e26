"""From the episodes that were played to the numbers of an `Evaluation`."""

import math
from collections.abc import Iterable, Sequence

from torchspecs._compat.python import warn_caller
from torchspecs.diagnostics.columns import RENAMED
from torchspecs.evaluation.episodes import Episode
from torchspecs.evaluation.figures import KnownFigures
from torchspecs.evaluation.scores import Evaluation, mean, means_by_key, standard_error
from torchspecs.evaluation.tracker import MOVES
from torchspecs.games.opponents.base import Opponent, RandomOpponent
from torchspecs.games.outcomes import record, results_by_seat, seem_a_team
from torchspecs.spec.groups import Group

# The games per seat that must be alike to be taken for one game repeated.
_LEAST_REPEATS = 5


def add_returns(
    result: Evaluation, episodes: Sequence[Episode], groups: Iterable[Group], *, has_games: bool
) -> None:
    """Fill in the returns of the policy's episodes. Without `has_games`, the env never ended."""
    samples = [(each.env, each.game if has_games else each.number) for each in episodes]
    returns = [each.totals["return"] for each in episodes]
    result.mean_return = mean(returns)
    result.standard_error = standard_error(returns, samples)
    by_group = means_by_key((each.group, each.totals["return"]) for each in episodes)
    names = [group.name or "agent" for group in groups]
    result.by_group = {name: by_group[name] for name in names if name in by_group}

    pairs = list(zip(samples, episodes, strict=True))
    result.episode_returns = means_by_key((sample, each.sums["return"]) for sample, each in pairs)
    result.cut_episodes = len({sample for sample, each in pairs if each.is_cut})
    nonfinite = {sample for sample, each in pairs if not math.isfinite(each.sums["return"])}
    result.nonfinite_episodes = len(nonfinite)
    if nonfinite:
        warn_caller(
            "The env gave a reward that is NaN or infinite during an evaluation, so the mean return"
            " is not a finite number. Check the reward for a division by zero or an overflow."
        )


def add_figures(result: Evaluation, episodes: Sequence[Episode], known: KnownFigures) -> None:
    """Fill in the task's figures and the env's, after any `outcomes`."""
    summed = means_by_key(pair for each in episodes for pair in each.totals.items())
    ours = {name: value for name, value in summed.items() if name not in ("return", MOVES)}
    if result.outcomes:
        ours["win_rate"] = result.outcomes["win_rate"]
    if any(each.is_cut for each in episodes):
        ours["return_so_far"] = mean([each.sums["return"] for each in episodes])
    result.figures = dict(ours)
    reported = means_by_key(pair for one in known.of(episodes) for pair in one.items())
    for name, value in reported.items():
        result.figures[RENAMED + name if name in ours else name] = value


def add_outcomes(result: Evaluation, episodes: Sequence[Episode], opponent: Opponent) -> None:
    """Fill in wins, draws and losses, from the episodes of both sides."""
    is_team = opponent.games.is_cooperative if opponent.games else None
    if is_team is None:
        is_random = isinstance(opponent, RandomOpponent)
        is_team = seem_a_team(result.game_returns, against_random=is_random)
    if is_team is None:
        warn_caller(
            "All players got the same return in every game, which may be a team's result or a draw,"
            ' so wins and losses are left out. Add "cooperative": True to the env\'s `metadata` for'
            ' a team, or "cooperative": False for rivals.'
        )
        return
    outcomes = results_by_seat(episodes, is_team=is_team)
    for name, group in opponent.groups.items():
        agents = opponent.group_map.get(name)
        for index in range(group.agent_shape[0]):
            if (name, index) in outcomes:
                seat = str(agents[index]) if agents else f"{name}_{index}"
                result.by_seat[seat] = record(outcomes[name, index])
    result.outcomes = record([outcome for seat in outcomes.values() for outcome in seat])


def drop_errors_if_repeated(result: Evaluation, episodes: Sequence[Episode]) -> None:
    """Two greedy policies play the same game over and over, unless chance has a part in it."""
    seats = {(each.group, each.agent) for each in episodes}
    games = {(each.group, each.agent, each.sums[MOVES], each.sums["return"]) for each in episodes}
    if len(games) > len(seats) or len(episodes) < _LEAST_REPEATS * len(seats):
        return
    result.standard_error = math.nan
    for shares in (result.outcomes, *result.by_seat.values()):
        shares.update({name: math.nan for name in shares if name.endswith("_error")})
    warn_caller(
        "Both players are greedy, and each seat's games all had the same length and result. They"
        " are probably one game repeated, so the standard errors are NaN. For varied games, let"
        " both sample: greedy=False, or --sample."
    )
