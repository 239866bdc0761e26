"""The mean curves of groups of runs, beside each run's final value."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from torchspecs.diagnostics.curve import PLAIN_TEXT, drawable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Band(NamedTuple):
    """A mean curve and its standard deviation. After `first_end`, some of its runs had ended."""

    frames: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    first_end: float


Groups = Mapping[str, tuple[Band, Sequence[float]]]


def plot_comparison(groups: Groups, metric: str, path: str | os.PathLike[str]) -> Path:
    """Draw each named group's band and final values."""
    from torchspecs.diagnostics.figures import save_figure  # Matplotlib is slow to load.

    return save_figure(partial(_figure, groups, drawable(metric)), path)


def _figure(groups: Groups, metric: str) -> "Figure":
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator

    labels = [fill(drawable(name, 100), 34) for name in groups]
    lines = max((label.count("\n") + 1 for label in labels), default=1)
    height = min(max(4.2, 1.2 + len(labels) * (0.08 + 0.17 * lines)), 100)
    figure = Figure(figsize=(11, height), layout="constrained")
    curves, finals = figure.subplots(1, 2, width_ratios=(3, 1))
    many = colormaps["turbo"](np.linspace(0.05, 0.95, len(groups)))
    colours = [f"C{index}" for index in range(len(groups))] if len(groups) <= 10 else many
    for row, ((band, values), colour) in enumerate(zip(groups.values(), colours, strict=True)):
        _draw_band(curves, band, colour)
        finals.plot(values, [row] * len(values), "o", color=colour, alpha=0.55)
        finals.plot(np.mean(values), row, "|", color=colour, markersize=16, markeredgewidth=2.5)
    ended = any(band.first_end < band.frames[-1] for band, _ in groups.values())
    note = "; dashed: an ended run keeps its last value" if ended else ""
    curves.set_title(f"mean ± standard deviation over seeds{note}", fontsize=10, loc="left")
    curves.set_xlabel("frames")
    curves.set_ylabel(metric, **PLAIN_TEXT)
    curves.xaxis.set_major_formatter(EngFormatter(sep=""))
    finals.set_title("final value of each seed", fontsize=10, loc="left")
    finals.set_yticks(range(len(labels)), labels, **PLAIN_TEXT)
    finals.set_ylim(max(len(labels), 1) - 0.5, -0.5)
    finals.xaxis.set_major_locator(MaxNLocator(4))
    finals.margins(x=0.1)
    finals.yaxis.tick_right()
    finals.tick_params(axis="y", length=0)
    for label, colour in zip(finals.get_yticklabels(), colours, strict=True):
        label.set_color(colour)
    for axes in (curves, finals):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure


def _draw_band(axes: "Axes", band: Band, colour: object) -> None:
    frames, mean, deviation, first_end = band
    if len(frames) == 1:
        axes.errorbar(frames, mean, deviation, fmt="o", color=colour, capsize=3)
        return
    axes.fill_between(frames, mean - deviation, mean + deviation, color=colour, alpha=0.18, lw=0)
    axes.plot(frames[frames <= first_end], mean[frames <= first_end], color=colour)
    axes.plot(frames[frames >= first_end], mean[frames >= first_end], "--", color=colour)
