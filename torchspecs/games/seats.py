"""Gives the policy one seat in each game, in rotation, and the opponent the others."""

import torch
from torch import Tensor

from torchspecs.envs.base import Layer, with_rows
from torchspecs.errors import IllegalActionError
from torchspecs.games.opponents.base import Opponent
from torchspecs.kernels.branch_arrays import any_set
from torchspecs.masks.constraints import read_constraints, where_rows
from torchspecs.masks.legality import illegal_action
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import Group
from torchspecs.torchrl.masking.action_spec import mask_info

# The entry, `[*batch, n_agents]` in each group, that marks the policy's seats.
POLICY_SEATS = "plays_the_policy"


class Seats(Layer):
    """Shows only the policy's seats as "active", and adds the opponent's moves to each step.

    Neighbouring envs start in different seats, and each moves on by one seat per game.

    Args:
        opponent: It has been built for the env below.
        first_seat: The policy's seat in the first game of the first env.
        opponent_seat: The opponent's one seat, if the policy is to have all the others for good.
    """

    def __init__(
        self, opponent: Opponent, *, first_seat: int = 0, opponent_seat: int | None = None
    ) -> None:
        env = opponent.env
        self._opponent = opponent
        self._groups = list(opponent.groups.values())
        self._opponent_seat = opponent_seat
        self._dependent = mask_info(env).dependent
        envs = torch.arange(env.batch_size.numel(), device=env.device).reshape(env.batch_size)
        # Each reset adds one, the first too.
        self._rotation = envs + first_seat - 1
        self._policy_seats: dict[str, Tensor] = {}
        # As the env below gave it.
        self._state = Batch({}, tuple(env.batch_size), {})

    def after_reset(self, state: Batch, which: Tensor | None) -> Batch:
        if which is None:
            which = torch.ones_like(self._rotation, dtype=torch.bool)
        else:
            state = with_rows(self._state, state, which)
        self._rotate(which)
        self._opponent.begin(which)
        return self.after_step(state, None)

    def after_step(self, state: Batch, which: Tensor | None) -> Batch:
        self._state = state.copy()
        for group in self._groups:
            # The policy may narrow its own limits in place.
            for key in state.keys() & group.limit_keys:
                self._state[key] = state[key].clone()
            seats = self._policy_seats[group.name]
            active = state[group.active_key]
            state[group.active_key] = active & seats.reshape(active.shape)
            state[group.key(POLICY_SEATS)] = seats
        return state

    def before_step(self, actions: Batch) -> Batch:
        moves = self._opponent_moves()
        joint = actions.copy()
        for group in self._groups:
            seats = self._policy_seats[group.name]
            joint.pop(group.key(POLICY_SEATS), None)
            joint[group.active_key] = self._state[group.active_key]
            if moves is None:
                continue
            group.read_actions(actions)  # Raises if the policy wrote none, or the wrong shape.
            for key in group.action_keys:
                joint[key] = where_rows(seats, actions[key], moves[key])
            # The policy's hooks do not bind the opponent.
            for key in actions.keys() & self._state.keys() & set(group.limit_keys):
                joint[key] = where_rows(seats, actions[key], self._state[key])
        return joint

    def _rotate(self, which: Tensor) -> None:
        """Hand out the seats for the games that begin in these envs."""
        self._rotation = self._rotation + which
        sizes = [group.agent_shape[0] for group in self._groups]
        seats = torch.arange(sum(sizes), device=which.device)
        if self._opponent_seat is None:
            is_policys = seats == (self._rotation % len(seats)).unsqueeze(-1)
        else:
            is_policys = (seats != self._opponent_seat).expand(*which.shape, -1)
        names = [group.name for group in self._groups]
        self._policy_seats = dict(zip(names, is_policys.split(sizes, -1), strict=True))

    def _opponent_moves(self) -> Batch | None:
        """Its actions in the present state; None if it is not to move in any env."""
        seen = self._state.copy()
        for group in self._groups:
            active = seen[group.active_key]
            seen[group.active_key] = active & ~self._policy_seats[group.name].reshape(active.shape)
        if not any(any_set(seen[group.active_key]) for group in self._groups):
            return None
        moves = self._opponent.act(seen.copy())
        for group in self._groups:
            self._require_legal(group, moves, seen)
        return moves

    def _require_legal(self, group: Group, moves: Batch, state: Batch) -> None:
        dependent = self._dependent.get(group.name, [])
        try:
            problem = illegal_action(group, moves, state, read_constraints(group, state), dependent)
        except IllegalActionError as error:
            problem = str(error)
        if problem:
            raise IllegalActionError(
                f"the opponent {self._opponent.name} moved illegally: {problem} Make it choose"
                " among the moves that its `mask` allows."
            )
