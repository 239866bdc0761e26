"""Uses of PettingZoo's internals."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from gymnasium import Space
from gymnasium.utils import EzPickle

from torchspecs.errors import SetupError

_CONVERTER = "turn_based_aec_to_parallel_wrapper"
_CHECKING_WRAPPERS = {
    "AssertOutOfBoundsWrapper",
    "OrderEnforcingWrapper",
    "TerminateIllegalWrapper",
}


_BETS = ("call", "raise", "fold", "check")
_MOVE_NAMES = {
    "leduc_holdem": _BETS,
    "texas_holdem": _BETS,
    "texas_holdem_no_limit": ("fold", "check or call", "raise half pot", "raise pot", "all in"),
    "rps": ("rock", "paper", "scissors", "lizard", "spock"),
}
_OPEN_GAMES = ("chess", "connect_four", "go", "tictactoe")


def without_checks(game: Any) -> Any:
    """The game below the wrappers that only relay its attributes, which takes as long as a move."""
    return without_checks(game.env) if type(game).__name__ in _CHECKING_WRAPPERS else game


def game_in_turns(env: Any) -> Any:
    """The turn-based game that `turn_based_aec_to_parallel` made into `env`, or None."""
    if any(cls.__name__ == _CONVERTER for cls in type(env).__mro__):
        return env.aec_env
    inner = vars(env).get("env")
    return game_in_turns(inner) if hasattr(inner, "possible_agents") else None


def is_bare_converter(env: Any) -> bool:
    """Whether `env` is the result of `turn_based_aec_to_parallel`, with nothing added."""
    return type(env).__name__ == _CONVERTER


def position(owner: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The attributes of a classic game, which itself pickles only its constructor's arguments."""
    if isinstance(owner, EzPickle) and _module(owner).startswith(("pettingzoo.classic", "shimmy")):
        kept = {k: v for k, v in vars(owner).items() if not _module(v).startswith("pygame")}
        yield owner, kept
        for value in kept.values():
            yield from position(getattr(value, "unwrapped", None))


def fork(layers: Sequence[Any]) -> Any:
    """A deep copy of an env, from its layers. `EzPickle` would give a new game in its place."""
    copies: dict[int, Any] = {id(layer): object.__new__(type(layer)) for layer in layers}
    for layer in layers:
        own = vars(layer)
        shared = {name: value for name, value in own.items() if _never_changes(value)}
        try:
            copied = copy.deepcopy({k: v for k, v in own.items() if k not in shared}, copies)
        except TypeError as error:
            raise SetupError(
                f"a search plays ahead in copies of the env, and {type(layer).__name__} cannot be"
                f" copied: {error}. Keep such things out of its attributes, or use no search."
            ) from error
        vars(copies[id(layer)]).update(shared, **copied)
    return copies[id(layers[0])]


def _never_changes(value: Any) -> bool:
    """Spaces take far longer to copy than a board does, and pygame's objects cannot be copied."""
    inner = next(iter(value.values()), None) if type(value) is dict else value
    return isinstance(inner, Space) or _is_drawing(inner)


def _is_drawing(value: Any) -> bool:
    first = value[0] if type(value) is list and value else value
    return _module(first).startswith("pygame")


def _classic_name(game: Any) -> str | None:
    module = _module(game)
    return module.rpartition(".")[2] if module.startswith("pettingzoo.classic") else None


def hides_information(game: Any) -> bool:
    """Whether this is one of the classic card games. Other envs do not say."""
    return _classic_name(game) not in (None, *_OPEN_GAMES)


def classic_move_name(game: Any, agent: Any, action: int) -> str | None:
    """The name of a legal move in a classic game, if it has one."""
    if (name := _classic_name(game)) == "chess":
        from pettingzoo.classic.chess.chess_utils import action_to_move

        return game.board.san(action_to_move(game.board, action, game.possible_agents.index(agent)))
    names = _MOVE_NAMES.get(name or "", ())
    return names[action] if action < len(names) else None


def _module(value: Any) -> str:
    return type(value).__module__
