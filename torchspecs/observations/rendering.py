"""Gets each env of a batch to draw its own frame."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torchrl.envs import EnvBase
from torchrl.envs.batched_envs import BatchedEnvBase

from torchspecs.envs.gym.plain import GymBatch
from torchspecs.envs.gym.vector import GymVector
from torchspecs.envs.pettingzoo.adapter import PettingZooBatch
from torchspecs.envs.vmas.adapter import Vmas
from torchspecs.envs.wrapped import layers
from torchspecs.errors import SetupError, SimulatorError

_Draw = Callable[[Sequence[int]], list[Any]]
_HOW_TO_CREATE = (
    'Create it with render_mode="rgb_array", as in gym.make(id, render_mode="rgb_array") or'
    ' ts.make(task, render_mode="rgb_array").'
)


class Renderer:
    """Draws the envs at some flat indices. `subject` starts the error for an env that cannot."""

    def __init__(self, env: EnvBase, subject: str) -> None:
        self._subject = f"{subject}, but"
        self._base: EnvBase | None = None
        self.follow(env)

    def follow(self, env: EnvBase) -> None:
        """Draw `env` from now on: a transform can be cloned onto another env."""
        *_, base = layers(env)
        if base is not self._base:
            self._base, self._draw = base, _drawing(base, self._subject)

    def __call__(self, indices: Sequence[int]) -> list[np.ndarray]:
        return [_checked(frame) for frame in self._draw(indices)]


def _drawing(env: EnvBase, subject: str) -> _Draw:
    *_, base = layers(env)
    if isinstance(base, GymBatch | PettingZooBatch):
        for simulator in base.simulators:
            _require_arrays(simulator, subject)
        return partial(_each, base.simulators)
    if isinstance(base, GymVector):
        _require_arrays(base.simulator, subject)
        if base._resets_in_step:
            raise SetupError(
                f"{subject} in SAME_STEP mode an env resets before its last frame can be drawn."
                " Create the vector env with autoreset_mode NEXT_STEP or DISABLED."
            )
        return partial(_all_at_once, base.simulator)
    if isinstance(base, BatchedEnvBase) and len(base.batch_size) == 1:
        # Workers that have not started cannot be asked.
        probe = base.create_env_fn[0](**base.create_env_kwargs[0])
        try:
            _drawing(probe, subject)
        finally:
            probe.close(raise_if_closed=False)
        return partial(_all_at_once, base)
    if isinstance(base, Vmas) or type(base).__name__ in ("VmasEnv", "VmasWrapper"):
        return _vmas(base.simulator if isinstance(base, Vmas) else base._env, subject)
    if base.batch_size.numel() > 1:
        raise SetupError(
            f"{subject} a {type(base).__name__} cannot draw each env of its batch. Pass the"
            " Gymnasium vector env itself, or select observations inside each worker."
        )
    held = (getattr(base, name, None) for name in ("simulator", "_env"))
    simulator = next((one for one in held if hasattr(one, "render_mode")), base)
    if not callable(getattr(simulator, "render", None)):
        raise SetupError(
            f"{subject} a {type(base).__name__} has no render(). Give it one that returns an"
            f" [H, W, 3] uint8 array, or use a Gymnasium env. {_HOW_TO_CREATE}"
        )
    if hasattr(simulator, "render_mode"):
        _require_arrays(simulator, subject)
    return partial(_each, [simulator])


def _require_arrays(simulator: Any, subject: str) -> None:
    if (mode := getattr(simulator, "render_mode", None)) != "rgb_array":
        raise SetupError(f"{subject} the env's render_mode is {mode!r}. {_HOW_TO_CREATE}")


def _each(simulators: Sequence[Any], indices: Sequence[int]) -> list[Any]:
    # Copied at once: envs of one class may draw into one shared array.
    return [np.array(simulators[index].render()) for index in indices]


def _all_at_once(batch: Any, indices: Sequence[int]) -> list[Any]:
    frames = batch.render()
    return [frames[index] for index in indices]


def _vmas(simulator: Any, subject: str) -> _Draw:
    try:
        _vmas_frames(simulator, [0])
    except Exception as error:  # pyglet's errors have no common base.
        raise SetupError(
            f"{subject} VMAS could not draw ({str(error).strip():.80}). It needs OpenGL and a"
            " display; on a server, start Python with xvfb-run."
        ) from error
    return partial(_vmas_frames, simulator)


def _vmas_frames(simulator: Any, indices: Sequence[int]) -> list[Any]:
    return [simulator.render(mode="rgb_array", env_index=index) for index in indices]


def _checked(frame: Any) -> np.ndarray:
    image = np.asarray(frame)
    has_colours = image.ndim == 2 or (image.ndim == 3 and image.shape[-1] in (1, 3, 4))
    if image.dtype != np.uint8 or not has_colours or not image.size:
        found = f"{image.dtype} of shape {list(image.shape)}" if image.ndim else f"{image!s:.60}"
        raise SimulatorError(
            f"the env's render() returned {found}; expected an [H, W, 3] uint8 array."
            f" {_HOW_TO_CREATE}"
        )
    return image
