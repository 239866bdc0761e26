"""One selected image, from its source to the stack that each group sees."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.envs import EnvBase

from torchspecs.envs.registry import simulation_of
from torchspecs.envs.simulation import HOW_TO_RENDER
from torchspecs.envs.wrapped import layers
from torchspecs.errors import SetupError, SimulatorError
from torchspecs.observations.frames import FrameFormat, FrameHistory, as_bytes
from torchspecs.observations.image_layout import ImageLayout
from torchspecs.observations.names import Route
from torchspecs.observations.selection import dotted


class Renderer:
    """Draws the envs at some flat indices. `subject` starts the error for an env that cannot."""

    def __init__(self, env: EnvBase, subject: str) -> None:
        self._subject, self._base = subject, None
        self.follow(env)

    def follow(self, env: EnvBase) -> None:
        """Draw `env` from now on: a transform can be cloned onto another env."""
        *_, base = layers(env)
        if base is not self._base:
            simulation = simulation_of(base)
            if problem := simulation.render_problem():
                raise SetupError(f"{self._subject}, but {problem}")
            self._base, self._simulation = base, simulation

    def __call__(self, indices: Sequence[int]) -> list[np.ndarray]:
        return [_checked(frame) for frame in self._simulation.frames(indices)]


def _checked(frame: Any) -> np.ndarray:
    image = np.asarray(frame)
    has_colours = image.ndim == 2 or (image.ndim == 3 and image.shape[-1] in (1, 3, 4))
    if image.dtype != np.uint8 or not has_colours or not image.size:
        found = f"{image.dtype} of shape {list(image.shape)}" if image.ndim else f"{image!s:.60}"
        raise SimulatorError(
            f"the env's render() returned {found}; expected an [H, W, 3] uint8 array."
            f" {HOW_TO_RENDER}"
        )
    return image


class ImageFeed:
    """Keeps the past frames of one image, for every env and agent that has it."""

    def __init__(self, route: Route, source: ImageLayout | Renderer, form: FrameFormat) -> None:
        self._route, self._source, self._form = route, source, form
        self._agent_shape = route.owner.agent_shape if route.owner else ()
        self._agents = math.prod(self._agent_shape)
        self._history: FrameHistory | None = None
        self._ended = np.zeros(0, bool)

    def blank(self) -> "ImageFeed":
        """A copy with an empty frame history."""
        return ImageFeed(self._route, copy.copy(self._source), self._form)

    def follow(self, env: EnvBase) -> None:
        """Take rendered frames from `env`."""
        if isinstance(self._source, Renderer):
            self._source.follow(env)

    def advance(
        self, td: TensorDictBase, envs: np.ndarray, *, reset: bool
    ) -> dict[NestedKey, torch.Tensor]:
        """Take a new frame from each of `envs`, by flat index; the others keep their stacks."""
        history = self._history_for(td.batch_size.numel() * self._agents, reset=reset)
        rows = (envs[:, None] * self._agents + np.arange(self._agents)).reshape(-1)
        sees, begins, ends = self._agent_events(td)
        rows = rows if reset else rows[sees[rows]]
        restart = (self._ended | begins)[rows] | reset
        history.add(rows, self._form.frames(self._images(td, rows)), restart)
        self._ended[rows] = ends[rows]
        stacks = torch.from_numpy(history.stacks()).to(td.device)
        seen = {}
        for key, group in self._route.targets.items():
            agents = self._agent_shape or (1,) * len(group.agent_shape)
            shaped = stacks.view(*td.batch_size, *agents, *self._form.shape)
            seen[key] = shaped.expand(*group.leading_shape(td), *self._form.shape).contiguous()
        return seen

    def _history_for(self, rows: int, *, reset: bool) -> FrameHistory:
        if self._history is None or self._history.rows != rows:
            if not reset and self._form.stack > 1:
                raise SetupError(
                    "frame_stack needs the batch that is stepped to be the one that was reset."
                    " Call reset() first, and keep the batch size."
                )
            self._history, self._ended = FrameHistory(rows, self._form), np.zeros(rows, bool)
        return self._history

    def _images(self, td: TensorDictBase, rows: np.ndarray) -> list[np.ndarray]:
        if isinstance(self._source, Renderer):
            return self._source(rows.tolist())
        layout, key = self._source, self._route.source
        images = td.get(key).numpy(force=True).reshape(-1, *layout.shape)
        return [as_bytes(images[row], layout, dotted(key)) for row in rows]

    def _agent_events(self, td: TensorDictBase) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Per row: whether there is a new frame, an episode begins, and an episode ends.

        Agents can wait, and end while their env goes on; the next in that row starts a new stack.
        """
        group, nobody = self._route.owner, np.zeros(len(self._ended), bool)
        if group is None or not group.prefix or self._form.stack == 1:
            return ~nobody, nobody, nobody
        active, done = _flags(td, group.active_key), _flags(td, group.key("done"))
        done = nobody if done is None else done
        if active is None:
            return ~nobody, nobody, done
        # An agent that is done and acts, in an env that goes on, was restarted within the step.
        over = _flags(td, "done")
        begins = done & active & ~(nobody if over is None else over.repeat(self._agents))
        return active | done, begins, (done & ~begins) | ~active


def _flags(td: TensorDictBase, key: NestedKey) -> np.ndarray | None:
    flags = td.get(key, None)
    return None if flags is None else flags.numpy(force=True).reshape(-1)
