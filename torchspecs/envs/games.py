"""What opponents, a search and a person may ask about a batch of games."""

from collections.abc import Hashable
from typing import Any

import numpy as np


class Games:
    """`simulation.games()` gives this. The base knows nothing beyond the tensordict.

    An `env` is an index into the batch, and an `agent` is a name from the `group_map`.

    Attributes:
        shows_moves: Whether every player sees the others' moves.
        is_cooperative: Whether the players are one team; None if the game does not say.
        spiel: The `pyspiel.Game`, if it is one.
    """

    shows_moves = True
    is_cooperative: bool | None = None
    spiel: Any = None

    def observation(self, env: int, agent: Hashable) -> Any:
        """That of an agent who acts, as the simulator gave it; None if it is not kept."""

    def search_problem(self) -> str | None:
        """Why the games cannot be searched, in words that follow "cannot search this game: "."""
        return "only OpenSpiel's games, and PettingZoo's own turn-based envs, can be played ahead"

    def position(self, env: int) -> Any:
        """A copy of the game as it stands, with the methods of a `pyspiel.State`."""
        raise NotImplementedError

    def identity(self, position: Any) -> Hashable | None:
        """What is equal only for equal positions; None if nothing is known to be."""
        return None

    def turn(self, position: Any) -> tuple[Hashable, object, np.ndarray]:
        """Who is to move in a position, with that agent's observation and mask."""
        raise NotImplementedError

    def board(self, env: int, agent: Hashable) -> str | None:
        """What a person in this agent's seat may see, as text."""

    def move_name(self, env: int, agent: Hashable, action: int) -> str:
        """What a person calls a legal move."""
        return str(action)
