"""Gets each env of a batch to draw its own frame."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torchrl.envs import EnvBase

from torchspecs.envs.registry import simulation_of
from torchspecs.envs.simulation import HOW_TO_RENDER
from torchspecs.envs.wrapped import layers
from torchspecs.errors import SetupError, SimulatorError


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
