"""The panels of the mask plot: one for a discrete branch, and one for a continuous dimension."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap
from matplotlib.ticker import FuncFormatter, MaxNLocator

from torchspecs.spec.branches import real_ends

CELLS = {"forbidden": "#4a5160", "allowed": "#bfe3c9", "not acting": "#ffffff"}
TAKEN = "#0b4fd0"
ILLEGAL = "#ff3b30"
# Above this many actions or steps, a panel leaves out those in which nothing happens.
_MAX_IN_FULL = 40
# As shares of a panel's range: the room beyond its values, and a band that allows one value.
_MARGIN = 0.12
_THINNEST_BAND = 0.02


@dataclass
class Panel(ABC):
    """One part of one agent's action. `taken` and `acting` are `[steps]`."""

    title: str
    allowed: np.ndarray
    taken: np.ndarray
    acting: np.ndarray

    def inches(self) -> float:
        """The height that it would like."""
        return 1.3

    @abstractmethod
    def draw(self, axes: Axes) -> str:
        """Draw it, and return a note for the title."""


class BranchPanel(Panel):
    """A discrete branch. `allowed` is `[steps, n]`."""

    def inches(self) -> float:
        return max(0.16 * len(self._actions_shown()), 0.7)

    def _actions_shown(self) -> np.ndarray:
        actions = np.arange(self.allowed.shape[1])
        used = self.allowed[self.acting].any(0) | np.isin(actions, self.taken[self.acting])
        return actions if len(actions) <= _MAX_IN_FULL or not used.any() else actions[used]

    def draw(self, axes: Axes) -> str:
        actions = self._actions_shown()
        steps, size = self.allowed.shape
        cells = np.where(self.acting, self.allowed[:, actions].T, 2).astype(np.uint8)
        colours = ListedColormap(list(CELLS.values()))
        # Blending colours, where cells outnumber pixels, keeps a lone allowed action in sight.
        blend = "nearest" if len(actions) <= 250 and steps <= 400 else "hanning"
        axes.imshow(colours(cells, bytes=True), aspect="auto", origin="lower", interpolation=blend)
        taken = self.taken
        legal = (taken >= 0) & (taken < size) & self.allowed[range(steps), taken.clip(0, size - 1)]
        _mark(axes, np.searchsorted(actions, taken).clip(max=len(actions) - 1), legal, self.acting)
        axes.set(ylim=(-0.5, len(actions) - 0.5), ylabel="action")
        _number(axes.yaxis, actions)
        if len(actions) == size:
            return ""
        return f"the {len(actions)} of {size} actions ever allowed or taken"


class BoundsPanel(Panel):
    """A continuous dimension. `allowed` is `[steps, 2]`: the low and the high bound."""

    def draw(self, axes: Axes) -> str:
        low, high = self.allowed.T
        taken = self.taken
        acting = self.acting
        has_low, has_high = real_ends(low, high)
        shown = np.concatenate([low[has_low & acting], high[has_high & acting], taken[acting]])
        bottom, top = _range_of(shown[np.isfinite(shown)])
        edges = np.arange(len(taken) + 1) - 0.5
        axes.set_facecolor(CELLS["forbidden"])
        # An open side runs off the panel. A waiting agent's column is filled with another colour.
        lower = np.where(has_low, low, bottom)
        upper = np.where(has_high, high, top)
        spare = np.maximum(_THINNEST_BAND * (top - bottom) - (upper - lower), 0) / 2
        lower = lower - spare
        upper = upper + spare
        for kind, start, end in (
            ("allowed", np.where(acting, lower, bottom), np.where(acting, upper, bottom)),
            ("not acting", np.full(len(taken), bottom), np.where(acting, bottom, top)),
        ):
            axes.stairs(end, edges, baseline=start, fill=True, color=CELLS[kind], linewidth=0)
        # A mark at the edge stands for an infinite action, and one in the middle for a NaN.
        heights = np.nan_to_num(taken, nan=(bottom + top) / 2).clip(bottom, top)
        _mark(axes, heights, (taken >= low) & (taken <= high), acting)
        axes.set(ylim=(bottom, top), ylabel="value")
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        sides = {"lower": has_low, "upper": has_high}
        missing = [side for side, has in sides.items() if acting.any() and not has[acting].any()]
        return f"no {' or '.join(missing)} bound" if missing else ""


def draw_panel(axes: Axes, panel: Panel) -> None:
    """Draw a panel, with its title and its steps."""
    times = np.arange(len(panel.acting))
    # In a long game, the other agents' turns would turn its panel into stripes.
    skips = len(times) > _MAX_IN_FULL and 0 < panel.acting.sum() < len(times)
    if skips:
        times = times[panel.acting]
        own = (values[times] for values in (panel.allowed, panel.taken, panel.acting))
        panel = type(panel)(panel.title, *own)
    note = panel.draw(axes)
    axes.set_xlim(-0.5, len(times) - 0.5)
    _number(axes.xaxis, times)
    title = ", ".join(filter(None, [panel.title, "on its own turns" if skips else "", note]))
    axes.set_title(title, loc="left", fontsize=10, parse_math=False, usetex=False)


def _range_of(values: np.ndarray) -> tuple[float, float]:
    least, most = (values.min(), values.max()) if len(values) else (0.0, 0.0)
    margin = _MARGIN * (most - least) or max(abs(most), 1) / 2
    return float(least - margin), float(most + margin)


def _mark(axes: Axes, heights: np.ndarray, legal: np.ndarray, acting: np.ndarray) -> None:
    good = np.flatnonzero(acting & legal)
    bad = np.flatnonzero(acting & ~legal)
    area = float(np.clip(1500 / len(acting), 5, 30))
    axes.scatter(good, heights[good], area, TAKEN, edgecolors="white", linewidths=0.4)
    axes.scatter(bad, heights[bad], max(2 * area, 30), ILLEGAL, marker="X", linewidths=0)


def _number(axis: Axis, numbers: np.ndarray) -> None:
    """Label cells with the steps or actions that they stand for."""
    labels = dict(enumerate(map(str, numbers)))
    axis.set_major_locator(MaxNLocator(9, integer=True, min_n_ticks=1))
    axis.set_major_formatter(FuncFormatter(lambda cell, _: labels.get(round(cell), "")))
