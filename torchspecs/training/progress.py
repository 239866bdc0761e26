"""What a run has done so far, and how that is shown while it trains."""

import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from rich import progress as bars
from rich.console import Console
from tensordict import TensorDictBase

from torchspecs._extras import require
from torchspecs._text import printable
from torchspecs.diagnostics.columns import figure_in
from torchspecs.evaluation.constraint_figures import allowed_share, illegal_actions
from torchspecs.evaluation.episodes import EpisodeSums, missions_where
from torchspecs.evaluation.scores import mean, means_by_mission, mission_columns
from torchspecs.missions.numbering import Numbering
from torchspecs.spec.groups import Group

Row = dict[str, float]
_FIGURES_ON_THE_BAR, _LONGEST_NAME = 2, 16


@dataclass
class Progress:
    """The totals of a run, and one row of metrics per batch."""

    frames: int = 0
    seconds: float = 0.0
    illegal_actions: int = 0
    history: list[Row] = field(default_factory=list)


class BatchFigures:
    """Reads returns and mask figures from consecutive `[envs, time]` batches.

    With a `numbering`, it reads the returns by mission too.
    """

    def __init__(self, groups: Iterable[Group], numbering: Numbering | None = None) -> None:
        self._sums = {group: EpisodeSums(group) for group in groups}
        self._numbering = numbering

    def read(self, batch: TensorDictBase) -> tuple[Row, int]:
        """The batch's metrics, and its number of illegal actions."""
        returns: dict[str, list[float]] = {}
        by_mission: list[tuple[tuple[int, ...], float]] = []
        for group, sums in self._sums.items():
            values, ended = sums.returns(batch)
            returns[group.name or "agent"] = values
            if self._numbering and ended is not None:
                by_mission += zip(missions_where(group, batch, ended), values, strict=True)
        row: Row = {}
        shares = (allowed_share(group, batch) for group in self._sums)
        if known := [share for share in shares if share is not None]:
            row["allowed_share"] = statistics.fmean(known)
        if everyone := [value for values in returns.values() for value in values]:
            row["train_return"] = mean(everyone)
        if len(returns) > 1:
            row |= {f"train_return/{name}": mean(some) for name, some in returns.items() if some}
        if self._numbering:
            row |= mission_columns("train_return", means_by_mission(self._numbering, by_mission))
        return row, sum(illegal_actions(group, batch) for group in self._sums)


@contextmanager
def reporting(
    title: str, frames: int, *, bar: bool, tensorboard: Path | None
) -> Iterator[Callable[[Row], None]]:
    """Yield a function that shows a row on a progress bar and, if asked, in TensorBoard."""
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TextColumn("{task.completed:,.0f} frames"),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.fields[status]}", markup=False),
    )
    console = Console(stderr=True)
    shown = bars.Progress(*columns, console=console, disable=not bar, auto_refresh=False)
    line = shown.add_task(printable(title, console.encoding), total=frames, status="")
    latest: Row = {}
    with ExitStack() as stack:
        logger = None
        if tensorboard is not None:
            require("tensorboard", "tensorboard")
            from torchrl.record.loggers import TensorboardLogger

            logger = TensorboardLogger("tensorboard", log_dir=str(tensorboard))
            stack.callback(logger.experiment.close)
        if bar:
            stack.enter_context(shown)

        def report(row: Row) -> None:
            latest.update(row)
            status = printable(_status(latest), console.encoding) if bar else ""
            shown.update(line, completed=row["frames"], status=status, refresh=bar)
            for name in row.keys() - {"frames"} if logger else ():
                tag = printable(name, "utf-8")
                logger.log_scalar(tag, row[name], step=int(row["frames"]))  # type: ignore[union-attr]

        yield report


def _status(latest: Row) -> str:
    """The newest returns, and the env's first figures."""
    figures = [column for column in latest if figure_in(column)][:_FIGURES_ON_THE_BAR]
    words = {"train_return": "return", "greedy_return": "greedy"}
    words |= {column: column[:_LONGEST_NAME] for column in figures}
    return "  ".join(f"{word} {latest[name]:.2f}" for name, word in words.items() if name in latest)
