"""The interface of an opponent, and those that choose one move at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrl.envs import EnvBase

from torchspecs._devices import HOST
from torchspecs.envs.seating import seating_of
from torchspecs.errors import IllegalActionError
from torchspecs.spec.actions import Actions
from torchspecs.spec.batch import Batch, as_path
from torchspecs.spec.groups import Group, groups_of
from torchspecs.spec.parts import ActionPart
from torchspecs.spec.tensordicts import as_batch, as_tensordict
from torchspecs.torchrl.spec import tensor_spec_of

# From an observation and a mask to an action, all in the simulator's own forms.
MoveFunction = Callable[[Any, Any], object]


class Opponent(ABC):
    """Plays the seats of one env that the policy does not have.

    Attributes:
        name: What messages call it.
        is_policy: Whether it follows the exploration type, and so may repeat itself.
    """

    is_policy = False

    def __init__(self, env: EnvBase, name: str) -> None:
        self.env = env
        self.name = name
        self.groups = groups_of(env)
        seating = seating_of(env)
        self.games = seating.games
        self.group_map = seating.group_map

    def begin(self, which: Tensor) -> None:  # noqa: B027
        """A new game starts in the envs that these `batch_size` bools mark."""

    @abstractmethod
    def act(self, state: Batch) -> Batch:
        """Every group's actions. Only those count whose "active" is set in `state`."""


class RandomOpponent(Opponent):
    """Draws uniformly from the legal moves."""

    def __init__(self, env: EnvBase) -> None:
        super().__init__(env, "'random'")

    def act(self, state: Batch) -> Batch:
        return as_batch(self.env.rand_action(as_tensordict(state)))


class Move(NamedTuple):
    """One agent's action: its choice in each branch, counted from 0, and its continuous values."""

    discrete: Sequence[float]
    continuous: Sequence[float] = ()


class MoveByMove(Opponent):
    """A subclass chooses for one agent of one env at a time."""

    def act(self, state: Batch) -> Batch:
        flat = state.reshape(state.numel()).to(HOST)
        actions = flat.like({})
        for group in self.groups.values():
            leading = group.leading_shape(flat)
            continuous = np.zeros((*leading, group.spec.continuous_size))
            discrete = np.zeros((*leading, group.spec.discrete_size), np.int64)
            for env, agent, *_ in flat[group.active_key].nonzero().tolist():
                move = self.choose(flat, group, env, agent)
                continuous[env, agent] = move.continuous
                discrete[env, agent] = move.discrete
            chosen = Actions(torch.from_numpy(continuous), torch.from_numpy(discrete))
            group.write_actions(actions, chosen)
        return actions.reshape(*state.batch_size).to(state.device)

    @abstractmethod
    def choose(self, state: Batch, group: Group, env: int, agent: int) -> Move:
        """The move of the group's agent of this index, in an `[envs]` state on the CPU."""


class FunctionOpponent(MoveByMove):
    """`function(observation, mask)` returns an action as the simulator takes it."""

    def __init__(self, env: EnvBase, name: str, function: MoveFunction) -> None:
        super().__init__(env, name)
        self._function = function
        self._spec = tensor_spec_of(env)

    def choose(self, state: Batch, group: Group, env: int, agent: int) -> Move:
        masks = state.get(group.joint_key, state.get(group.mask_key))
        mask = None if masks is None else masks.numpy()[env, agent].copy()
        try:
            action = self._function(self._observation(state, group, env, agent), mask)
        except Exception as error:
            error.add_note(f"This error is from the opponent {self.name}.")
            raise
        discrete: list[float] = []
        continuous: list[float] = []
        for part in self._spec.form(group).parts or group.parts:
            values = _values_of(part, action)
            if values is None:
                raise IllegalActionError(
                    f"the opponent {self.name} returned {action!r:.80}, which is no action of"
                    f" {group}, {group.spec}. Make it return one that is allowed."
                )
            if part.is_continuous:
                continuous += values
            else:
                discrete += values
        return Move(discrete, continuous)

    def _observation(self, state: Batch, group: Group, env: int, agent: int) -> object:
        """As the simulator gave it; where that is not kept, the state's arrays."""
        if self.games is not None:
            raw = self.games.observation(env, self.group_map[group.name][agent])
            if raw is not None:
                return raw
        entries = {}
        for key in self._spec.offered_keys(group.prefix):
            if isinstance(state.get(key), Tensor):
                entries[".".join(as_path(key)[1:])] = state[key].numpy()[env, agent].copy()
        return entries["observation"] if list(entries) == ["observation"] else entries


def _values_of(part: ActionPart, action: Any) -> list[float] | None:
    """One part of a simulator's action, flat and counted from 0; None if it is not there."""
    try:
        for step in part.path:
            action = action[str(step) if isinstance(action, Mapping) else step]
        array = np.asarray(action.tolist() if hasattr(action, "tolist") else action)
        if array.dtype.kind not in "biuf":
            return None
        values = array.astype(float).reshape(part.size) - np.array(part.start or 0)
    except (LookupError, TypeError, ValueError):
        return None
    if part.is_continuous:
        # In the part's own type: a float32 bound of 0.1 is not 0.1.
        rounded = values.astype(part.dtype)
        low = np.array(part.low, part.dtype)
        high = np.array(part.high, part.dtype)
        fits = (rounded >= low) & (rounded <= high)
    else:
        fits = (values % 1 == 0) & (values >= 0) & (values < part.branches)
    return values.tolist() if fits.all() else None
