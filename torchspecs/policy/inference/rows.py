"""The arguments of `act` and `value`, as arrays for some of a group's agents."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from tensordict import NestedKey, TensorDictBase

from torchspecs.errors import MaskShapeError, MaskValueError, NoLegalActionError, SetupError
from torchspecs.masks.layouts import numbers
from torchspecs.policy.actor import Actor
from torchspecs.policy.inference.entries import Shape
from torchspecs.policy.inference.masks import GivenMasks
from torchspecs.policy.inference.memory import Memory
from torchspecs.policy.inference.observations import Arrays, ObservationReader


class Given(NamedTuple):
    """What the caller passed."""

    observation: Any
    mask: Any
    mask_form: str | None
    bounds: Any
    mission: Any
    state: Any
    memory: Memory | None


class Rows(NamedTuple):
    """Observations and limits, with one row for each agent of each env.

    Attributes:
        arrays: `[prod(leading), ...]`, by key.
        batch: The axes of `leading` that count envs. The others count `seats`.
        seats: The agents' places in the group; None for one agent that was not named.
    """

    arrays: Arrays
    leading: Shape
    batch: Shape
    seats: list[int] | None


class RowReader:
    """For one group."""

    def __init__(self, actor: Actor) -> None:
        self._group, self._native = actor.group, actor.native
        self.observations, self._masks = ObservationReader(actor), GivenMasks(actor)
        self._needs_bounds = actor.group.bounds_key in actor.narrowing.env_keys

    def read(
        self, given: Given, seat: int | None, needed: Collection[NestedKey], *, others: bool
    ) -> Rows:
        """One agent's rows; with no `seat`, the whole group's where the last axis fits that.

        Args:
            needed: The group's entries that must be there. With the mask's key, all its limits.
            others: Whether to read the observation's other entries too.
        """
        group, observation = self._group, given.observation
        if isinstance(observation, TensorDictBase):
            self._refuse_converted(observation)
        wanted = [key for key in needed if key in self.observations.own]
        arrays, leading = self.observations.read(observation, given.mission, wanted, others=others)
        if group.mask_key in needed:
            masks = self._masks.read(observation, given.mask, given.mask_form, leading)
            arrays.update(zip(group.limit_keys, masks, strict=False))
        is_bounded = given.bounds is not None and given.bounds is not False
        if group.bounds_key in needed and (self._needs_bounds or is_bounded):
            arrays[group.bounds_key] = self._bounds(given.bounds, leading)
        agents, envs = group.agent_shape, len(leading) - len(group.agent_shape)
        if seat is None and leading[max(envs, 0) :] == agents:
            return Rows(arrays, leading, leading[:envs], list(range(math.prod(agents))))
        return Rows(arrays, leading, leading, None if seat is None else [seat])

    def _refuse_converted(self, td: TensorDictBase) -> None:
        native = self._native
        if native.starts or native.form == "forbidden" or self._group.name in td.keys():
            raise SetupError(
                "act takes an observation as the simulator gives it, and got a tensordict of the"
                " TorchRL env. Call policy(td) on that."
            )

    def _bounds(self, bounds: Any, leading: Shape) -> ndarray:
        """`[rows, continuous_size, 2]`, within the action spec's."""
        spec = self._group.spec
        if bounds is None:
            raise SetupError(
                "this policy was trained under a Bounds rule of the env, which it does not hold."
                " Pass what that gives: act(observation, bounds=(low, high)). For the action"
                " space's own bounds, pass bounds=False."
            )
        if not spec.continuous_size:
            raise SetupError(f"{self._group} has no continuous actions. Leave out `bounds`.")
        bounds = (spec.low, spec.high) if bounds is False else bounds
        ends: list[Any] = list(map(numbers, bounds)) if isinstance(bounds, tuple | list) else []
        if len(ends) != 2 or any(end is None or np.isnan(end).any() for end in ends):
            raise MaskValueError(
                f"bounds is {bounds!r:.80}; expected the pair `(low, high)`, with no NaN. Use inf"
                " for an open end."
            )
        shape = (*leading, spec.continuous_size)
        if any(end.shape != shape[len(shape) - end.ndim :] for end in ends):
            raise MaskShapeError(
                f"the bounds have the shapes {[list(end.shape) for end in ends]}; expected"
                f" {list(shape)}, with one entry per continuous dimension, or a number."
            )
        low, high = np.maximum(ends[0], spec.low), np.minimum(ends[1], spec.high)
        if (low > high).any():
            raise NoLegalActionError(
                f"the bounds {bounds!r:.80} allow no value. Keep low at or below high, and let them"
                f" overlap those of the action space, {spec.low!r:.60} to {spec.high!r:.60}."
            )
        pairs = np.stack([np.broadcast_to(end, shape) for end in (low, high)], -1)
        return pairs.reshape(-1, spec.continuous_size, 2)


def joined(each: list[Rows], names: list[Any]) -> Rows:
    """The rows of several agents, which were read one by one, along a last axis."""
    first = each[0]
    for name, rows in zip(names, each, strict=True):
        if rows.leading != first.leading or rows.arrays.keys() != first.arrays.keys():
            raise SetupError(
                f"the agents {names[0]!r} and {name!r} differ in their batch axes, their entries or"
                " the form of their masks. Give each the same ones, or call once for each."
            )
    stacks = {key: np.stack([rows.arrays[key] for rows in each], 1) for key in first.arrays}
    arrays = {key: stack.reshape(-1, *stack.shape[2:]) for key, stack in stacks.items()}
    seats = [seat for rows in each for seat in rows.seats or ()]
    return Rows(arrays, (*first.leading, len(each)), first.leading, seats)
