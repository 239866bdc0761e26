"""Saves one episode as a GIF."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from torchspecs._files import atomic_path
from torchspecs.envs.registry import simulation_of
from torchspecs.envs.simulation import HOW_TO_RENDER
from torchspecs.errors import SetupError
from torchspecs.evaluation.play import evaluate
from torchspecs.games.opponents.base import Opponent
from torchspecs.torchrl.policies.base import Policy

_MAX_FRAMES, _MAX_SIDE = 500, 480
_SECONDS_PER_FRAME = 0.05, 0.4  # A long episode plays fast, a short one slowly.


class _LongEnough(Exception):
    """Ends an episode whose animation is full."""


def save_gif(
    env: EnvBase,
    policy: Policy,
    path: str | os.PathLike[str],
    *,
    greedy: bool = True,
    opponent: Opponent | None = None,
) -> Path:
    """Animate one episode of the first env, or its first 500 steps."""
    file = Path(path).expanduser()
    _check_destination(file)
    frames: list[Image.Image] = []
    workers = simulation_of(env).workers
    render = (lambda: env.render()[0]) if workers else getattr(env, "render", lambda: None)

    def capture(_: object = None) -> None:
        frames.append(_picture(render, env))
        if len(frames) == _MAX_FRAMES:
            raise _LongEnough

    def act(td: TensorDictBase) -> Any:
        if not frames:
            capture()
        return policy(td)

    with suppress(_LongEnough):
        evaluate(env, act, 1, on_step=capture, greedy=greedy, opponent=opponent)
    duration = 1000 * float(np.clip(6 / len(frames), *_SECONDS_PER_FRAME))
    with atomic_path(file) as scratch:
        first, *rest = frames
        first.save(scratch, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)
    return file


def _check_destination(file: Path) -> None:
    """A slip of the shell's completion must not cost a checkpoint."""
    if file.suffix.lower() != ".gif" and file.is_file() and file.stat().st_size:
        raise SetupError(
            f"{str(file)!r} exists and is no GIF; expected a new file, or a .gif to replace. Name"
            f" another, such as {str(file.with_name('episode.gif'))!r}."
        )


def _picture(render: Callable[[], Any], env: EnvBase) -> Image.Image:
    advice = "An animation needs an env that renders RGB arrays, with a display if it asks for one."
    try:
        frame = render()
    except Exception as error:  # Each simulator has its own error for a missing display.
        raise SetupError(f"the env cannot render: {error}. {advice}") from error
    if not isinstance(frame, np.ndarray) or frame.ndim != 3:
        problem = isinstance(frame, str) and simulation_of(env).render_problem()
        fix = problem or HOW_TO_RENDER
        raise SetupError(f"the env's render() gave no picture. {advice} {fix}")
    image = Image.fromarray(frame.astype(np.uint8))
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    return image
