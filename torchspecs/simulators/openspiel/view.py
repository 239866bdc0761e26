"""What a player of an OpenSpiel game sees."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces

from torchspecs.errors import SpecError

if TYPE_CHECKING:
    import pyspiel


def is_state(value: object) -> bool:
    """Whether this is a `pyspiel.State`. OpenSpiel is not imported for the answer."""
    return "pyspiel" in sys.modules and isinstance(value, sys.modules["pyspiel"].State)


def hides_information(game: pyspiel.Game) -> bool:
    """Whether a player may not know the whole state."""
    return game.get_type().information.name != "PERFECT_INFORMATION"


def is_cooperative(game: pyspiel.Game) -> bool:
    """Whether all players are paid the same."""
    return game.get_type().utility.name == "IDENTICAL"


def why_unplayable(kind: pyspiel.GameType) -> str | None:
    """Why games of this `pyspiel.GameType` cannot be an env."""
    if kind.dynamics.name == "MEAN_FIELD":
        return "is a mean-field game, which has a population in place of players"
    if not (kind.provides_observation_tensor or kind.provides_information_state_tensor):
        return "gives its players only text, and a network needs a tensor"
    return None


class View:
    """The information state where information is hidden, and otherwise the observation.

    Many games show every player the same tensor, so the player's number comes with it.
    """

    def __init__(self, game: pyspiel.Game) -> None:
        kind = game.get_type()
        self.players = game.num_players()
        if problem := why_unplayable(kind):
            raise SpecError(f"OpenSpiel's {kind.short_name} {problem}. Choose another game.")
        recalls = hides_information(game) or not kind.provides_observation_tensor
        recalls &= kind.provides_information_state_tensor
        self.method = "information_state_tensor" if recalls else "observation_tensor"
        self.shape = tuple(getattr(game, f"{self.method}_shape")())
        self.actions = game.num_distinct_actions()

    def space(self) -> spaces.Space:
        """The space of `observation`."""
        tensor = spaces.Box(-np.inf, np.inf, self.shape, np.float32)
        if self.players == 1:
            return tensor
        return spaces.Dict(observation=tensor, seat=spaces.Discrete(self.players))

    def observation(self, state: pyspiel.State, player: int) -> object:
        """One player's, as `policy.act` takes it."""
        tensor = np.array(getattr(state, self.method)(player), np.float32).reshape(self.shape)
        return tensor if self.players == 1 else {"observation": tensor, "seat": player}

    def mask(self, state: pyspiel.State, player: int) -> np.ndarray:
        """One player's legal moves, as bools."""
        mask = np.zeros(self.actions, bool)
        mask[state.legal_actions(player)] = True
        return mask
