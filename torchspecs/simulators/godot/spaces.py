"""What a Godot game says of its agents, as specs; and their observations, as arrays."""

import contextlib
import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torchrl import data as specs

from torchspecs.envs.codecs import Arrays
from torchspecs.envs.tables import AgentGroup
from torchspecs.errors import IllegalActionError, SimulatorError, SpecError
from torchspecs.masks.discovery.names import may_name_a_mask
from torchspecs.masks.values import as_bool, read_mask
from torchspecs.simulators.godot.connection import Message, each_agent, field
from torchspecs.simulators.godot.key_order import (
    ActionOrder,
    declared_order,
    require_named_masks,
    sorts_keys,
)
from torchspecs.simulators.godot.names import check_action_name, check_entry_name
from torchspecs.spec.actions import ActionSpec
from torchspecs.spec.batch import Key

MAX_AGENTS = 100_000
_MASK = "action_mask"
_MISFITS = (TypeError, ValueError, OverflowError)


class _Observation(NamedTuple):
    name: str
    shape: tuple[int, ...]
    is_image: bool = False
    categories: int = 0

    def spec(self) -> specs.TensorSpec:
        if self.categories:
            return specs.Categorical(self.categories)
        if self.is_image:
            return specs.Bounded(0, 255, torch.Size(self.shape), dtype=torch.uint8)
        # The plugin's nominal [-1, 1] is not enforced, and games leave it.
        return specs.Unbounded(torch.Size(self.shape), dtype=torch.float32)

    def read(self, values: list[Any], agents: list[int]) -> np.ndarray:
        try:
            return self._stacked(values)
        except _MISFITS:  # Again one by one, to name the agent.
            return np.concatenate([self._one(*pair) for pair in zip(values, agents, strict=True)])

    def _stacked(self, values: list[Any]) -> np.ndarray:
        shape = (len(values), *self.shape)
        if self.is_image:
            images = [np.frombuffer(bytes.fromhex(value), np.uint8) for value in values]
            return np.stack(images).reshape(shape)
        array = np.array(values, np.float64 if self.categories else np.float32).reshape(shape)
        if not np.isfinite(array).all():
            raise ValueError("a value is not finite")
        if not self.categories:
            return array
        if (array != array.round().clip(0, self.categories - 1)).any():
            raise ValueError(f"it is no whole number from 0 to {self.categories - 1}")
        return array.astype(np.int64)

    def _one(self, value: object, agent: int) -> np.ndarray:
        try:
            return self._stacked([value])
        except _MISFITS as error:
            form = "bytes as hex text" if self.is_image else "numbers"
            raise SimulatorError(
                f"agent {agent} sent the observation {self.name!r} as {value!r:.60}: {error!s:.100}"
                f". Expected {math.prod(self.shape)} {form}; make get_obs() agree with"
                " get_obs_space()."
            ) from error


def _observation(name: str, entry: object, first: object) -> _Observation:
    check_entry_name("observation", name)
    entry = entry if isinstance(entry, dict) else {"found": entry}
    size = entry.get("size")
    space = str(entry.get("space")).strip().lower()
    sizes: list[Any] = size if isinstance(size, list) else [size]
    # Godot's JSON has one number type, so 3 may arrive as 3.0.
    if all(isinstance(n, int | float) and 1 <= n < 2**31 and n == int(n) for n in sizes):
        shape = tuple(map(int, sizes))
        if space == "box" and "2d" in name and not isinstance(first, list):
            return _Observation(name, _channels_last(shape), is_image=True)
        if space == "box":
            return _Observation(name, shape)
        if space == "discrete" and len(shape) == 1:
            return _Observation(name, (), categories=shape[0])
    raise SpecError(
        f"get_obs_space() describes {name!r} as {entry!r:.80}; expected"
        ' {"size": [n, ...], "space": "box"} or {"size": n, "space": "discrete"}, with n >= 1.'
    )


def _channels_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The plugin's cameras declare `[3, H, W]`, and send their bytes pixel by pixel."""
    if len(shape) == 3 and shape[0] in (3, 4) and shape[2] not in (1, 3, 4):
        return *shape[1:], shape[0]
    return shape


class PolicyGroup(AgentGroup):
    """The agents that share a policy name, and so their spaces.

    Attributes:
        agents: Their positions in the game's messages.
        is_ordered: Whether the actions are known to be in the order that the game declares.
    """

    def __init__(
        self,
        agents: list[int],
        observations: Message,
        actions: Any,
        sent: list[Message],
        *,
        is_ordered: bool,
    ) -> None:
        self.agents = agents
        self.is_ordered = is_ordered
        first = sent[agents[0]]
        for name in actions:
            check_action_name(name)
        actions = ActionSpec.of(actions)
        self._observations = [
            _observation(name, entry, first.get(name))
            for name, entry in observations.items()
            if name != _MASK
        ]
        # The plugin's own get_obs_space() declares "obs" alone, so the mask need not be declared.
        self._has_mask = bool(actions.mask_size) and (_MASK in first or _MASK in observations)
        used = {one.name for one in self._observations} | ({_MASK} if self._has_mask else set())
        unused = sorted(first.keys() - used)
        suspect = next(filter(may_name_a_mask, unused), None)
        if suspect and actions.mask_size and not self._has_mask:
            raise SpecError(
                f"get_obs() returns {suspect!r}, which is named like an action mask, and is not in"
                f' get_obs_space(). If it is the mask, send it as "{_MASK}". If not, declare'
                " it, or stop sending it."
            )
        if unused:
            warnings.warn(
                f"get_obs() returns {unused}, which training leaves out, and an exported model will"
                " refuse. Declare them in get_obs_space(), or stop sending them.",
                stacklevel=2,
            )
        self._read(sent)  # Before any allocation, so that a declared size is one that arrives.
        alone = len(agents) == len(sent)
        spec = specs.Composite({one.name: one.spec() for one in self._observations})
        shape = (len(agents),) if alone else (1, len(agents))
        super().__init__(shape, spec, actions, mask=self._has_mask, independent=not alone)
        self.update(sent)

    def _read(self, sent: list[Message]) -> Arrays:
        return {
            o.name: o.read(self._entries(sent, o.name), self.agents) for o in self._observations
        }

    def update(self, sent: list[Message]) -> None:
        """Store the group's observations and masks, from those of all the game's agents."""
        self.write(self.rows, self._read(sent))
        if "active" in self.arrays:
            # No reset follows a group's "done": the agent acts on the state that came with it.
            self.arrays["active"][:] = True
        if self._has_mask:
            self.arrays[_MASK] = self._masks(self._entries(sent, _MASK)).numpy()
        elif self.mask_size and any(_MASK in sent[agent] for agent in self.agents):
            raise SimulatorError(
                f'the game sends "{_MASK}" now, but agent {self.agents[0]} sent none on the first'
                " reset. Return it from every call of get_obs(), in every agent."
            )

    def _entries(self, sent: list[Message], name: str) -> list[Any]:
        for agent in self.agents:
            if name not in sent[agent]:
                raise SimulatorError(
                    f"agent {agent} sent no observation {name!r}, only {list(sent[agent])!r:.80}."
                    " Return it from every call of get_obs()."
                )
        return [sent[agent][name] for agent in self.agents]

    def _masks(self, masks: list[object]) -> torch.Tensor:
        if not self.is_ordered:
            require_named_masks(self.actions.parts, masks)
        # Flat masks are read at once; other forms and mistakes go agent by agent.
        with contextlib.suppress(*_MISFITS):
            flat = np.array(masks)
            if flat.shape == (len(masks), self.mask_size):
                return as_bool(flat, "")
        subjects = (f'the game\'s "{_MASK}" for agent {agent} has' for agent in self.agents)
        return torch.stack(
            [
                read_mask(mask, self.actions.parts, {}, subject)
                for mask, subject in zip(masks, subjects, strict=True)
            ]
        )

    def by_agent(self, actions: Mapping[Key, torch.Tensor]) -> dict[int, Message]:
        """What `set_action` is to get, by agent."""
        columns = {}
        for part in self.actions.parts:
            values = torch.as_tensor(actions["action", part.name]).reshape(-1, *part.shape)
            if not values.isfinite().all():
                raise IllegalActionError(
                    f"the action {part.name!r} is not finite, and JSON cannot carry that. The"
                    " policy may have diverged: lower its learning rate."
                )
            columns[part.name] = values.tolist()
        rows = enumerate(self.agents)
        return {agent: {name: own[row] for name, own in columns.items()} for row, agent in rows}


def agent_count(info: Message) -> int:
    """The number of agents in an "env_info" message."""
    count = field(info, "n_agents")
    if not isinstance(count, int | float) or not 1 <= count <= MAX_AGENTS or count != int(count):
        raise SimulatorError(
            f"the game reports {count!r:.20} agents; expected 1 to {MAX_AGENTS:,}. Each is an"
            " AIController in Training mode."
        )
    return int(count)


def groups_of_game(
    info: Message, first: list[Message], action_order: ActionOrder | None
) -> dict[str, PolicyGroup]:
    """The groups of an "env_info" message, by policy name; a lone one is named ""."""
    count = len(first)
    is_sorted = sorts_keys(info)
    # Older releases of the plugin send no policy names, and one space for all agents.
    info = {"agent_policy_names": ["shared_policy"] * count, **info}
    observations, actions = (
        [info[name]] * count
        if isinstance(field(info, name), dict)
        else each_agent(info, name, count, dict)
        for name in ("observation_space", "action_space")
    )
    members: dict[str, list[int]] = {}
    for agent, name in enumerate(each_agent(info, "agent_policy_names", count, str)):
        check_entry_name("policy name", name)
        members.setdefault(name, []).append(agent)
        head = members[name][0]
        # The order of the actions counts: it is the order of the mask.
        same_actions = list(actions[agent].items()) == list(actions[head].items())
        if not same_actions or observations[agent] != observations[head]:
            raise SpecError(
                f"agents {head} and {agent} share the policy name {name!r}, but their"
                f" {'observation' if same_actions else 'action'} spaces differ. Split the group:"
                " give each kind of AIController its own policy_name."
            )
    groups = {}
    for name, agents in members.items():
        sent = actions[agents[0]]
        order = declared_order(action_order, name, list(sent), is_sorted=is_sorted)
        space = {action: sent[action] for action in order or sent}
        groups[name if len(members) > 1 else ""] = PolicyGroup(
            agents, observations[agents[0]], space, first, is_ordered=order is not None
        )
    return groups
