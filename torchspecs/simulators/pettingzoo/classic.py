"""What PettingZoo's classic games know and do not offer: their boards, cards and moves."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pettingzoo import AECEnv

_BETS = ("call", "raise", "fold", "check")
_MOVE_NAMES = {
    "leduc_holdem": _BETS,
    "texas_holdem": _BETS,
    "texas_holdem_no_limit": ("fold", "check or call", "raise half pot", "raise pot", "all in"),
    "rps": ("rock", "paper", "scissors", "lizard", "spock"),
}
_OPEN_GAMES = ("chess", "connect_four", "go", "tictactoe")


def _classic_name(game: AECEnv) -> str | None:
    module = type(game).__module__
    return module.rpartition(".")[2] if module.startswith("pettingzoo.classic") else None


def hides_information(game: AECEnv) -> bool | None:
    """Whether this is one of the classic card games; None for an env that is no classic."""
    name = _classic_name(game)
    return None if name is None else name not in _OPEN_GAMES


def is_cooperative(game: AECEnv) -> bool | None:
    """Whether this is the classic game whose players are a team; None for any other env."""
    name = _classic_name(game)
    return None if name is None else name == "hanabi"


def classic_board(game: AECEnv) -> Hashable | None:
    """The cells of the two classic games in which they are the whole state."""
    name = _classic_name(game)
    if name == "tictactoe":
        return tuple(game.board.squares)
    return tuple(game.board) if name == "connect_four" else None


def classic_text(game: AECEnv, agent: Hashable) -> str | None:
    """What a player knows, in the classic games whose observation a person cannot read."""
    name = _classic_name(game)
    seat = game.possible_agents.index(agent)
    if name == "hanabi":
        return game.hanabi_env.game_state.observation_string(seat)
    if name == "rps":
        last = classic_move_name(game, agent, int(game.observe(agent)))
        return f"Their last move: {last if game.num_moves else 'none'}."
    if name not in _MOVE_NAMES:
        return None
    seen = game.env.get_state(seat)["raw_obs"]
    table = seen.get("public_cards", seen.get("public_card")) or "none"
    return f"Your hand: {seen['hand']}. On the table: {table}. Chips bet: {seen['all_chips']}."


def classic_move_name(game: AECEnv, agent: Hashable, action: int) -> str | None:
    """The name of a legal move in a classic game, if it has one."""
    name = _classic_name(game)
    if name == "chess":
        from pettingzoo.classic.chess.chess_utils import action_to_move

        return game.board.san(action_to_move(game.board, action, game.possible_agents.index(agent)))
    names = _MOVE_NAMES.get(name or "", ())
    return names[action] if action < len(names) else None
