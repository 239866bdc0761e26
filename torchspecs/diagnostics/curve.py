"""The learning curve, beside the share of actions that the masks allow."""

from collections.abc import Mapping, Sequence
from pathlib import Path


def plot_curve(history: Sequence[Mapping[str, float]], title: str, path: Path) -> None:
    """Draw the rows of a run's metrics."""
    # Matplotlib takes half a second to load, which only a finished run should pay.
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, PercentFormatter

    def series(name: str) -> tuple[list[float], list[float]]:
        rows = [row for row in history if name in row]
        return [row["frames"] for row in rows], [row[name] for row in rows]

    figure = Figure(figsize=(9, 3.4), dpi=110, layout="constrained")
    figure.suptitle(title, parse_math=False, usetex=False)
    returns, allowed = figure.subplots(1, 2)
    returns.plot(*series("train_return"), label="while training")
    returns.plot(*series("greedy_return"), "o--", markersize=4, label="greedy")
    returns.set_ylabel("return of an episode")
    returns.legend(frameon=False)
    allowed.plot(*series("allowed_share"), color="tab:green")
    allowed.set(ylabel="actions allowed", ylim=(0, 1.05))
    allowed.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (returns, allowed):
        axes.set_xlabel("frames")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.savefig(path)
