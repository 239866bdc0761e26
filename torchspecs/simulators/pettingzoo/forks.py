"""Copies of a turn-based PettingZoo game that OpenSpiel's searches can play ahead in."""

import copy
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from torchspecs._extras import require
from torchspecs.simulators.pettingzoo.play import Agent, TurnBasedGame

# From a simulator, an agent, its observation and its info, to its mask.
MaskOf = Callable[[Any, Agent, object, object], np.ndarray]


class Fork:
    """Has the methods of a `pyspiel.State` that the searches call. Returns count from the fork.

    Args:
        start: The simulator's own number for action 0.
    """

    def __init__(
        self, game: TurnBasedGame, agents: Sequence[Agent], mask_of: MaskOf, start: int
    ) -> None:
        self._game = game.forked()
        self._agents = agents
        self._mask_of = mask_of
        self._start = start
        self._returns = [0.0] * len(agents)
        self._game.show_mover(self._see)

    def _see(self, agent: Agent, observation: object, info: object) -> None:
        if agent in self._game.acting:
            self.mask = self._mask_of(self._game.simulator, agent, observation, info)
            self.mover = agent
            self.observation = observation

    @property
    def simulator(self) -> Any:
        return self._game.simulator

    def clone(self) -> "Fork":
        other = copy.copy(self)
        other._game = self._game.forked()
        return other

    def apply_action(self, action: int) -> None:
        rewards = self._game.step({self.mover: int(action) + self._start}, self._see)
        pairs = zip(self._agents, self._returns, strict=True)
        self._returns = [total + float(rewards.get(agent, 0)) for agent, total in pairs]

    def legal_actions(self, player: int | None = None) -> list[int]:
        return np.flatnonzero(self.mask).tolist()

    def current_player(self) -> int:
        return self._agents.index(self.mover)

    def is_terminal(self) -> bool:
        return any(self._game.flags)

    def is_chance_node(self) -> bool:
        return False

    def returns(self) -> list[float]:
        """Less their mean, so that a draw is worth 0 whatever it pays, as the searches expect."""
        mean = sum(self._returns) / len(self._returns)
        return [total - mean for total in self._returns]

    def player_return(self, player: int) -> float:
        return self.returns()[player]

    def get_game(self) -> SimpleNamespace:
        """PettingZoo does not describe a game, so it is taken to be a usual one: a win pays 1."""
        usual = require("pyspiel", "openspiel").load_game("tic_tac_toe")
        methods = ("get_type", "max_utility", "num_players")
        return SimpleNamespace(**{name: getattr(usual, name) for name in methods})
