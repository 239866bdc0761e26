"""One selected image, from its source to the stack that each group sees."""

import math

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase

from torchspecs.errors import SetupError
from torchspecs.wrappers.frames import FrameFormat, FrameHistory, as_bytes
from torchspecs.wrappers.image_layout import ImageLayout
from torchspecs.wrappers.observation_names import Route
from torchspecs.wrappers.rendering import Renderer
from torchspecs.wrappers.selection import dotted


class ImageFeed:
    """Keeps the past frames of one image, for every env and agent that has it."""

    def __init__(self, route: Route, source: ImageLayout | Renderer, form: FrameFormat) -> None:
        self._route, self._source, self._form = route, source, form
        self._agent_shape = route.owner.agent_shape if route.owner else ()
        self._agents = math.prod(self._agent_shape)
        self._history: FrameHistory | None = None
        self._ended = np.zeros(0, bool)

    def advance(
        self, td: TensorDictBase, envs: np.ndarray, *, reset: bool
    ) -> dict[NestedKey, torch.Tensor]:
        """Take a new frame from each of `envs`, by flat index; the others keep their stacks."""
        history = self._history_for(td.batch_size.numel() * self._agents, reset=reset)
        rows = (envs[:, None] * self._agents + np.arange(self._agents)).reshape(-1)
        restart = self._ended[rows] | reset
        history.add(rows, self._form.frames(self._images(td, rows)), restart)
        self._ended[rows] = self._ends(td, rows, restart)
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

    def _ends(self, td: TensorDictBase, rows: np.ndarray, restarted: np.ndarray) -> np.ndarray:
        """Which rows start anew with their next frame: an agent's episode can end in mid-env."""
        group, ends = self._route.owner, np.zeros(len(rows), bool)
        if group is None or not group.prefix or self._form.stack == 1:
            return ends
        done, active = (td.get(key, None) for key in (group.key("done"), group.active_key))
        if done is not None:
            ends |= done.numpy(force=True).reshape(-1)[rows]
        if active is not None:
            # Until its first decision, a slot may still show the agent that had it before.
            ends |= restarted & ~active.numpy(force=True).reshape(-1)[rows]
        return ends
