"""Gives the policy one seat in each game, in rotation, and the opponent the others."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchspecs.envs.arrays import ArrayEnv, ArrayLayer, with_rows
from torchspecs.envs.codecs import Arrays
from torchspecs.errors import IllegalActionError
from torchspecs.evaluation.tally import SCORED
from torchspecs.games.opponents.base import Opponent
from torchspecs.masks.constraints import read_constraints
from torchspecs.masks.legality import check_actions
from torchspecs.torchrl.envs.wrapped import wrap
from torchspecs.torchrl.masking.action_spec import mask_info
from torchspecs.torchrl.masking.transform import ResettingTransform
from torchspecs.training.rollouts import Policy

_ADVICE = "Make it choose among the moves that its `mask` allows."


class Seats:
    """Neighbouring envs start in different seats, and each moves on by one seat per game.

    Args:
        guest: The opponent's one seat, if the policy is to have all the others.

    Attributes:
        own: By group, the policy's seats, as `[envs, n_agents]`.
    """

    def __init__(self, opponent: Opponent, first_seat: int = 0, guest: int | None = None) -> None:
        self.opponent, env, self._guest = opponent, opponent.env, guest
        self.groups, self.layout = list(opponent.groups.values()), opponent.layout
        self._first = first_seat + np.arange(self.layout.num_envs)
        self.games = np.full(self.layout.num_envs, -1)
        self._dependent = mask_info(env).dependent
        specs = env.observation_spec, env.full_done_spec, env.state_spec
        self._keys = {key for spec in specs for key in spec.keys(True, True)}
        self.own: dict[str, np.ndarray] = {}

    def begin(self, envs: np.ndarray) -> None:
        """A new game starts in the envs that this marks."""
        self.games += envs
        ends = np.cumsum([group.agent_shape[0] for group in self.groups])
        seats = np.eye(ends[-1], dtype=bool)[(self._first + self.games) % ends[-1]]
        if self._guest is not None:
            seats[:] = np.arange(ends[-1]) != self._guest
        self.own = dict(zip(self.opponent.groups, np.split(seats, ends[:-1], 1), strict=True))
        self.opponent.begin(envs)

    def active(self, state: Arrays, *, own: bool) -> Arrays:
        """Each group's "active", for the policy's seats alone or for the others."""
        return {
            group.active_key: _where(self.own[group.name] == own, state[group.active_key], False)
            for group in self.groups
        }

    def moves(self, state: Arrays) -> Arrays:
        """The opponent's actions in a state of the env; none if it is not to move."""
        active = self.active(state, own=False)
        if not any(rows.any() for rows in active.values()):
            return {}
        seen = {key: value for key, value in state.items() if key in self._keys} | active
        moves = self.opponent.act(dict(seen))
        moves = {key: moves[key] for group in self.groups for key in group.action_keys}
        td, chosen = self.layout.tensordict(seen), self.layout.tensordict(moves)
        for group in self.groups:
            dependent = self._dependent.get(group.name, [])
            try:
                check_actions(group, chosen, td, read_constraints(group, td), dependent, _ADVICE)
            except IllegalActionError as error:
                name = self.opponent.name
                raise IllegalActionError(f"the opponent {name} moved illegally: {error}") from None
        return moves

    def merged(self, ours: Arrays, theirs: Arrays) -> Arrays:
        """The entries of `theirs`, with the rows of `ours` in the policy's seats."""
        return {
            key: _where(self.own[group.name], ours[key], theirs[key])
            for group in self.groups
            for key in (*group.action_keys, group.mask_key)
            if key in theirs
        }

    def write(self, td: TensorDictBase, arrays: Arrays) -> TensorDictBase:
        """Put these entries into `td`, on its device."""
        for key, array in arrays.items():
            td.set(key, self.layout.tensor(array).to(self.opponent.env.device or "cpu"))
        return td


def _where(rows: np.ndarray, ours: np.ndarray, theirs: Any) -> np.ndarray:
    return np.where(rows.reshape(rows.shape + (1,) * (ours.ndim - rows.ndim)), ours, theirs)


def seated(policy: Policy, seats: Seats, finished: Callable[[], Any]) -> Policy:
    """A policy that plays every seat, and marks its own as `SCORED`.

    `finished()` gives the number of games that each env has played.
    """

    def act(td: TensorDictBase) -> TensorDictBase:
        if (fresh := seats.games < finished()).any():
            seats.begin(fresh)
        state = seats.layout.arrays(td)
        theirs = seats.moves(state)
        # The policy's hooks do not bind the opponent.
        theirs |= {
            g.mask_key: state[g.mask_key].copy() for g in seats.groups if g.mask_key in state
        }
        marks = {group.key(SCORED): seats.own[group.name] for group in seats.groups}
        td = policy(seats.write(td, marks))
        for group in seats.groups:
            group.read_actions(td)  # Raises if the policy wrote none, or the wrong shape.
        ours = {key: seats.layout.array(td.get(key)) for key in theirs}
        return seats.write(td, seats.merged(ours, theirs) | marks)

    return act


def against(
    env: EnvBase, opponent: Opponent, first_seat: int, before_step: Callable[[], None] | None
) -> EnvBase:
    """For training: an env in which the opponent moves, and only the policy's seat is "active"."""
    return wrap(env, _Against(env, Seats(opponent, first_seat), before_step))


class _Against(ResettingTransform):
    def __init__(self, env: EnvBase, seats: Seats, before_step: Callable[[], None] | None) -> None:
        super().__init__(env)
        self.seats, self._state, self._before_step = seats, Arrays(), before_step

    def see(self, state: Arrays, envs: list[int] | None = None, *, reset: bool = False) -> Arrays:
        """Keep the env's own state, and return the "active" flags that the policy gets."""
        seats = self.seats
        if envs is not None and self._state:
            shared = self._state.keys() & state.keys()
            state = {key: with_rows(self._state[key], state[key], envs) for key in shared}
        if reset:
            fresh = np.zeros(seats.layout.num_envs, bool)
            fresh[slice(None) if envs is None else envs] = True
            seats.begin(fresh)
        self._state = dict(state)
        return seats.active(state, own=True)

    def after_reset(self, td: TensorDictBase, marks: Tensor | None) -> TensorDictBase:
        envs = None if marks is None else marks.reshape(-1).nonzero().flatten().tolist()
        return self.seats.write(td, self.see(self._copied(td), envs, reset=True))

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self.seats.write(next_tensordict, self.see(self._copied(next_tensordict)))

    def _copied(self, td: TensorDictBase) -> Arrays:
        return {key: array.copy() for key, array in self.seats.layout.arrays(td).items()}

    def with_moves(self, actions: Arrays) -> Arrays:
        """The policy's actions, with the opponent's in the other seats."""
        if self._before_step:
            self._before_step()
        return self.seats.merged(actions, self.seats.moves(self._state))

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self.seats.write(
            tensordict.copy(), self.with_moves(self.seats.layout.arrays(tensordict))
        )

    def layer_on(self, inner: ArrayEnv) -> ArrayEnv:
        return _AgainstArrays(inner, self)


class _AgainstArrays(ArrayLayer):
    def __init__(self, inner: ArrayEnv, transform: _Against) -> None:
        super().__init__(inner)
        self._transform = transform

    def reset(self, envs: list[int] | None, **kwargs: Any) -> Arrays:
        state = self.inner.reset(envs, **kwargs)
        return state | self._transform.see(state, envs, reset=True)

    def step(self, actions: Arrays) -> Arrays:
        state = self.inner.step(actions | self._transform.with_moves(actions))
        return state | self._transform.see(state)
