"""The interface of an opponent, and those that choose one move at a time."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrl.envs import EnvBase

from torchspecs.envs.seating import seating_of
from torchspecs.errors import IllegalActionError, SetupError
from torchspecs.spec.actions import Actions
from torchspecs.spec.batch import Batch, as_path
from torchspecs.spec.groups import Group, groups_of
from torchspecs.spec.parts import ActionPart
from torchspecs.spec.tensordicts import as_batch, as_tensordict
from torchspecs.torchrl.masking.action_spec import mask_info
from torchspecs.torchrl.spec import tensor_spec_of


class Opponent(ABC):
    """Plays in one env.

    Attributes:
        name: What messages call it.
        is_policy: Whether it follows the exploration type, and so may repeat itself.
    """

    is_policy = False

    def __init__(self, env: EnvBase, name: str) -> None:
        seating = seating_of(env)
        self.env, self.name, self.groups = env, name, groups_of(env)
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


class MoveByMove(Opponent):
    """A subclass chooses for one agent of one env."""

    def act(self, state: Batch) -> Batch:
        flat = state.reshape(state.numel())
        if flat.device != torch.device("cpu"):
            flat = flat.map(Tensor.cpu, flat.batch_size)
        actions = flat.like({})
        for group in self.groups.values():
            leading = group.leading_shape(flat)
            continuous = np.zeros((*leading, group.spec.continuous_size))
            discrete = np.zeros((*leading, group.spec.discrete_size), np.int64)
            for env, place, *_ in flat[group.active_key].nonzero().tolist():
                continuous[env, place], discrete[env, place] = self.choose(flat, group, env, place)
            chosen = Actions(torch.from_numpy(continuous), torch.from_numpy(discrete))
            group.write_actions(actions, chosen)
        device = state.device
        return actions.reshape(*state.batch_size).map(lambda one: one.to(device), state.batch_size)

    @abstractmethod
    def choose(self, state: Batch, group: Group, env: int, place: int) -> tuple[Any, Any]:
        """The continuous values, and each branch's choice, in an `[envs]` state on the CPU."""


class FunctionOpponent(MoveByMove):
    """`function(observation, mask)` returns an action as the simulator takes it."""

    def __init__(self, env: EnvBase, name: str, function: Callable[[Any, Any], Any]) -> None:
        super().__init__(env, name)
        self._function = function
        self._spec = tensor_spec_of(env)
        native = mask_info(env).native
        self._parts = {
            n: (n in native and native[n].parts) or g.parts for n, g in self.groups.items()
        }

    def choose(self, state: Batch, group: Group, env: int, place: int) -> tuple[Any, Any]:
        masks = state.get(group.joint_key, state.get(group.mask_key))
        mask = None if masks is None else masks.numpy()[env, place].copy()
        try:
            action = self._function(self._observation(state, group, env, place), mask)
        except Exception as error:
            error.add_note(f"This error is from the opponent {self.name}.")
            raise
        kinds: tuple[list[Any], list[Any]] = [], []
        for part in self._parts[group.name]:
            if (values := _stored(part, action)) is None:
                raise IllegalActionError(
                    f"the opponent {self.name} returned {action!r:.80}, which is no action of"
                    f" {group}, {group.spec}. Make it return one that is allowed."
                )
            kinds[not part.is_continuous].extend(values)
        return kinds

    def _observation(self, state: Batch, group: Group, env: int, place: int) -> Any:
        raw = self.games and self.games.observation(env, self.group_map[group.name][place])
        if raw is not None:
            return raw
        offered = self._spec.offered_keys(group.prefix)
        keys = [key for key in offered if isinstance(state.get(key), Tensor)]
        entries = {
            ".".join(as_path(key)[1:]): state[key].numpy()[env, place].copy() for key in keys
        }
        return entries["observation"] if list(entries) == ["observation"] else entries


def _stored(part: ActionPart, action: Any) -> list[Any] | None:
    """One part of a simulator's action, flat and counted from 0; None if it is not there."""
    with suppress(LookupError, TypeError, ValueError):
        for step in part.path:
            action = action[str(step) if isinstance(action, Mapping) else step]
        action = action.tolist() if hasattr(action, "tolist") else action
        if np.asarray(action).dtype.kind not in "biuf":
            return None
        values = np.asarray(action, float).reshape(part.size) - np.array(part.start or 0)
        if part.is_continuous:
            # In the part's own type: a float32 bound of 0.1 is not 0.1.
            own, low, high = (np.array(one, part.dtype) for one in (values, part.low, part.high))
            fits = (own >= low) & (own <= high)
        else:
            fits = (values % 1 == 0) & (values >= 0) & (values < part.branches)
        return values.tolist() if fits.all() else None
    return None


def require_two_arguments(function: Any, name: str) -> None:
    """Raise if this cannot be called with an observation and a mask."""
    try:
        with suppress(ValueError):  # A compiled function may have no signature.
            inspect.signature(function).bind(None, None)
    except TypeError as error:
        raise SetupError(
            f"the opponent {name} is called with two arguments, as `policy.act` is, and returns an"
            f" action: def opponent(observation, mask). Here: {error}."
        ) from error
