"""OpenSpiel's games, for opponents, a search and a person."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from torchspecs.envs.games import Games
from torchspecs.simulators.openspiel.view import View, hides_information, is_cooperative

if TYPE_CHECKING:
    import pyspiel


def player_name(player: int) -> str:
    """The agent in this seat."""
    return f"player_{player}"


def _number(agent: Hashable) -> int:
    return int(str(agent).rpartition("_")[2])


class SpielGames(Games):
    """Each of `matches` has the current `state` of one env."""

    def __init__(self, game: pyspiel.Game, matches: Sequence[Any] = ()) -> None:
        self.spiel = game
        self.view = View(game)
        self._matches = matches
        self.shows_moves = not hides_information(game) or game.max_game_length() == 1
        self.is_cooperative = is_cooperative(game)

    def observation(self, env: int, agent: Hashable) -> object:
        return self.view.observation(self._matches[env].state, _number(agent))

    def search_problem(self) -> str | None:
        kind = self.spiel.get_type()
        problems = {
            "its players move at once": kind.dynamics.name != "SEQUENTIAL",
            "it hides information, which a search would see": hides_information(self.spiel),
            "it does not list its chance moves": kind.chance_mode.name == "SAMPLED_STOCHASTIC",
            "it pays rewards before its end": kind.reward_model.name != "TERMINAL",
            "it is not zero-sum": kind.utility.name != "ZERO_SUM",
        }
        return next((problem for problem, holds in problems.items() if holds), None)

    def position(self, env: int) -> pyspiel.State:
        return self._matches[env].state.clone()

    def identity(self, position: pyspiel.State) -> Hashable:
        return tuple(position.history())

    def turn(self, position: pyspiel.State) -> tuple[Hashable, object, np.ndarray]:
        view = self.view
        player = position.current_player()
        return player_name(player), view.observation(position, player), view.mask(position, player)

    def board(self, env: int, agent: Hashable) -> str | None:
        state = self._matches[env].state
        kind = self.spiel.get_type()
        if not hides_information(self.spiel):
            return str(state)
        if kind.provides_information_state_string:
            return state.information_state_string(_number(agent))
        return (
            state.observation_string(_number(agent)) if kind.provides_observation_string else None
        )

    def move_name(self, env: int, agent: Hashable, action: int) -> str:
        player = _number(agent)
        return (
            self._matches[env].state.action_to_string(player, action).removeprefix(f"[P{player}]")
        )
