"""The learning curve, beside the share of actions that the masks allow and the env's figures."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchspecs._text import printable
from torchspecs.diagnostics.columns import GREEDY, MISSION, column_of, figure_in

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

History = Sequence[Mapping[str, float]]
MAX_FIGURE_PANELS = 10
_MAX_GROUPS = 6
_MAX_MISSIONS = 10
_LONGEST_LABEL = 36
_BY_MISSION = f"train_return/{MISSION}"
# A user's text is never a formula.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def plot_curve(history: History, title: str, path: Path) -> None:
    """Draw the rows of a run's metrics."""
    curve_figure(history, title).savefig(path)


def curve_figure(history: History, title: str) -> "Figure":
    """A panel for the returns, the masks, a few missions, and each of the first figures."""
    # Matplotlib takes half a second to load, which only a finished run should pay.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, PercentFormatter

    columns = list(dict.fromkeys(name for row in history for name in row))
    figures = _figures(columns)[:MAX_FIGURE_PANELS]
    missions = [column for column in columns if column.startswith(_BY_MISSION)]
    missions = missions if len(missions) <= _MAX_MISSIONS else []
    count = 2 + bool(missions) + len(figures)
    across = 2 if count in (2, 4) else 3
    down = math.ceil(count / across)
    figure = Figure(figsize=(4.5 * across, 0.4 + 3 * down), dpi=110, layout="constrained")
    figure.suptitle(drawable(title, 100), **PLAIN_TEXT)
    returns, allowed, *others = (figure.add_subplot(down, across, n + 1) for n in range(count))
    _draw_returns(returns, history, columns)
    allowed.plot(*_series(history, "allowed_share"), color="tab:green")
    allowed.set(ylabel="actions allowed", ylim=(0, 1.05))
    allowed.yaxis.set_major_formatter(PercentFormatter(1))
    if missions:
        _draw_missions(others.pop(0), history, missions)
    for axes, name in zip(others, figures, strict=True):
        _draw_pair(axes, history, column_of(name), GREEDY + name, ("C0", "C1"))
        axes.set_ylabel(drawable(name), **PLAIN_TEXT)
    for axes in figure.axes:
        axes.set_xlabel("frames")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure


def drawable(text: str, longest: int = _LONGEST_LABEL) -> str:
    """A user's text, shortened, with escapes for the characters that Matplotlib's fonts lack."""
    from matplotlib import font_manager, rcParams

    families = (font_manager.FontProperties(family=[name]) for name in rcParams["font.family"])
    fonts = [font_manager.get_font(font_manager.findfont(family)) for family in families]
    shown = "".join(
        c if any(font.get_char_index(ord(c)) for font in fonts) else printable(c, "ascii")
        for c in printable(text, "utf-8")
    )
    return shown if len(shown) <= longest else f"{shown[: longest - 3]}..."


def _figures(columns: list[str]) -> list[str]:
    names = (c.removeprefix(GREEDY) if c.startswith(GREEDY) else figure_in(c) for c in columns)
    return list(dict.fromkeys(filter(None, names)))


def _series(history: History, column: str) -> tuple[list[float], list[float]]:
    rows = [row for row in history if column in row]
    return [row["frames"] for row in rows], [row[column] for row in rows]


def _draw_pair(
    axes: "Axes",
    history: History,
    training: str,
    greedy: str,
    colors: tuple[str, str],
    name: str = "",
) -> None:
    frames, values = _series(history, training)
    marker = "." if len(frames) == 1 else ""  # A line needs two points.
    labels = [f"{word}, {name}" if name else word for word in ("while training", "greedy")]
    axes.plot(frames, values, marker=marker, color=colors[0], label=labels[0])
    axes.plot(*_series(history, greedy), "o--", markersize=4, color=colors[1], label=labels[1])


def _draw_returns(axes: "Axes", history: History, columns: list[str]) -> None:
    """With several groups, one colour each: a mean over predators and prey says little."""
    parts = (column.partition("/") for column in columns)
    names = dict.fromkeys(g for kind, _, g in parts if kind in ("train_return", "greedy_return"))
    groups = [name for name in names if name and not name.startswith(MISSION)]
    for index, group in enumerate(groups[:_MAX_GROUPS]):
        pair = f"train_return/{group}", f"greedy_return/{group}"
        _draw_pair(axes, history, *pair, (f"C{index}",) * 2, drawable(group))
    if not groups:
        _draw_pair(axes, history, "train_return", "greedy_return", ("C0", "C1"))
    axes.set_ylabel("return of an episode")
    for text in axes.legend(frameon=False, fontsize="small" if groups else None).get_texts():
        text.set(**PLAIN_TEXT)


def _draw_missions(axes: "Axes", history: History, columns: list[str]) -> None:
    """A line breaks off where its mission was not played."""
    frames = [row["frames"] for row in history]
    lines = [
        axes.plot(frames, [row.get(column, math.nan) for row in history], ".-", markersize=3)[0]
        for column in columns
    ]
    axes.set_ylabel("return while training, by mission")
    names = [drawable(column.removeprefix(_BY_MISSION)) for column in columns]
    for text in axes.legend(lines, names, fontsize="small").get_texts():
        text.set(**PLAIN_TEXT)
