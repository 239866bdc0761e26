"""One stacked observation, from its source to the stack that each group sees."""

import copy
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from tensordict import NestedKey
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase

from torchspecs.envs.codecs import as_array
from torchspecs.errors import SetupError
from torchspecs.observations.history import FrameHistory, Stacking
from torchspecs.observations.names import Route

# Gives the tensor or the array under a root key, or None.
Read = Callable[[NestedKey], Any]


class Feed:
    """Keeps the past frames of one observation, for every env and agent that has it.

    Args:
        frame: The spec of one frame.

    Attributes:
        spec: That of one stack.
    """

    option = "vector_stack"

    def __init__(self, route: Route, frame: TensorSpec, stacking: Stacking) -> None:
        self.route, self._stacking, self._frame_shape = route, stacking, tuple(frame.shape)
        self.spec = frame.expand(stacking.shape(self._frame_shape))
        self._agent_shape = route.owner.agent_shape if route.owner else ()
        self._agents = math.prod(self._agent_shape)
        self._history: FrameHistory | None = None
        self._ended = np.zeros(0, bool)

    def blank(self) -> Self:
        """A copy with an empty frame history."""
        twin = copy.copy(self)
        twin._history, twin._ended = None, np.zeros(0, bool)
        return twin

    def follow(self, env: EnvBase) -> None:
        """Take rendered frames from `env`."""

    def _frames(self, read: Read, rows: np.ndarray) -> np.ndarray:
        """The newest frame of each of these agents, by flat index."""
        value = read(self.route.source)
        value = value.float() if value.dtype == torch.bfloat16 else value  # NumPy has none.
        return as_array(value).reshape(len(self._ended), *self._frame_shape)[rows]

    def advance(
        self, read: Read, batch: tuple[int, ...], envs: np.ndarray, *, reset: bool
    ) -> dict[NestedKey, np.ndarray]:
        """Take a new frame from each of `envs`, by flat index; the others keep their stacks."""
        if len(self._ended) != (count := math.prod(batch) * self._agents):
            if not reset and self._stacking.size > 1:
                raise SetupError(
                    f"{self.option} needs the batch that is stepped to be the one that was reset."
                    " Call reset() first, and keep the batch size."
                )
            self._history, self._ended = None, np.zeros(count, bool)
        rows = (envs[:, None] * self._agents + np.arange(self._agents)).reshape(-1)
        sees, begins, ends = self._agent_events(read, reset=reset)
        rows = rows if reset else rows[sees[rows]]
        frames = self._frames(read, rows)
        self._history = self._history or FrameHistory(count, self._stacking, frames)
        self._history.add(rows, frames, (self._ended | begins)[rows] | reset)
        self._ended[rows] = ends[rows]
        stacks, shape, seen = self._history.stacks(), self._stacking.shape(self._frame_shape), {}
        for key, group in self.route.targets.items():
            own = stacks
            if not self.route.owner:
                own = stacks.repeat(math.prod(group.agent_shape), 0)
            seen[key] = own.reshape(*batch, *group.agent_shape, *shape)
        return seen

    def _agent_events(
        self, read: Read, *, reset: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Per row: whether there is a new frame, an episode begins, and an episode ends.

        Agents can wait, and end while their env goes on; the next in that row starts a new stack.
        """
        group, nobody = self.route.owner, np.zeros(len(self._ended), bool)
        if self._stacking.size == 1:
            return ~nobody, nobody, nobody
        if group is None or not group.prefix:
            # A vector env that spends a step on its reset shows the first observation after that.
            active = _flags(read, "active") if reset else None
            if active is None or active.shape != nobody.shape:
                return ~nobody, nobody, nobody
            return ~nobody, nobody, np.logical_not(active)
        active, done = _flags(read, group.active_key), _flags(read, group.key("done"))
        done = nobody if done is None else done
        if active is None:
            return ~nobody, nobody, done
        # An agent that is done and acts, in an env that goes on, was restarted within the step.
        over = _flags(read, "done")
        begins = done & active & ~(nobody if over is None else over.repeat(self._agents))
        return active | done, begins, (done & ~begins) | ~active


def _flags(read: Read, key: NestedKey) -> np.ndarray | None:
    flags = read(key)
    return None if flags is None else as_array(flags).reshape(-1)
