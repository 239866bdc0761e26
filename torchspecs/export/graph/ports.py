"""An exported model's possible inputs, its ports, and their keys in a state."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torchrl import data as specs

from torchspecs.errors import SpecError
from torchspecs.export.graph.starts import Start, observation_starts
from torchspecs.networks.inputs import input_specs
from torchspecs.observations.image_layout import ImageLayout
from torchspecs.observations.selection import BOOKKEEPING, is_under
from torchspecs.policy.actor import Actor
from torchspecs.spec.batch import Batch, Key, as_path
from torchspecs.torchrl.policies.base import PolicyBase, actor_of

# "unselected" is an observation that the net does not see, and "extra" any other entry of the env.
Role = Literal["observation", "unselected", "mask", "limit", "state", "extra"]
Named = Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class Port:
    """One entry of a state.

    Attributes:
        name: Its dotted path; inside the group, without the group's name.
        spec: The spec of one row's value.
        per_agent: Whether the state has an agent axis that a row lacks.
        image: Its layout, if it is an image.
        is_stack: Whether it holds the last few steps of a vector.
        start: What the consumer sends for category 0, if that is not 0.
        renumbering: For a mask below a wrapper that renumbers the actions, the entry of what the
            consumer sends for each of the policy's choices.
    """

    name: str
    key: Key
    role: Role
    spec: specs.TensorSpec
    per_agent: bool
    image: ImageLayout | None
    is_stack: bool
    start: Start | None
    renumbering: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.spec.shape)

    def sent(self, value: Tensor) -> Tensor:
        """A state's value, as the consumer sends it."""
        if self.renumbering:
            entries = torch.tensor(self.renumbering)
            counts = torch.zeros(*value.shape[:-1], self.shape[-1], dtype=torch.int32)
            return counts.index_add(-1, entries, value.int()) > 0
        return value if self.start is None else value + torch.tensor(self.start, dtype=value.dtype)

    def received(self, value: Tensor) -> Tensor:
        """The inverse of `sent`; it is traced."""
        if self.renumbering:
            return value.index_select(value.ndim - 1, torch.tensor(self.renumbering))
        return value if self.start is None else value - torch.tensor(self.start, dtype=value.dtype)


class Ports:
    """A one-group policy's ports. A row is one agent, or with `agent_axis` the whole group.

    Args:
        native: Whether categories and the mask's entries arrive as the simulator numbers them.
        with_active: Whether the group's "active" is a port. If not, every agent acts.
    """

    def __init__(
        self, policy: PolicyBase, *, agent_axis: bool, native: bool, with_active: bool = False
    ) -> None:
        self.policy = policy
        self.actor = actor_of(policy)
        self.group = self.actor.group
        self.by_agent = bool(self.group.agent_shape) and not agent_axis
        groups = self.actor.spec.groups.values()
        self._agent_axes = {group.prefix: group.agent_shape for group in groups if group.prefix}
        self._starts = observation_starts(self.actor) if native else {}
        self._renumbering = self.actor.native.renumbering if native else ()
        self._roles: dict[Key, Role] = {
            **dict.fromkeys(_observation_keys(self.actor), "observation"),
            **dict.fromkeys(self.actor.memory_keys, "state"),
            **dict.fromkeys(self.group.limit_keys, "limit"),
            self.group.mask_key: "mask",
        }
        self._leaves = _leaves(self.actor)
        keys = [key for key in self._leaves if with_active or key != self.group.active_key]
        self._all = {port.name: port for port in map(self._port, keys)}

    def __iter__(self) -> Iterator[Port]:
        return iter(self._all.values())

    def of(self, *roles: Role) -> list[Port]:
        """The ports with these roles, in the order of the env's specs."""
        return [port for port in self if port.role in roles]

    def _port(self, key: Key) -> Port:
        group = self.group
        path = as_path(key)
        others = self._agent_axes.keys() - {group.prefix}
        inside = is_under(key, group.prefix) and not any(is_under(key, other) for other in others)
        role: Role = "extra"
        if inside:
            path = path[len(group.prefix) :]
            role = "extra" if path[0] in BOOKKEEPING else "unselected"
        elif group.key(*path) in self._leaves:
            path = ("root", *path)
        role = self._roles.get(key, role)

        per_agent = inside and self.by_agent
        leaf = self._leaves[key]
        row = (leaf[(0,) * len(group.agent_shape)] if per_agent else leaf).to("cpu")
        selection = self.actor.spec.selection
        image = selection.image_layout(key, row)
        renumbering = self._renumbering if role == "mask" else ()
        if renumbering:
            size = self.actor.native.simulator_choices[0]
            row = specs.Binary(shape=torch.Size([*row.shape[:-1], size]), dtype=torch.bool)
        return Port(
            name=".".join(path),
            key=key,
            role=role,
            spec=row,
            per_agent=per_agent,
            image=image,
            is_stack=key in selection.stackings,
            start=self._starts.get(key),
            renumbering=renumbering,
        )

    def as_rows(self, value: Tensor) -> Tensor:
        """A `[envs, n_agents, ...]` value of the group's as `[rows, ...]`."""
        return value.flatten(0, len(self.group.agent_shape)) if self.by_agent else value

    def rows_of(self, states: Batch) -> dict[str, Tensor]:
        """What is sent for each port, `[rows, ...]`, from states with one batch axis."""
        agents = math.prod(self.group.agent_shape) if self.by_agent else 1
        rows = {}
        for port in self:
            value = port.sent(states[port.key])
            if port.per_agent:
                rows[port.name] = self.as_rows(value)
            else:
                rows[port.name] = value.repeat_interleave(agents, dim=0)
        return rows

    def blank(self, envs: int, agent_shape: tuple[int, ...]) -> Batch:
        """States in mid-episode, in which every agent acts, without the ports."""
        agent_axes = dict(self._agent_axes)
        if self.group.prefix:
            agent_axes[self.group.prefix] = agent_shape
        states = Batch({}, (envs,), agent_axes)
        for flag in ("is_init", "done", "terminated", "truncated"):
            states[flag] = torch.zeros(envs, 1, dtype=torch.bool)
        states[self.group.active_key] = torch.ones(envs, *agent_shape, dtype=torch.bool)
        return states

    def state_of(self, rows: Named, agent_shape: tuple[int, ...]) -> Batch:
        """Rows as states: each is an env whose agents all see what that row holds."""
        states = self.blank(len(next(iter(rows.values()))), agent_shape)
        for port in self:
            value = port.received(rows[port.name])
            if port.per_agent:
                for size in reversed(agent_shape):
                    value = value.unsqueeze(1)
                    value = torch.cat([value] * size, dim=1) if size > 1 else value
            states[port.key] = value
        return states


def _leaves(actor: Actor) -> dict[Key, specs.TensorSpec]:
    """The specs of the tensors that the actor may read. A discrete group always has a mask."""
    group = actor.group
    leaves = dict(actor.spec.observation_spec.items(True, True))
    for key, leaf in actor.spec.state_spec.items(True, True):
        if key in actor.memory_keys:
            leaves[key] = leaf
    if group.branches and group.mask_key not in leaves:
        shape = torch.Size([*group.agent_shape, group.spec.mask_size])
        leaves[group.mask_key] = specs.Binary(shape=shape, dtype=torch.bool)
    return {
        key: leaf
        for key, leaf in leaves.items()
        if not isinstance(leaf, specs.NonTensor)
        and -1 not in leaf.shape
        and as_path(key)[-1] != "is_init"
    }


def _observation_keys(actor: Actor) -> list[Key]:
    try:
        return list(input_specs(actor.spec, actor.group, with_mission=True))
    except SpecError:  # The group has none of its own; what its net reads is found as extras.
        return []
