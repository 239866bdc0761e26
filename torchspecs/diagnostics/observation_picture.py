"""A picture of what an env's networks see."""

import os
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from tensordict import NestedKey, TensorDictBase
from torchrl.envs import EnvBase

from torchspecs.diagnostics.figures import save_figure
from torchspecs.networks.inputs import image_inputs, input_specs
from torchspecs.observations.image_layout import ImageLayout
from torchspecs.observations.selection import dotted
from torchspecs.spec.groups import Group
from torchspecs.torchrl.spec import tensor_spec_of

_MAX_FRAMES = 8
_MAX_ROWS = 16
_MAX_BARS = 200
_RANDOM_STEPS = 8
_INCHES = 2.0


def save_observation_picture(env: EnvBase, path: str | os.PathLike[str]) -> Path:
    """Reset `env`, take some random steps, and draw the inputs of each group's first agent."""
    return save_figure(lambda: draw_inputs(env, _after_random_steps(env)), path)


def _after_random_steps(env: EnvBase) -> TensorDictBase:
    state = env.reset()
    for _ in range(_RANDOM_STEPS):
        stepped, following = env.step_and_maybe_reset(env.rand_action(state.clone()))
        if stepped["next", "done"].flatten()[0]:
            break
        state = following
    return state


def draw_inputs(env: EnvBase, state: TensorDictBase) -> Figure:
    """A row for each input: an image's frames side by side, or a vector's values."""
    spec = tensor_spec_of(env)
    inputs = [
        (key, _first(state, key, group), image_inputs(spec, group).get(key))
        for group in spec.groups.values()
        for key in input_specs(spec, group, with_mission=True)
    ]
    shown = inputs[:_MAX_ROWS]
    frames = {key: _frames(value, layout) for key, value, layout in shown if layout}
    columns = max([2, *(min(len(some), _MAX_FRAMES) for some in frames.values())])
    figure = Figure((_INCHES * columns + 1, (_INCHES + 0.5) * len(shown)), layout="constrained")
    rows = figure.subfigures(len(shown), squeeze=False)[:, 0]
    for row, (key, value, _) in zip(rows, shown, strict=True):
        title = f"{dotted(key):.60}  {tuple(value.shape)} {str(value.dtype).removeprefix('torch.')}"
        row.suptitle(title, parse_math=False)
        if key in frames:
            _draw_frames(row, frames[key])
        else:
            _draw_vector(row.subplots(), value.flatten().float())
    if len(inputs) > len(shown):
        figure.supxlabel(f"and {len(inputs) - len(shown)} more inputs")
    return figure


def _first(state: TensorDictBase, key: NestedKey, group: Group) -> torch.Tensor:
    return state.get(key)[(0,) * len(group.leading_shape(state))].detach().cpu()


def _frames(image: torch.Tensor, layout: ImageLayout) -> torch.Tensor:
    """`[n, H, W, 3]` from 0 to 1. Channels that are no colours count as gray frames."""
    planes = (layout.planes(image).float() - layout.low) / (layout.high - layout.low)
    frames = planes.reshape(-1, 3 if layout.colours == 3 else 1, layout.height, layout.width)
    return frames.expand(-1, 3, -1, -1).movedim(1, -1).clamp(0, 1)


def _draw_frames(row: SubFigure, frames: torch.Tensor) -> None:
    numbers = range(len(frames))[-_MAX_FRAMES:]
    for axes, number in zip(row.subplots(1, len(numbers), squeeze=False)[0], numbers, strict=True):
        axes.imshow(frames[number].numpy(), interpolation="nearest")
        axes.set(xticks=[], yticks=[])
        if len(frames) > 1:
            axes.set_xlabel(f"frame {number + 1} of {len(frames)}")


def _draw_vector(axes: Axes, values: torch.Tensor) -> None:
    if len(values) <= _MAX_BARS:
        axes.bar(range(len(values)), values.numpy())
    else:
        axes.plot(values.numpy(), linewidth=0.5)
    axes.axhline(0, color="black", linewidth=0.5)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.set(xlabel="entry", ylabel="value")
