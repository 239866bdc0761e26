"""Estimates from a few random games how long a search would take. It counts moves, not seconds."""

import random
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import mul

from torchspecs.errors import SetupError
from torchspecs.games.search.trees import Position
from torchspecs.simulators.openspiel.view import is_state

# The positions that a search may visit for one move, which take a minute or two. A PettingZoo
# position is a deep copy of the env.
_MOST_POSITIONS = 20_000_000
_MOST_COPIES = 400_000
# With moves in no particular order, alpha-beta visits about this power of the positions.
_PRUNED = 0.75
_PROBES = 16
_LONGEST_PLAYOUT = 10_000
# The plies of each random game that stand for the middle game, which may have far more choices.
_MIDDLE_GAME = range(0, 60, 4)


def require_shallow(position: Position, plies: int, who: str) -> None:
    """Raise if a minimax of this depth would not answer in minutes."""
    is_pruned = position.get_game().get_type().chance_mode.name == "DETERMINISTIC"
    most = _most_positions(position)
    games = [_choices_by_ply(position, _MIDDLE_GAME[-1] + plies, seed) for seed in range(_PROBES)]
    later = [game[start:] for game in games for start in _MIDDLE_GAME if start < len(game)]
    sizes = map(max, _tree_sizes(games, plies), _tree_sizes(later, plies))
    costs = [size**_PRUNED if is_pruned else size for size in sizes]
    if costs[-1] > most:
        fitting = max(sum(cost <= most for cost in costs), 1)
        raise SetupError(
            f"{who} would visit about {costs[-1]:.0e} positions of this game for one move; expected"
            f' at most {most:,}. Use "minimax:{fitting}" or fewer plies, or "mcts".'
        )


def _choices_by_ply(position: Position, plies: int, seed: int) -> list[float]:
    """Those of a random game. A chance move multiplies the choices of the ply after it."""
    choices: dict[int, float] = {}
    for ply, count in _random_game(position, plies, random.Random(seed)):
        choices[ply] = choices.get(ply, 1.0) * count
    return list(choices.values())


def _tree_sizes(games: Sequence[Sequence[float]], plies: int) -> list[float]:
    """The positions up to each depth, by Knuth: a game stands for the product of its choices."""
    by_ply = [0.0] * plies
    for game in games:
        for ply, paths in enumerate(accumulate(game[:plies], mul)):
            by_ply[ply] += paths / len(games)
    return list(accumulate(by_ply))


def require_few_playouts(position: Position, simulations: int, who: str) -> None:
    """Raise if this many random games would not end in minutes."""
    draw = random.Random(0)
    lengths = []
    for _ in range(_PROBES // 4):
        lengths.append(sum(1 for _ in _random_game(position, _LONGEST_PLAYOUT, draw)))
        if lengths[-1] >= _LONGEST_PLAYOUT and not is_state(position):
            raise SetupError(
                f"{who} plays random games to their end, and one went on for"
                f' {_LONGEST_PLAYOUT:,} moves. Use "minimax", or give the game a limit on moves.'
            )
    length = sum(lengths) / len(lengths)
    most = _most_positions(position)
    if simulations * length > most:
        raise SetupError(
            f"{who} would play about {simulations * length:.0e} moves of this game to choose one;"
            f' expected at most {most:,}. Use "mcts:{int(most / length)}" or fewer simulations.'
        )


def _most_positions(position: Position) -> int:
    return _MOST_POSITIONS if is_state(position) else _MOST_COPIES


def _random_game(position: Position, plies: int, draw: random.Random) -> Iterator[tuple[int, int]]:
    """The ply and the number of choices at each move. A chance move takes no ply of its own."""
    state = position.clone()
    ply = 0
    while ply < plies and not state.is_terminal():
        moves = state.legal_actions()
        yield ply, len(moves)
        ply += not state.is_chance_node()
        state.apply_action(draw.choice(moves))
