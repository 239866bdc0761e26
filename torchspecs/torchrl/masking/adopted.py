"""Reads a mask that shows only on a TorchRL env, in each state."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torchrl.envs import EnvBase

from torchspecs.errors import MaskValueError
from torchspecs.masks.constraints import (
    Constraints,
    all_allowed,
    device_of,
    read_constraints,
    write_constraints,
)
from torchspecs.masks.discovery.rows import rows_of
from torchspecs.masks.discovery.search import Source
from torchspecs.masks.forms import marginals
from torchspecs.spec.batch import Batch, Key, as_path
from torchspecs.spec.groups import Group
from torchspecs.spec.tensordicts import as_tensordict


class Adopted:
    """Gives a group's own limits in each state. This base sets the env's mask aside.

    Attributes:
        in_state: Whether they follow from the tensordict alone.
    """

    in_state = True

    def __init__(self, *, is_joint: bool) -> None:
        self.is_joint = is_joint

    def write(self, group: Group, state: Batch) -> None:
        """Put the limits beside the group's actions."""
        constraints = self.constraints(group, state)
        for key in _parts_of_mask(group, state):
            del state[key]
        write_constraints(group, state, constraints)

    def constraints(self, group: Group, state: Batch) -> Constraints:
        mask = all_allowed(group, state)
        return Constraints(
            mask, mask.new_ones(*mask.shape[:-1], *group.branches) if self.is_joint else None
        )


def _parts_of_mask(group: Group, state: Batch) -> list[Key]:
    """The entries below "action_mask", where the env gives a mask for each part of the action."""
    if group.mask_key in state:
        return []
    path = as_path(group.mask_key)
    return [key for key in state if as_path(key)[: len(path)] == path]


class FromEntries(Adopted):
    """The limits are under these keys already, in any form that a rule may return."""

    in_state = False

    def __init__(self, keys: Collection[Key]) -> None:
        super().__init__(is_joint=False)
        self._keys = keys

    def constraints(self, group: Group, state: Batch) -> Constraints:
        holder = as_tensordict(state) if _parts_of_mask(group, state) else state
        return read_constraints(group, holder, self._keys).cloned()


class FromPlace(Adopted):
    def __init__(self, source: Source, simulator: Any, agents: Sequence[str]) -> None:
        super().__init__(is_joint=source.reader.is_joint)
        self._source, self._simulator, self._agents = source, simulator, agents
        self.reader = source.reader
        # Once it has been overwritten, an "action_mask" in another form cannot be read again.
        self.in_state = source.place.is_entry and source.place.path != ("action_mask",)

    def rows(self, group: Group, state: Batch) -> Any:
        """The mask of each env and agent, as the env gives it."""
        place = self._source.place
        td = as_tensordict(state)
        own = td.get(group.prefix) if group.prefix and place.kind != "root" else td
        value = place.read(own, None, self._simulator)
        if value is None:
            raise MaskValueError(f"the env gave {place} on its first reset, and now gives none.")
        return rows_of(share(group, self._agents, value), group.leading_shape(state), place)

    def constraints(self, group: Group, state: Batch) -> Constraints:
        allowed = self.reader.read(self.rows(group, state))
        return as_limits(allowed, group, state, is_joint=self.is_joint)


def as_limits(allowed: np.ndarray, group: Group, state: Batch, *, is_joint: bool) -> Constraints:
    """A reader's rows, with the batch shape and the device of `state`."""
    leading = group.leading_shape(state)
    arrays = (marginals(allowed), allowed) if is_joint else (allowed,)
    tensors = (torch.from_numpy(one.reshape(leading + one.shape[1:])) for one in arrays)
    return Constraints(*(tensor.to(device_of(state)) for tensor in tensors))


class FromSpec(Adopted):
    in_state = False

    def __init__(self, env: EnvBase, inner: Group) -> None:
        """`inner` is the group as `env` has it, before any transform renames its actions."""
        super().__init__(is_joint=False)
        self._env, self._inner = env, inner

    def constraints(self, group: Group, state: Batch) -> Constraints:
        leading, masks = group.leading_shape(state), []
        for part, mask in zip(group.parts, spec_masks(self._env, self._inner), strict=True):
            size = sum(part.branches)
            mask = torch.ones(size, dtype=torch.bool) if mask is None else mask
            for_each = mask.numel() == math.prod(leading) * size
            mask = mask.reshape(*leading, size) if for_each else mask.expand(*leading, size)
            masks.append(mask.to(device_of(state)))
        return Constraints(torch.cat(masks, -1))


def spec_masks(env: EnvBase, group: Group) -> list[Any]:
    """The mask that is on the spec of each of a group's actions, or None."""
    return [getattr(env.full_action_spec[key], "mask", None) for key in group.action_keys]


def share(group: Group, agents: Sequence[str], value: Any) -> Any:
    """A group's part of masks that are given by group, or as a batch for each agent."""
    if not isinstance(value, Mapping):
        return value
    if agents and all(agent in value.keys() for agent in agents):
        return torch.stack([torch.as_tensor(value[agent]) for agent in agents], -2)
    return value[group.name] if group.name in value.keys() else value
