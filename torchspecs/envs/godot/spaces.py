"""What a Godot game says of its agents, as specs; and their observations, as tensors."""

import contextlib
import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl import data as specs

from torchspecs.actions.values import as_bool, read_mask
from torchspecs.envs.codecs import ActionCodec
from torchspecs.envs.godot.connection import each_agent, field
from torchspecs.errors import IllegalActionError, SimulatorError, SpecError

MAX_AGENTS = 100_000
_MASK = "action_mask"
_MISFITS = (TypeError, ValueError, OverflowError)
_TAKEN = {"action", "active", "done", "info", "next", "reward", "terminated", "truncated"}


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

    def _one(self, value: Any, agent: int) -> np.ndarray:
        try:
            return self._stacked([value])
        except _MISFITS as error:
            form = "bytes as hex text" if self.is_image else "numbers"
            raise SimulatorError(
                f"agent {agent} sent the observation {self.name!r} as {value!r:.60}: {error!s:.100}"
                f". Expected {math.prod(self.shape)} {form}; make get_obs() agree with"
                " get_obs_space()."
            ) from error


def _observation(name: str, entry: Any, first: Any) -> _Observation:
    _check_name("observation", name)
    entry = entry if isinstance(entry, dict) else {"found": entry}
    size, space = entry.get("size"), str(entry.get("space")).strip().lower()
    sizes: list[Any] = size if isinstance(size, list) else [size]
    # Godot's JSON has one number type, so 3 may arrive as 3.0.
    if all(isinstance(n, int | float) and 1 <= n < 2**31 and n == int(n) for n in sizes):
        shape = tuple(map(int, sizes))
        if space == "box":
            return _Observation(name, shape, is_image="2d" in name and not isinstance(first, list))
        if space == "discrete" and len(shape) == 1:
            return _Observation(name, (), categories=shape[0])
    raise SpecError(
        f"get_obs_space() describes {name!r} as {entry!r:.80}; expected"
        ' {"size": [n, ...], "space": "box"} or {"size": n, "space": "discrete"}, with n >= 1.'
    )


def _check_name(kind: str, name: str) -> None:
    if name in _TAKEN or not name:
        raise SpecError(
            f"the game has the {kind} {name!r}, a name that is empty or that TorchRL keeps for"
            " itself. Rename it in the AIController."
        )


class Team:
    """The agents that share a policy name, and so their spaces.

    Attributes:
        agents: Their positions in the game's messages.
    """

    def __init__(
        self, agents: list[int], observations: dict[str, Any], actions: Any, first: dict[str, Any]
    ) -> None:
        self.agents = agents
        self._actions = ActionCodec(actions)
        self._observations = [
            _observation(name, entry, first.get(name))
            for name, entry in observations.items()
            if name != _MASK
        ]
        self._mask_size = self._actions.action_spec.mask_size
        # The plugin's own get_obs_space() declares "obs" alone, so the mask need not be declared.
        self._has_mask = bool(self._mask_size) and (_MASK in first or _MASK in observations)
        used = {one.name for one in self._observations} | ({_MASK} if self._has_mask else set())
        if unused := sorted(first.keys() - used):
            warnings.warn(
                f"get_obs() returns {unused}, which training leaves out, and an exported model will"
                " refuse. Declare them in get_obs_space(), or stop sending them.",
                stacklevel=2,
            )

    def observation_spec(self) -> specs.Composite:
        """The `[n_agents]` spec of the observations, and of the mask if the game sends one."""
        spec = specs.Composite({one.name: one.spec() for one in self._observations})
        if self._has_mask:
            spec[_MASK] = specs.Binary(self._mask_size, dtype=torch.bool)
        return spec.expand(len(self.agents))

    def action_spec(self) -> specs.Composite:
        """The `[n_agents]` spec of the actions, in the order of their declaration."""
        return self._actions.spec().expand(len(self.agents))

    def read(self, sent: list[dict[str, Any]]) -> dict[str, Tensor]:
        """The team's observations and masks, from those of all the game's agents."""
        state = {
            one.name: torch.from_numpy(one.read(self._entries(sent, one.name), self.agents))
            for one in self._observations
        }
        if self._has_mask:
            state[_MASK] = self._masks(self._entries(sent, _MASK))
        elif self._mask_size and any(_MASK in sent[agent] for agent in self.agents):
            raise SimulatorError(
                f'the game sends "{_MASK}" now, but agent {self.agents[0]} sent none on the first'
                " reset. Return it from every call of get_obs(), in every agent."
            )
        return state

    def _entries(self, sent: list[dict[str, Any]], name: str) -> list[Any]:
        for agent in self.agents:
            if name not in sent[agent]:
                raise SimulatorError(
                    f"agent {agent} sent no observation {name!r}, only {list(sent[agent])!r:.80}."
                    " Return it from every call of get_obs()."
                )
        return [sent[agent][name] for agent in self.agents]

    def _masks(self, masks: list[Any]) -> Tensor:
        # Flat masks are read at once; other forms and mistakes go agent by agent.
        with contextlib.suppress(*_MISFITS):
            flat = np.array(masks)
            if flat.shape == (len(masks), self._mask_size):
                return as_bool(flat, "")
        subjects = (f'the game\'s "{_MASK}" for agent {agent} has' for agent in self.agents)
        return torch.stack(
            [
                read_mask(mask, self._actions.parts, {}, subject)
                for mask, subject in zip(masks, subjects, strict=True)
            ]
        )

    def actions(self, td: TensorDictBase) -> dict[int, dict[str, Any]]:
        """What `set_action` is to get, by agent, from the tensordict that holds "action"."""
        columns = {}
        for part in self._actions.parts:
            values = td.get(("action", part.name)).reshape(len(self.agents), *part.shape)
            if not values.isfinite().all():
                raise IllegalActionError(
                    f"the action {part.name!r} is not finite, and JSON cannot carry that. The"
                    " policy may have diverged: lower its learning rate."
                )
            columns[part.name] = values.tolist()
        return {
            agent: {name: column[row] for name, column in columns.items()}
            for row, agent in enumerate(self.agents)
        }


def agent_count(info: dict[str, Any]) -> int:
    """The number of agents in an "env_info" message."""
    count = field(info, "n_agents")
    if not isinstance(count, int | float) or not 1 <= count <= MAX_AGENTS or count != int(count):
        raise SimulatorError(
            f"the game reports {count!r:.20} agents; expected 1 to {MAX_AGENTS:,}. Each is an"
            " AIController in Training mode."
        )
    return int(count)


def teams_of(info: dict[str, Any], first: list[dict[str, Any]]) -> dict[str, Team]:
    """The teams of an "env_info" message, by policy name, given the first observations."""
    count = len(first)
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
        _check_name("policy name", name)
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
    return {
        name: Team(agents, observations[agents[0]], actions[agents[0]], first[agents[0]])
        for name, agents in members.items()
    }
