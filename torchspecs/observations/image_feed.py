"""The frames of one selected image, from an observation or from the renderer."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torchrl.data import Bounded
from torchrl.envs import EnvBase

from torchspecs.envs.codecs import as_array
from torchspecs.envs.registry import simulation_of
from torchspecs.envs.simulation import HOW_TO_RENDER
from torchspecs.errors import SetupError, SimulatorError
from torchspecs.observations.feed import Feed, Read
from torchspecs.observations.frames import FrameFormat, as_bytes
from torchspecs.observations.image_layout import ImageLayout
from torchspecs.observations.names import Route
from torchspecs.observations.selection import dotted
from torchspecs.torchrl.envs.wrapped import layers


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


class ImageFeed(Feed):
    """Resizes each image before it enters the stack."""

    option = "frame_stack"

    def __init__(self, route: Route, source: ImageLayout | Renderer, form: FrameFormat) -> None:
        frame = Bounded(0, 255, torch.Size(form.frame_shape), "cpu", torch.uint8)
        super().__init__(route, frame, form.stacking)
        self._source, self._form = source, form

    def blank(self) -> Self:
        twin = super().blank()
        twin._source = copy.copy(self._source)
        return twin

    def follow(self, env: EnvBase) -> None:
        if isinstance(self._source, Renderer):
            self._source.follow(env)

    def _frames(self, read: Read, rows: np.ndarray) -> np.ndarray:
        if isinstance(self._source, Renderer):
            return self._form.frames(self._source(rows.tolist()))
        layout, key = self._source, self.route.source
        images = as_array(read(key)).reshape(-1, *layout.shape)
        return self._form.frames([as_bytes(images[row], layout, dotted(key)) for row in rows])
