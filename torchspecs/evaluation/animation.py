"""Records one episode: as a GIF, or as its steps."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchspecs._files import atomic_path
from torchspecs.envs.base import Layer
from torchspecs.envs.registry import simulation_of
from torchspecs.envs.simulation import HOW_TO_RENDER
from torchspecs.errors import SetupError
from torchspecs.evaluation.evaluator import Evaluator
from torchspecs.spec.batch import Batch
from torchspecs.spec.tensordicts import as_tensordict

_MAX_FRAMES = 500
_MAX_SIDE = 480
_SECONDS_PER_FRAME = 0.05, 0.4  # A long episode plays fast, a short one slowly.


def save_gif(evaluator: Evaluator, path: str | os.PathLike[str]) -> Path:
    """Animate one episode of the first env, or its first 500 steps."""
    file = Path(path).expanduser()
    _check_destination(file)
    camera = _Camera(evaluator.env)
    with suppress(_LongEnough):
        evaluator.watch(camera)
    first, *rest = camera.frames
    duration = 1000 * float(np.clip(6 / len(camera.frames), *_SECONDS_PER_FRAME))
    with atomic_path(file) as scratch:
        first.save(scratch, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)
    return file


def record_episode(evaluator: Evaluator) -> TensorDictBase:
    """The steps of one episode of the first env, as `env.rollout` would give them."""
    recorder = _StepRecorder()
    evaluator.watch(recorder)
    return torch.stack(recorder.steps, dim=len(evaluator.env.batch_size))


def _check_destination(file: Path) -> None:
    """A slip of the shell's completion must not cost a checkpoint."""
    if file.suffix.lower() != ".gif" and file.is_file() and file.stat().st_size:
        raise SetupError(
            f"{str(file)!r} exists and is no GIF; expected a new file, or a .gif to replace. Name"
            f" another, such as {str(file.with_name('episode.gif'))!r}."
        )


class _LongEnough(Exception):
    """Ends an episode whose animation is full."""


class _Camera(Layer):
    """Takes a picture of the first state, and one after each step."""

    def __init__(self, env: EnvBase) -> None:
        self.frames: list[Image.Image] = []
        self._env = env

    def after_reset(self, state: Batch, which: Tensor | None) -> Batch:
        if not self.frames:
            self.frames.append(_picture(self._env))
        return state

    def after_step(self, state: Batch, which: Tensor | None) -> Batch:
        self.frames.append(_picture(self._env))
        if len(self.frames) == _MAX_FRAMES:
            raise _LongEnough
        return state


class _StepRecorder(Layer):
    def __init__(self) -> None:
        self.steps: list[TensorDictBase] = []

    def before_step(self, actions: Batch) -> Batch:
        self.steps.append(as_tensordict(actions))
        return actions

    def after_step(self, state: Batch, which: Tensor | None) -> Batch:
        self.steps[-1].update({"next": as_tensordict(state)})
        return state


def _picture(env: EnvBase) -> Image.Image:
    advice = "An animation needs an env that renders RGB arrays, with a display if it asks for one."
    simulation = simulation_of(env)
    try:
        frame = env.render()[0] if simulation.workers else getattr(env, "render", lambda: None)()
    except Exception as error:  # Each simulator has its own error for a missing display.
        raise SetupError(f"the env cannot render: {error}. {advice}") from error
    if not isinstance(frame, np.ndarray) or frame.ndim != 3:
        problem = simulation.render_problem() if isinstance(frame, str) else None
        raise SetupError(f"the env's render() gave no picture. {advice} {problem or HOW_TO_RENDER}")
    image = Image.fromarray(frame.astype(np.uint8))
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    return image
