"""Gives the policy one seat in each game, in rotation, and the opponent the others."""

from collections.abc import Callable, Mapping

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchspecs.envs.base import Layer, with_rows
from torchspecs.errors import IllegalActionError
from torchspecs.evaluation.tally import SCORED
from torchspecs.games.opponents.base import Opponent
from torchspecs.kernels.branch_arrays import any_set
from torchspecs.masks.constraints import read_constraints, where_rows
from torchspecs.masks.legality import illegal_action
from torchspecs.spec.batch import Batch, Key
from torchspecs.spec.tensordicts import as_batch
from torchspecs.torchrl.envs.transform import LayerTransform
from torchspecs.torchrl.envs.wrapped import wrap
from torchspecs.torchrl.masking.action_spec import mask_info
from torchspecs.torchrl.policies.base import Policy


class Seats:
    """Neighbouring envs start in different seats, and each moves on by one seat per game.

    Args:
        guest: The opponent's one seat, if the policy is to have all the others.

    Attributes:
        games: The number of each env's present game, from 0.
        own: By group, the policy's seats, as `[*batch, n_agents]`.
    """

    def __init__(self, opponent: Opponent, first_seat: int = 0, guest: int | None = None) -> None:
        env = opponent.env
        self.opponent = opponent
        self.groups = list(opponent.groups.values())
        self.games = torch.full(env.batch_size, -1, device=env.device)
        self.own: dict[str, Tensor] = {}
        self._guest = guest
        indices = torch.arange(self.games.numel(), device=env.device)
        self._first = first_seat + indices.reshape(env.batch_size)
        self._dependent = mask_info(env).dependent
        specs = env.observation_spec, env.full_done_spec, env.state_spec
        self._shown_keys = [key for spec in specs for key in spec.keys(True, True)]

    def begin(self, which: Tensor) -> None:
        """A new game starts in the envs that these `batch_size` bools mark."""
        self.games = self.games + which
        sizes = [group.agent_shape[0] for group in self.groups]
        seats = torch.arange(sum(sizes), device=which.device)
        if self._guest is None:
            own = seats == ((self._first + self.games) % len(seats)).unsqueeze(-1)
        else:
            own = (seats != self._guest).expand(*which.shape, -1)
        self.own = dict(zip(self.opponent.groups, own.split(sizes, -1), strict=True))
        self.opponent.begin(which)

    def active(self, state: Batch, *, own: bool) -> dict[Key, Tensor]:
        """Each group's "active", for the policy's seats alone or for the others."""
        flags = {}
        for group in self.groups:
            active = state[group.active_key]
            seats = self.own[group.name].reshape(active.shape)
            flags[group.active_key] = active & (seats if own else ~seats)
        return flags

    def moves(self, state: Batch) -> dict[Key, Tensor]:
        """The opponent's actions in a state of the env; none if it is not to move."""
        active = self.active(state, own=False)
        if not any(map(any_set, active.values())):
            return {}
        seen = state.select(self._shown_keys)
        seen.update(active)
        written = self.opponent.act(seen.copy())
        moves = {key: written[key] for group in self.groups for key in group.action_keys}
        for group in self.groups:
            dependent = self._dependent.get(group.name, [])
            constraints = read_constraints(group, seen)
            try:
                problem = illegal_action(group, seen.like(moves), seen, constraints, dependent)
            except IllegalActionError as error:
                problem = str(error)
            if problem:
                raise IllegalActionError(
                    f"the opponent {self.opponent.name} moved illegally: {problem} Make it choose"
                    " among the moves that its `mask` allows."
                )
        return moves

    def merged(self, ours: Mapping[Key, Tensor], theirs: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
        """The entries of `theirs`, with the rows of `ours` in the policy's seats."""
        return {
            key: where_rows(self.own[group.name], ours[key], theirs[key])
            for group in self.groups
            for key in (*group.action_keys, group.mask_key)
            if key in theirs
        }


def seated(policy: Policy, seats: Seats, finished: Callable[[], Tensor | int]) -> Policy:
    """A policy that plays every seat, and marks its own as `SCORED`.

    `finished()` gives the number of games that each env has played.
    """

    def act(td: TensorDictBase) -> TensorDictBase:
        fresh = seats.games < finished()
        if any_set(fresh):
            seats.begin(fresh)
        state = as_batch(td)
        theirs = seats.moves(state)
        for group in seats.groups:
            if group.mask_key in state:  # The policy's hooks do not bind the opponent.
                theirs[group.mask_key] = state[group.mask_key].clone()
        marks = {group.key(SCORED): seats.own[group.name] for group in seats.groups}
        td = policy(td.update(marks))
        for group in seats.groups:
            group.read_actions(td)  # Raises if the policy wrote none, or the wrong shape.
        return td.update(seats.merged(td, theirs) | marks)

    return act


def against(
    env: EnvBase, opponent: Opponent, first_seat: int, before_step: Callable[[], None] | None
) -> EnvBase:
    """For training: an env in which the opponent moves, and only the policy's seat is "active"."""
    return wrap(env, LayerTransform(_Against(Seats(opponent, first_seat), before_step), env))


class _Against(Layer):
    def __init__(self, seats: Seats, on_step: Callable[[], None] | None) -> None:
        self._seats = seats
        self._on_step = on_step
        self._state: Batch | None = None  # As the env below gave it.

    def before_step(self, actions: Batch) -> Batch:
        if self._on_step:
            self._on_step()
        assert self._state is not None
        both = actions.copy()
        both.update(self._seats.merged(actions, self._seats.moves(self._state)))
        return both

    def after_reset(self, state: Batch, which: Tensor | None) -> Batch:
        if which is None:
            which = torch.ones_like(self._seats.games, dtype=torch.bool)
        elif self._state is not None:
            state = with_rows(self._state, state, which)
        self._seats.begin(which)
        return self.after_step(state, None)

    def after_step(self, state: Batch, which: Tensor | None) -> Batch:
        self._state = state.copy()
        for group in self._seats.groups:  # A hook may narrow the policy's own in place.
            for key in self._state.keys() & group.limit_keys:
                self._state[key] = state[key].clone()
        state.update(self._seats.active(state, own=True))
        return state
