"""An exported model's possible inputs, its ports, and their keys in a tensordict."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDict
from torch import Tensor
from torchrl import data as specs

from torchspecs.errors import SpecError
from torchspecs.export.graph.starts import Start, observation_starts
from torchspecs.networks.inputs import input_specs
from torchspecs.observations.image_layout import ImageLayout
from torchspecs.observations.selection import BOOKKEEPING, is_under
from torchspecs.policy.actor import Actor
from torchspecs.policy.base import PolicyBase, actor_of
from torchspecs.spec.batch import as_path

# "unselected" is an observation that the net does not see, and "extra" any other entry of the env.
Role = Literal["observation", "unselected", "mask", "limit", "state", "extra"]
Named = Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class Port:
    """One entry of the root tensordict.

    Attributes:
        name: Its dotted path; inside the group, without the group's name.
        spec: The spec of one row's value.
        per_agent: Whether the tensordict has an agent axis that a row lacks.
        image: Its layout, if it is an image.
        is_stack: Whether it holds the last few steps of a vector.
        start: What the consumer sends for category 0, if that is not 0.
        renumbering: For a mask below a wrapper that renumbers the actions, the entry of what the
            consumer sends for each of the policy's choices.
    """

    name: str
    key: NestedKey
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
        """A tensordict's value, as the consumer sends it."""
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
        self.policy, self.actor = policy, actor_of(policy)
        self.group = group = self.actor.group
        self.by_agent = bool(group.agent_shape) and not agent_axis
        self._agent_shapes = {g.prefix: g.agent_shape for g in self.actor.spec.groups.values()}
        self._starts = observation_starts(self.actor) if native else {}
        self._renumbering = self.actor.native.renumbering if native else ()
        self._left_out = set() if with_active else {group.active_key}
        self._all = {port.name: port for port in self._find()}

    def __iter__(self) -> Iterator[Port]:
        return iter(self._all.values())

    def of(self, *roles: Role) -> list[Port]:
        """The ports with these roles, in the order of the env's specs."""
        return [port for port in self if port.role in roles]

    def _find(self) -> Iterator[Port]:
        spec, group = self.actor.spec, self.group
        found = dict(spec.observation_spec.items(True, True))
        carried = self.actor.memory_keys
        found |= {key: leaf for key, leaf in spec.state_spec.items(True, True) if key in carried}
        if group.branches and group.mask_key not in found:
            shape = torch.Size([*group.agent_shape, group.spec.mask_size])
            found[group.mask_key] = specs.Binary(shape=shape, dtype=torch.bool)
        roles: dict[NestedKey, Role] = {
            **dict.fromkeys(_observation_keys(self.actor), "observation"),
            **dict.fromkeys(carried, "state"),
            **dict.fromkeys(group.limit_keys, "limit"),
            group.mask_key: "mask",
        }
        depth, selection = len(group.prefix), spec.selection
        stacked = selection.stackings
        others = self._agent_shapes.keys() - {group.prefix, ()}
        for key, leaf in found.items():
            path = as_path(key)
            if isinstance(leaf, specs.NonTensor) or -1 in leaf.shape or path[-1] == "is_init":
                continue
            if key in self._left_out:
                continue
            inside = is_under(key, group.prefix) and not any(is_under(key, o) for o in others)
            name = ".".join(path[depth:] if inside else path)
            if not inside and group.key(*path) in found:
                name = f"root.{name}"
            per_agent = inside and self.by_agent
            leading = per_agent * len(group.agent_shape)
            row = (leaf[(0,) * leading] if leading else leaf).to("cpu")
            other: Role = "unselected" if inside and path[depth] not in BOOKKEEPING else "extra"
            image = selection.image_layout(key, row)
            role = roles.get(key, other)
            start = self._starts.get(key)
            renumbering = self._renumbering if role == "mask" else ()
            if renumbering:
                size = self.actor.native.simulator_choices[0]
                row = specs.Binary(shape=torch.Size([*row.shape[:-1], size]), dtype=torch.bool)
            yield Port(name, key, role, row, per_agent, image, key in stacked, start, renumbering)

    def as_rows(self, value: Tensor) -> Tensor:
        """A `[envs, n_agents, ...]` value of the group's as `[rows, ...]`."""
        return value.flatten(0, len(self.group.agent_shape)) if self.by_agent else value

    def rows_of(self, td: Any) -> dict[str, Tensor]:
        """What is sent for each port, `[rows, ...]`, from a root tensordict with one batch axis."""
        agents = torch.Size(self.group.agent_shape).numel() if self.by_agent else 1
        rows = {}
        for port in self:
            value = port.sent(td.get(port.key))
            if port.per_agent:
                rows[port.name] = self.as_rows(value)
            else:
                rows[port.name] = value.repeat_interleave(agents, dim=0)
        return rows

    def blank(self, envs: int, agent_shape: tuple[int, ...]) -> TensorDict:
        """A root tensordict in mid-episode, in which every agent acts, without the ports."""
        td = TensorDict(batch_size=[envs])
        for prefix, shape in {**self._agent_shapes, self.group.prefix: agent_shape}.items():
            if prefix:
                td.set(prefix, TensorDict(batch_size=[envs, *shape]))
        for flag in ("is_init", "done", "terminated", "truncated"):
            td.set(flag, torch.zeros(envs, 1, dtype=torch.bool))
        td.set(self.group.active_key, torch.ones(envs, *agent_shape, dtype=torch.bool))
        return td

    def tensordict(self, rows: Named, agent_shape: tuple[int, ...]) -> TensorDict:
        """Rows as a root tensordict: each is an env whose agents all see what that row holds."""
        td = self.blank(len(next(iter(rows.values()))), agent_shape)
        for port in self:
            value = port.received(rows[port.name])
            for size in agent_shape[::-1] if port.per_agent else ():
                value = value.unsqueeze(1)
                value = torch.cat([value] * size, dim=1) if size > 1 else value
            td.set(port.key, value)
        return td


def next_key(key: NestedKey) -> NestedKey:
    """Where a recurrent net writes the new value of the entry `key`."""
    return ("next", *as_path(key))


def _observation_keys(actor: Actor) -> list[NestedKey]:
    try:
        return list(input_specs(actor.spec, actor.group, with_mission=True))
    except SpecError:  # The group has none of its own; what its net reads is found as extras.
        return []
