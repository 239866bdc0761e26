"""Takes an image from an env's renderer."""

from collections.abc import Sequence

import numpy as np
from torchrl.envs import EnvBase

from torchspecs.envs.registry import simulation_of
from torchspecs.envs.simulation import HOW_TO_RENDER
from torchspecs.errors import SetupError, SimulatorError
from torchspecs.torchrl.envs.wrapped import layers


class Renderer:
    """Draws the envs at some flat indices. `subject` starts the error for an env that cannot."""

    def __init__(self, env: EnvBase, subject: str) -> None:
        *_, self._base = layers(env)
        self._subject = subject
        self._simulation = simulation_of(self._base)
        problem = self._simulation.render_problem()
        if problem:
            raise SetupError(f"{subject}, but {problem}")

    def for_env(self, env: EnvBase) -> "Renderer":
        """The renderer of `env`, which is this one unless the transform was cloned onto another."""
        *_, base = layers(env)
        return self if base is self._base else Renderer(base, self._subject)

    def __call__(self, indices: Sequence[int]) -> list[np.ndarray]:
        return [_checked(frame) for frame in self._simulation.frames(indices)]


def _checked(frame: object) -> np.ndarray:
    image = np.asarray(frame)
    has_colours = image.ndim == 2 or (image.ndim == 3 and image.shape[-1] in (1, 3, 4))
    if image.dtype != np.uint8 or not has_colours or not image.size:
        found = f"{image.dtype} of shape {list(image.shape)}" if image.ndim else f"{image!s:.60}"
        raise SimulatorError(
            f"the env's render() returned {found}; expected an [H, W, 3] uint8 array."
            f" {HOW_TO_RENDER}"
        )
    return image
