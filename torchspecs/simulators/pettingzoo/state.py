"""The global state of a PettingZoo env, which central critics and mixers read."""

import math
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from torchspecs._compat.python import warn_caller
from torchspecs.errors import SpecError
from torchspecs.masks.discovery.places import member, wrappers_of
from torchspecs.simulators.pettingzoo.play import ParallelGame, TurnBasedGame

# A larger state is slow to build and to store, so it is read only for a learner that needs it.
_MOST_UNASKED = 2**14
# A larger one is a picture of the world, and no input for an MLP.
_MOST_VALUES = 2**18
_ADVICE = (
    "Make it return an array of one shape, with room for every possible agent, or None to have the"
    " agents' observations stand in for it."
)


class GlobalState:
    """Reads `state()` as float32 arrays of one shape. A space other than a `Box` is flattened."""

    def __init__(self, space: spaces.Space | None, first: object) -> None:
        self._space = space
        self._has_warned = False
        self.shape = self._array(first).shape

    @classmethod
    def offered(cls, game: TurnBasedGame | ParallelGame) -> Self | None:
        """None unless the env has a small `state()` that works. This may reset the game."""
        space = member(game.simulator, "state_space")
        if isinstance(space, spaces.Box) and math.prod(space.shape) > _MOST_UNASKED:
            return None
        try:
            state = cls.required(game)
        except SpecError:  # The env can be played all the same.
            return None
        return state if state and math.prod(state.shape) <= _MOST_UNASKED else None

    @classmethod
    def required(cls, game: TurnBasedGame | ParallelGame) -> Self | None:
        """None if the env has no `state()`. Raises if it has one that cannot be read."""
        simulator = game.simulator
        if not any(map(_defines_state, wrappers_of(simulator))):
            return None
        space = member(simulator, "state_space")
        is_flattened = isinstance(space, spaces.Space) and not isinstance(space, spaces.Box)
        game.reset(None, None, lambda *_: None)
        try:
            first = simulator.state()
            if first is None:
                return None
            state = cls(space if is_flattened else None, first)
        except NotImplementedError:
            return None
        except Exception as error:
            raise _unreadable(error) from error
        size = math.prod(state.shape)
        if size > _MOST_VALUES:
            raise SpecError(
                f"the env's state() has {size:,} values; expected at most {_MOST_VALUES:,}. Make it"
                " return fewer, or None to have the agents' observations stand in for it."
                ' central_critic="agents" and algorithm="vdn" do not read it.'
            )
        return state if size else None

    def _array(self, value: Any) -> np.ndarray:
        flat = value if self._space is None else spaces.flatten(self._space, value)
        return np.atleast_1d(np.asarray(flat, np.float32))

    def read(self, game: TurnBasedGame | ParallelGame, out: np.ndarray, *, required: bool) -> None:
        """Write the game's state into `out`. Unless it is `required`, a faulty one is NaN."""
        try:
            self._read(game, out.reshape(-1))
        except SpecError as error:
            if required:
                raise
            out.fill(np.nan)
            if not self._has_warned:
                self._has_warned = True
                warn_caller(f'"state" is NaN, which matters only if you read it: {error}')

    def _read(self, game: TurnBasedGame | ParallelGame, values: np.ndarray) -> None:
        try:
            state = self._array(game.simulator.state())
        except Exception as error:
            if any(game.flags):  # It need not work once all agents have left.
                return
            raise _unreadable(error) from error
        if state.size > values.size:
            raise SpecError(
                f"the env's state() has shape {list(state.shape)}; expected {list(self.shape)}, as"
                f" after its first reset. {_ADVICE}"
            )
        # Zeros fill a state that has shrunk as agents left.
        values[: state.size] = state.ravel()
        values[state.size :] = 0


def _unreadable(error: Exception) -> SpecError:
    return SpecError(f"reading the env's state() as numbers raised {error!r:.120}. {_ADVICE}")


def _defines_state(layer: object) -> bool:
    """PettingZoo's own base classes and wrappers only raise, or pass the call on."""
    method = getattr(type(layer), "state", None)
    module = getattr(method, "__module__", None) or ""
    return callable(method) and not module.startswith("pettingzoo.utils")
