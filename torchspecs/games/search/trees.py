"""Chooses a move with OpenSpiel's minimax or its Monte Carlo tree search.

`allowed` are the moves that may be chosen in a position, which a rule may have made fewer than the
legal ones.
"""

from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import torch

from torchspecs._arguments import whole_number
from torchspecs._extras import require
from torchspecs.envs.games import Games
from torchspecs.errors import SetupError

MOST_SIMULATIONS = 100_000
_UCT_EXPLORATION = 2.0
_PUCT_EXPLORATION = 2.0
_MOST_REMEMBERED = 4096
# A `pyspiel.State`, or an object with its methods. OpenSpiel is optional, and has no type stubs.
Position = Any
# From an agent, its observation and its mask.
Prior = Callable[[Hashable, object, np.ndarray], np.ndarray]
Value = Callable[[Hashable, object, np.ndarray], float]
Answer = TypeVar("Answer")


def _algorithm(name: str) -> ModuleType:
    return require(f"open_spiel.python.algorithms.{name}", "openspiel")


def require_searchable(games: Games, players: int, who: str, fix: str) -> None:
    """Raise unless `who` can search these games."""
    problem = games.search_problem()
    if not problem and players != 2:
        problem = f"it has {players} players, and not two"
    if problem:
        raise SetupError(f"{who} cannot search this game: {problem}. {fix}")
    _algorithm("mcts")


def checked_simulations(simulations: object) -> int:
    """One simulation would not even look at the moves."""
    return whole_number("simulations", simulations, 2, MOST_SIMULATIONS)


def seeded_by_torch() -> np.random.RandomState:
    """A generator for the searches, which the seed of a run or an evaluation then decides."""
    return np.random.RandomState(int(torch.randint(2**31, (), device="cpu")))


def minimax_moves(position: Position, allowed: Sequence[int], plies: int) -> list[int]:
    """All the moves that are best when looking this far ahead. An open game counts as a draw."""
    minimax = _algorithm("minimax")
    me = position.current_player()
    game = position.get_game()
    has_chance = game.get_type().chance_mode.name != "DETERMINISTIC"

    def so_far(state: Position) -> float:
        return state.player_return(me)

    def value(move: int) -> float:
        after = position.clone()
        after.apply_action(move)
        if has_chance:
            return minimax.expectiminimax(after, plies - 1, so_far, me)[0]
        return minimax.alpha_beta_search(game, after, so_far, plies - 1, me)[0]

    # One search per move, since OpenSpiel's own result is only the first of the best.
    values = np.array([value(move) for move in allowed])
    return np.array(allowed)[values >= values.max() - 1e-9].tolist()


class Guide:
    """An evaluator for OpenSpiel's MCTS, from a policy's chances and its critic's value."""

    def __init__(self, games: Games, chances: Prior, value: Value) -> None:
        self._games = games
        self._chances = chances
        self._value = value

    def remembering(self) -> "Guide":
        """This guide for one search, in which other orders of moves reach the same positions."""
        return Guide(self._games, _remembering(self._chances), _remembering(self._value))

    def prior(self, position: Position) -> list[tuple[int, float]]:
        if position.is_chance_node():
            return position.chance_outcomes()
        # The search does its sums one by one, which Python's own floats are quicker at.
        chances = self._chances(*self._games.turn(position)).tolist()
        # A hook's mask gives a chance of 0.
        return [(move, chances[move]) for move in position.legal_actions() if chances[move]]

    def evaluate(self, position: Position) -> list[float]:
        value = self._value(*self._games.turn(position))
        share = value if position.current_player() == 0 else -value
        first, second = position.returns()
        return [first + share, second - share]


def _remembering(
    question: Callable[[Hashable, object, np.ndarray], Answer],
) -> Callable[[Hashable, object, np.ndarray], Answer]:
    answers: dict[Hashable, Answer] = {}

    def answer(agent: Hashable, observation: object, mask: np.ndarray) -> Answer:
        key = agent, _contents(observation), mask.tobytes()
        if key in answers:
            return answers[key]
        found = question(agent, observation, mask)
        if len(answers) < _MOST_REMEMBERED:
            answers[key] = found
        return found

    return answer


def _contents(observation: object) -> Hashable:
    """Equal only for equal observations of one space. One of an unknown type equals no other."""
    if type(observation) is np.ndarray and not observation.dtype.hasobject:
        return observation.dtype.num, observation.tobytes()
    if type(observation) is dict:
        return *observation, *map(_contents, observation.values())
    return observation if type(observation) is int else object()


class _FromRoot:
    """Keeps an evaluator to the allowed moves in the first position that it is asked about."""

    def __init__(self, evaluator: Guide, allowed: Sequence[int]) -> None:
        self._evaluator = evaluator
        self._allowed = set(allowed)
        self.evaluate = evaluator.evaluate

    def prior(self, position: Position) -> list[tuple[int, float]]:
        pairs = self._evaluator.prior(position)
        allowed = self._allowed
        self._allowed = set()
        if not allowed:
            return pairs
        kept = [pair for pair in pairs if pair[0] in allowed] or [(move, 1) for move in allowed]
        total = sum(chance for _, chance in kept)
        return [(move, chance / total) for move, chance in kept]


def mcts_move(
    position: Position,
    allowed: Sequence[int],
    simulations: int,
    random: np.random.RandomState,
    guide: Guide | None = None,
) -> int:
    """The move that the search settles on. With no `guide`, it plays each leaf out at random."""
    if len(allowed) == 1:
        return allowed[0]
    mcts = _algorithm("mcts")
    evaluator = guide.remembering() if guide else mcts.RandomRolloutEvaluator(1, random)
    bot = mcts.MCTSBot(
        position.get_game(),
        _PUCT_EXPLORATION if guide else _UCT_EXPLORATION,
        simulations,
        _FromRoot(evaluator, allowed),
        random_state=random,
        child_selection_fn=mcts.SearchNode.puct_value if guide else mcts.SearchNode.uct_value,
        dont_return_chance_node=guide is not None,
    )
    return int(bot.step(position))
