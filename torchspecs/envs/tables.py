"""An adapter's groups of agents, and the arrays that hold their current state."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from torchrl.data import Binary, Categorical, Composite, TensorSpec

from torchspecs.envs.codecs import ActionCodec, Arrays, ObservationCodec
from torchspecs.errors import SpecError
from torchspecs.masks.discovery.native import NativeMask
from torchspecs.masks.discovery.rows import first_row, rows_of
from torchspecs.spec.batch import Key

# What a simulator calls an agent.
Agent = TypeVar("Agent", bound=Hashable)

_FLAGS = ("terminated", "truncated")
# The roles of a cooperative task of VMAS and MPE, neither of which says that it is one.
_SPEAKER_LISTENER = {"speaker", "listener"}
_MASKS = ("action_mask", "joint_mask")


class Table:
    """Arrays of `[num_envs, *agent_shape, ...]`, stored flat: row `env * n_agents + agent`.

    A row keeps its values until it is written again, so that some envs can move without the rest.

    Attributes:
        no_flags: All False. As "terminated" and "truncated", it says at no cost that no row has
            finished. Only for a single agent whose observations come from a space.
    """

    def __init__(self, shape: tuple[int, ...], *, has_flags: bool = True) -> None:
        self.shape = shape
        self.size = math.prod(shape[1:])
        self.has_flags = has_flags
        self.rows = list(range(math.prod(shape)))
        self.arrays: Arrays = {}
        # Entries that `read` hands out as they are, since they are never changed in place.
        self._shared: set[Key] = set()
        self.no_flags = np.zeros((len(self.rows), 1), bool)
        if has_flags:
            self.finish(self.rows, self.no_flags, self.no_flags)

    def rows_of(self, envs: list[int]) -> list[int]:
        """The rows of these envs."""
        return [env * self.size + agent for env in envs for agent in range(self.size)]

    def write(self, rows: list[int], values: Mapping[Any, np.ndarray]) -> None:
        """Store `[len(rows), ...]` arrays. For all rows, it keeps the very arrays, or tensors."""
        if rows == self.rows:
            self.arrays.update(values)
            return
        at = slice(rows[0], rows[0] + 1) if len(rows) == 1 else np.array(rows, int)  # For speed.
        for key, new in values.items():
            if key in self._shared:
                self.arrays[key] = self.arrays[key].copy()
            self.arrays[key][at] = new

    def finish(self, rows: list[int], terminated: ArrayLike, truncated: ArrayLike) -> None:
        """Store whether the episode of each of these rows has ended, and how."""
        ended = np.array(terminated, bool).reshape(-1, 1)
        cut = np.array(truncated, bool).reshape(-1, 1)
        self.write(rows, {"terminated": ended, "truncated": cut})

    def clear(self, rows: list[int] | slice) -> None:
        """Forget the episodes of these rows."""
        # Tensors are never changed in place: they may be of inference mode, or part of a graph.
        if not isinstance(self.arrays.get("terminated"), np.ndarray):
            return
        for key in _FLAGS:
            self.arrays[key] = self.arrays[key].copy()
            self.arrays[key][rows] = False

    def read(self, *, reward: bool) -> Arrays:
        """Every entry, with "done" beside the other two flags. Later writes leave these alone."""
        arrays = self.arrays.copy()
        if not reward:
            arrays.pop("reward", None)
        if not self._shared.issuperset(arrays):
            for key in arrays.keys() - self._shared:
                if type(arrays[key]) is np.ndarray:
                    arrays[key] = arrays[key].copy()
        if self.has_flags:
            ended = arrays["terminated"]
            cut = arrays["truncated"]
            arrays["done"] = ended if ended is cut else ended | cut
        if len(self.shape) == 1:
            return arrays
        return {key: array.reshape(self.shape + array.shape[1:]) for key, array in arrays.items()}


class AgentGroup(Table):
    """Agents with the same spaces: their observations, masks and rewards.

    Args:
        shape: `(num_envs,)` for a single agent, or `(num_envs, n_agents)`.
        observations: One agent's Gymnasium space, or its spec if the adapter writes arrays itself.
        actions: One agent's action space.
        mask: Whether the group has an "action_mask". With None, only if one is found.
        independent: The agents act and finish on their own, so each has "active" and done flags.

    Attributes:
        native: Finds and reads the simulator's own mask. None if there is none to look for.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        observations: spaces.Space | Composite,
        actions: object,
        *,
        mask: bool | None = True,
        independent: bool = False,
    ) -> None:
        super().__init__(shape, has_flags=independent or len(shape) == 1)
        self.spec: Composite = observations
        if isinstance(observations, spaces.Space):
            self.observations = ObservationCodec(observations)
            self.spec = self.observations.spec()
            if not independent:  # All rows change on most steps, and images are costly to copy.
                self._shared.update(self.spec.keys(True, True), [*_MASKS, "reward", *_FLAGS])
        self.actions = ActionCodec(actions)
        self.mask_size = self.actions.action_spec.mask_size
        self._independent = independent
        searched = self.mask_size > 0 and mask is not False
        self.native = NativeMask(self.actions.parts) if searched else None
        if independent:
            if "active" in self.spec.keys():
                raise SpecError(
                    "an agent has an observation named 'active', the key that says who acts."
                    " Rename it."
                )
            self.spec["active"] = Categorical(2, dtype=torch.bool)
        self._blank: Arrays = {}
        for key, leaf in self.spec.items(True, True):
            self._add_array(key, leaf, leaf.zero())
        if mask and self.mask_size:
            self.add_mask()
        self.arrays["reward"] = np.zeros((len(self.rows), 1), np.float32)

    def _add_array(self, key: Key, leaf: TensorSpec, blank: torch.Tensor) -> None:
        self.arrays[key] = np.repeat(blank.numpy()[None], len(self.rows), 0)
        if self._independent:  # An agent that has yet to join shows a value inside its spec.
            self._blank[key] = self.arrays[key][:] = leaf.project(blank).numpy()

    def add_mask(self, *, joint: bool = False) -> None:
        """Give the group an "action_mask", and a "joint_mask" too if `joint`."""
        shapes: dict[str, tuple[int, ...]] = {"action_mask": (self.mask_size,)}
        if joint:
            shapes["joint_mask"] = self.actions.action_spec.discrete_branches
        for key, shape in shapes.items():
            leaf = Binary(shape=torch.Size(shape), dtype=torch.bool)
            self.spec[key] = leaf
            self._add_array(key, leaf, leaf.one())

    def allow_all(self, envs: list[int]) -> None:
        """Open the masks of an independent group in these envs."""
        for key in _MASKS:
            if key in self._blank:
                self.arrays[key].reshape(self.shape[0], -1)[envs] = True

    def clear(self, rows: list[int] | slice) -> None:
        super().clear(rows)
        for key, blank in self._blank.items():
            self.arrays[key][rows] = blank

    def observe(self, rows: list[int], observations: Sequence[object]) -> None:
        """Store one of the simulator's observations per row."""
        self.write(rows, self.observations.stack(observations))

    def observe_one(self, row: int, observation: object) -> None:
        """`observe` for one row of an independent group, whose arrays are changed in place."""
        self.observations.store(observation, self.arrays, row)

    def pay(self, rows: list[int], rewards: ArrayLike) -> None:
        """Store one reward per row."""
        self.write(rows, {"reward": np.array(rewards, np.float32).reshape(-1, 1)})

    def read_mask(
        self,
        row: int,
        observation: object,
        info: object,
        simulator: object = None,
        *,
        done: bool = False,
    ) -> None:
        """Store the mask that is in a row's observation, its info or its simulator.

        The first call for an agent searches for it. A row that is `done` need not have one.
        """
        if self.native:
            self.native.offer(row, row % self.size, observation, info, simulator, done)

    def read_masks(
        self, rows: list[int], observations: object, infos: object, pool: object = None
    ) -> None:
        """`read_mask` for a simulator whose entries each hold `[len(rows), ...]` values."""
        if self.native:
            leading = (len(rows),)
            self.native.find(
                0, observations, infos, pool, one_row=partial(first_row, leading=leading)
            )
            if source := self.native.source_of(0):
                masks = rows_of(source.place.read(observations, infos, pool), leading, source.place)
                self.native.offer_batch(rows, source.reader, masks)

    def read(self, *, reward: bool) -> Arrays:
        for rows, masks in self.native.take() if self.native else ():
            self.write(rows, masks)
        return super().read(reward=reward)


def group_by_role(kinds: Mapping[Agent, object]) -> dict[str, list[Agent]]:
    """Group "<role>_<number>" agents by role, and others as "agents"; split unequal kinds."""
    groups: dict[str, list[Agent]] = {}
    for role, some in _by_role(list(kinds)).items():
        alike = all(kinds[agent] == kinds[some[0]] for agent in some)
        groups |= {role: some} if alike else {str(agent): [agent] for agent in some}
    return groups


def teams_of(groups: Mapping[str, list[Agent]], cooperative: bool | None) -> dict[str, str]:
    """The team of each group that has teammates in other groups.

    A team is the agents of one role, or all of them if the env says that it is `cooperative`.
    """
    roles = _by_role([agent for some in groups.values() for agent in some])
    if cooperative is None and set(roles) == _SPEAKER_LISTENER:
        cooperative = True
    if cooperative:
        return dict.fromkeys(groups, "agents") if len(groups) > 1 else {}
    if cooperative is False and len(roles) == 1:
        return {}
    split = {
        str(agent): role for role, some in roles.items() if role not in groups for agent in some
    }
    return {name: role for name, role in split.items() if name in groups}


def _by_role(agents: list[Agent]) -> dict[str, list[Agent]]:
    matches = [re.fullmatch(r"(.+)_\d+", str(agent)) for agent in agents]
    roles = [match[1] for match in matches if match]
    if len(roles) < len(agents) or set(roles) == {"agent"}:
        return {"agents": agents}
    members: dict[str, list[Agent]] = {}
    for agent, role in zip(agents, roles, strict=True):
        members.setdefault(role, []).append(agent)
    return members
