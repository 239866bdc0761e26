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
from torchspecs.actions.groups import Group
from torchspecs.training.episodes import EpisodeSums, mask_figures

Row = dict[str, float]


@dataclass
class Progress:
    """The totals of a run, and one row of metrics per batch."""

    frames: int = 0
    seconds: float = 0.0
    illegal_actions: int = 0
    history: list[Row] = field(default_factory=list)


class BatchFigures:
    """Reads returns and mask figures from consecutive `[envs, time]` batches."""

    def __init__(self, groups: Iterable[Group]) -> None:
        self._sums = {group: EpisodeSums(group) for group in groups}

    def read(self, batch: TensorDictBase) -> tuple[Row, int]:
        """The batch's metrics, and its number of illegal actions."""
        returns: list[float] = []
        for sums in self._sums.values():
            ended, totals = sums.add(batch, {})
            returns += totals["return"][ended].tolist()
        illegal, shares = zip(*(mask_figures(group, batch) for group in self._sums), strict=True)
        row = {"allowed_share": statistics.fmean(shares)}
        if returns:
            row["train_return"] = statistics.fmean(returns)
        return row, sum(illegal)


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
        bars.TextColumn("{task.fields[status]}"),
    )
    console = Console(stderr=True)
    shown = bars.Progress(*columns, console=console, disable=not bar, auto_refresh=False)
    line = shown.add_task(title, total=frames, status="")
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
            names = {"train_return": "return", "greedy_return": "greedy"}
            status = "  ".join(f"{w} {latest[n]:.2f}" for n, w in names.items() if n in latest)
            shown.update(line, completed=row["frames"], status=status, refresh=bar)
            for name in row.keys() - {"frames"} if logger else ():
                logger.log_scalar(name, row[name], step=int(row["frames"]))  # type: ignore[union-attr]

        yield report
