"""Reads a mask that shows only on a TorchRL env, in each state."""

import math
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor
from torchrl.envs import EnvBase

from torchspecs.errors import MaskValueError
from torchspecs.masks.constraints import (
    Constraints,
    all_allowed,
    read_constraints,
    write_constraints,
)
from torchspecs.masks.discovery.rows import as_constraints, rows_of
from torchspecs.masks.discovery.search import Source
from torchspecs.masks.forms import RawMasks
from torchspecs.spec.batch import Batch, Key, as_path
from torchspecs.spec.groups import Group
from torchspecs.spec.tensordicts import as_tensordict


class Adopted:
    """The base of each `OwnMask` of a TorchRL env.

    Attributes:
        is_joint: Whether it gives a joint mask too.
    """

    in_state = False
    is_joint = False

    def write(self, group: Group, state: Batch) -> None:
        """Put the limits beside the group's actions."""
        constraints = self.constraints(group, state)
        for key in _parts_of_mask(group, state):
            del state[key]
        write_constraints(group, state, constraints)

    def constraints(self, group: Group, state: Batch) -> Constraints:
        """The limits, as new tensors."""
        raise NotImplementedError


def _parts_of_mask(group: Group, state: Batch) -> list[Key]:
    """The entries below "action_mask", where the env gives a mask for each part of the action."""
    if group.mask_key in state:
        return []
    path = as_path(group.mask_key)
    return [key for key in state if as_path(key)[: len(path)] == path]


class SetAside(Adopted):
    """Allows everything, in place of the env's own mask."""

    in_state = True

    def __init__(self, *, is_joint: bool) -> None:
        self.is_joint = is_joint

    def constraints(self, group: Group, state: Batch) -> Constraints:
        mask = all_allowed(group, state)
        joint = mask.new_ones(*mask.shape[:-1], *group.branches) if self.is_joint else None
        return Constraints(mask, joint)


class FromEntries(Adopted):
    """The limits are under these keys already, in any form that a rule may return."""

    def __init__(self, keys: Collection[Key]) -> None:
        self._keys = keys

    def constraints(self, group: Group, state: Batch) -> Constraints:
        holder = as_tensordict(state) if _parts_of_mask(group, state) else state
        return read_constraints(group, holder, self._keys).cloned()


class FromPlace(Adopted):
    """The mask is another entry of the tensordict, or a member of `simulator`."""

    def __init__(self, source: Source, simulator: object, agents: Sequence[str]) -> None:
        self.reader = source.reader
        self.is_joint = source.reader.is_joint
        # Once it has been overwritten, an "action_mask" in another form cannot be read again.
        self.in_state = source.place.is_entry and source.place.path != ("action_mask",)
        self._place = source.place
        self._simulator = simulator
        self._agents = agents

    def rows(self, group: Group, state: Batch) -> RawMasks:
        """The mask of each env and agent, as the env gives it."""
        place = self._place
        entries = None
        if place.is_entry:
            td = as_tensordict(state)
            entries = td.get(group.prefix) if group.prefix and place.kind != "root" else td
        value = place.read(entries, None, self._simulator)
        if value is None:
            raise MaskValueError(f"the env gave {place} on its first reset, and now gives none.")
        return rows_of(share(group, self._agents, value), group.leading_shape(state), place)

    def constraints(self, group: Group, state: Batch) -> Constraints:
        return as_constraints(self.reader.read(self.rows(group, state)), group, state)


class FromSpec(Adopted):
    """The mask is on the action spec of `env`, under the keys of its own group, `inner`."""

    def __init__(self, env: EnvBase, inner: Group) -> None:
        self._env = env
        self._inner = inner

    def constraints(self, group: Group, state: Batch) -> Constraints:
        return Constraints(self.mask(group, state.batch_size).to(state.device))

    def mask(self, group: Group, batch_size: tuple[int, ...]) -> Tensor:
        """`[*batch_size, n_agents, sum(branches)]`, on the env's device."""
        leading = (*batch_size, *group.agent_shape)
        masks = []
        for part, given in zip(group.parts, spec_masks(self._env, self._inner), strict=True):
            size = sum(part.branches)
            if given is None:
                masks.append(torch.ones(*leading, size, dtype=torch.bool, device=self._env.device))
            elif given.numel() == math.prod(leading) * size:
                masks.append(given.reshape(*leading, size))
            else:
                masks.append(given.expand(*leading, size))
        return torch.cat([mask.to(masks[0].device) for mask in masks], -1)


def spec_masks(env: EnvBase, group: Group) -> list[Tensor | None]:
    """The mask that is on the spec of each of a group's actions."""
    return [getattr(env.full_action_spec[key], "mask", None) for key in group.action_keys]


def share(group: Group, agents: Sequence[str], value: object) -> object:
    """A group's part of masks that are given by group, or as a batch for each agent."""
    if not isinstance(value, Mapping):
        return value
    if agents and all(agent in value.keys() for agent in agents):
        return torch.stack([torch.as_tensor(value[agent]) for agent in agents], -2)
    return value[group.name] if group.name in value.keys() else value
