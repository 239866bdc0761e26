"""Replays a stored run: for figures, an animation or a plot."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from torchspecs._files import atomic_path
from torchspecs.actions.groups import groups_of
from torchspecs.diagnostics.mask_plot import plot_masks
from torchspecs.errors import RunError, SetupError
from torchspecs.missions.scenarios import Scenario, read_scenarios
from torchspecs.training.evaluation import Evaluation, evaluate
from torchspecs.training.runs.folder import RunFolder
from torchspecs.training.runs.loading import check_fit, load, recipe_of, require_code

_MAX_FRAMES, _MAX_SIDE = 500, 480
_SECONDS_PER_FRAME = 0.05, 0.4  # A long episode plays fast, a short one slowly.
Policy = Callable[[TensorDictBase], TensorDictBase]


class Playback:
    """A run with its own task, or with `task`; `changes` replace options such as `missions`."""

    def __init__(self, run: str | os.PathLike[str], task: str | None, **changes: Any) -> None:
        content = RunFolder(run).read()
        require_code(content, net=None, mask_hook=None)
        self._content, self._other_missions = content, changes.get("missions") is not None
        self._run, self._recipe = run, recipe_of(content, task, None, None, changes)

    @contextmanager
    def _playing(self, num_envs: int, seed: int, **kwargs: Any) -> Iterator[tuple[EnvBase, Policy]]:
        env = self._recipe.build(num_envs, seed, **kwargs)
        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed)
                yield env, self._policy(env)
        finally:
            env.close(raise_if_closed=False)

    def _policy(self, env: EnvBase) -> Policy:
        if not self._other_missions:
            return load(self._run, env=env)
        check_fit(self._content, env)
        return _with_trained_numbers(load(self._run), env, self._content["options"].get("missions"))

    def evaluate(self, episodes: int, seed: int) -> Evaluation:
        """The figures of the greedy policy."""
        task = self._recipe.task
        with self._playing(min(episodes, self._recipe.options.num_envs), seed) as (env, policy):
            return evaluate(env, policy, episodes, figures=task.figures if task else None)

    def save_mask_plot(self, path: Path, seed: int) -> Path:
        """Plot which actions were allowed and taken in one episode."""
        steps: list[TensorDictBase] = []
        with self._playing(1, seed) as (env, policy):
            evaluate(env, policy, 1, on_step=lambda step: steps.append(step.clone()))
            return plot_masks(env, torch.stack(steps, dim=len(env.batch_size)), path)

    def save_gif(self, path: Path, seed: int) -> Path:
        """Animate one episode, or its first 500 steps."""
        task = self._recipe.task
        frames: list[Image.Image] = []
        with self._playing(1, seed, **(task.render_kwargs if task else {})) as (env, policy):

            def capture(_: object = None) -> None:
                if len(frames) < _MAX_FRAMES:
                    frames.append(_picture(getattr(env, "render", lambda: None)))

            def act(td: TensorDictBase) -> Any:
                if not frames:
                    capture()
                return policy(td)

            evaluate(env, act, 1, on_step=capture)
        duration = 1000 * float(np.clip(6 / len(frames), *_SECONDS_PER_FRAME))
        with atomic_path(path) as scratch:
            first, *rest = frames
            first.save(scratch, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)
        return path


def _picture(render: Callable[[], Any]) -> Image.Image:
    advice = "An animation needs an env that renders RGB arrays, with a display if it asks for one."
    try:
        frame = render()
    except Exception as error:  # Each simulator has its own error for a missing display.
        raise SetupError(f"the env cannot render: {error}. {advice}") from error
    if not isinstance(frame, np.ndarray) or frame.ndim != 3:
        raise SetupError(f"the env's render() gave no picture. {advice}")
    image = Image.fromarray(frame.astype(np.uint8))
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    return image


def _with_trained_numbers(policy: Policy, env: Any, trained: Mapping[str, Any] | None) -> Policy:
    """`policy`, shown each of `env`'s missions under the number that its name had in training."""
    if not trained:
        return policy
    before = read_scenarios(trained.get("missions"), trained.get("scenarios"))
    width = max(len(scenario.missions) for scenario in env.scenarios)
    table = torch.zeros(len(env.scenarios), width, 2, dtype=torch.int64, device=env.device)
    for index, scenario in enumerate(env.scenarios):
        table[index, : len(scenario.missions)] = torch.tensor(_numbers(scenario, index, before))
    keys = [(group.key("scenario"), group.key("mission")) for group in groups_of(env).values()]

    def play(td: TensorDictBase) -> TensorDictBase:
        seen = td.copy()
        for scenario, mission in keys:
            numbers = table[td.get(scenario, 0), td.get(mission)]
            seen.set(scenario, numbers[..., 0]).set(mission, numbers[..., 1])
        return td.update(policy(seen).exclude(*(key for pair in keys for key in pair)))

    return play


def _numbers(scenario: Scenario, index: int, before: tuple[Scenario, ...]) -> list[tuple[int, int]]:
    """The trained `(scenario, mission)` numbers. An unknown name keeps its position."""
    names = [known.name for known in before]
    number = names.index(scenario.name) if scenario.name in names else min(index, len(names) - 1)
    known = {name: i for i, name in enumerate(before[number].missions)}
    if new := {name: i for i, name in enumerate(scenario.missions) if name not in known}:
        problem = (
            f"the policy takes a mission's number as an input, and was trained on"
            f" {list(known)!r:.200}, not on {list(new)!r:.200}."
        )
        if max(new.values()) >= len(known):
            raise RunError(f"{problem} Give at most {len(known)} missions, or train on these.")
        warnings.warn(f"{problem} Those are numbered by position in the file.", stacklevel=2)
    return [(number, (known | new)[name]) for name in scenario.missions]
