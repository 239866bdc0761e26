"""Board games at the tasks' defaults. MaskablePPO has no self-play, so there is no peer."""

from functools import cache, partial

import torchspecs as ts
from benchmarks.published.contest import Contest, Outcome, train_ours

GAMES = 400


@cache
def _trained(task, seconds, seed):
    return train_ours(task, seed, seconds)


def _share(task, seconds, outcome, seed, **options):
    result, took = _trained(task, seconds, seed)
    played = ts.evaluate(result.policy, task, episodes=GAMES, seed=10**6, **options)
    assert played.illegal_actions == 0
    return Outcome(100 * played.outcomes[outcome], result.frames, took)


def _against_two_plies(task, seconds, goal, simulations=None):
    title = f"{task} with {simulations or 'no'} simulations, against minimax:2"
    wins = partial(_share, task, seconds, "win_rate", opponent="minimax:2", simulations=simulations)
    return Contest(title, f"{goal}% wins", wins, None, seconds)


def _against_perfect_play(task):
    losses = partial(_share, task, 300, "loss_rate", opponent="minimax:9")
    return Contest(f"{task}, against minimax:9", "0% losses", losses, None, 300)


PETTINGZOO = _against_two_plies("pettingzoo/connect_four", 300, 65)
OPENSPIEL = [
    _against_two_plies("openspiel/connect_four", 600, 70),
    _against_two_plies("openspiel/connect_four", 600, 90, simulations=64),
]
TIC_TAC_TOE = [*map(_against_perfect_play, ("openspiel/tic_tac_toe", "pettingzoo/tictactoe"))]
