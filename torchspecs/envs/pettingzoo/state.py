"""The global state of a PettingZoo env, which central critics and mixers read."""

import math
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from torchspecs.envs.masks.places import member, wrappers_of
from torchspecs.envs.pettingzoo.play import ParallelGame, TurnBasedGame
from torchspecs.errors import SpecError

# A larger state is a picture of the world. It is slow to draw, and no input for an MLP.
_MOST_VALUES = 2**14


class GlobalState:
    """Reads `state()` as float32 arrays of one shape. A space other than a `Box` is flattened."""

    def __init__(self, space: spaces.Space[Any] | None, first: Any) -> None:
        self._space = space
        self.shape = self._array(first).shape

    @classmethod
    def of(cls, game: TurnBasedGame | ParallelGame) -> Self | None:
        """None unless the env has a `state()` that gives numbers. This may reset the game."""
        simulator = game.simulator
        if not any(map(_defines_state, wrappers_of(simulator))):
            return None
        space = member(simulator, "state_space")
        if isinstance(space, spaces.Box) and math.prod(space.shape) > _MOST_VALUES:
            return None
        is_flattened = isinstance(space, spaces.Space) and not isinstance(space, spaces.Box)
        game.reset(None, None, lambda *_: None)
        try:
            first = simulator.state()
            state = None if first is None else cls(space if is_flattened else None, first)
        except Exception:  # It is unwritten, or not numbers. The env can be played all the same.
            return None
        return state if state and 0 < math.prod(state.shape) <= _MOST_VALUES else None

    def _array(self, value: Any) -> np.ndarray:
        flat = value if self._space is None else spaces.flatten(self._space, value)
        return np.atleast_1d(np.asarray(flat, np.float32))

    def read(self, game: TurnBasedGame | ParallelGame, out: np.ndarray) -> None:
        """Write the game's state into `out`. Zeros fill one that has shrunk as agents left."""
        try:
            state = self._array(game.simulator.state())
        except Exception:
            if any(game.flags):  # It need not work once all agents have left.
                return
            raise
        if state.size > out.size:
            raise SpecError(
                f"the env's state() has shape {list(state.shape)}; expected {list(self.shape)}, as"
                " after its first reset. Pad it to one shape, with room for every possible agent."
            )
        values = out.reshape(-1)
        values[: state.size] = state.ravel()
        values[state.size :] = 0


def _defines_state(layer: Any) -> bool:
    """PettingZoo's own base classes and wrappers only raise, or pass the call on."""
    method = getattr(type(layer), "state", None)
    module = getattr(method, "__module__", None) or ""
    return callable(method) and not module.startswith("pettingzoo.utils")
