"""What a run has done so far, and how that is shown while it trains."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from rich import progress as bars
from rich.console import Console

from torchspecs._extras import require
from torchspecs._text import printable
from torchspecs.diagnostics.columns import figure_in

# One line of metrics.csv.
Row = dict[str, float]
Report = Callable[[Row], None]
_FIGURES_ON_THE_BAR = 2
_LONGEST_NAME = 16


@dataclass
class Progress:
    """The totals of a run, and one row of metrics per batch."""

    frames: int = 0
    seconds: float = 0.0
    illegal_actions: int = 0
    history: list[Row] = field(default_factory=list)


@contextmanager
def reporting(title: str, frames: int, *, bar: bool, tensorboard: Path | None) -> Iterator[Report]:
    """Yield a function that shows a row, on a progress bar and in TensorBoard as asked."""
    with ExitStack() as stack:
        outputs = []
        if tensorboard is not None:
            outputs.append(stack.enter_context(_tensorboard(tensorboard)))
        if bar:
            outputs.append(stack.enter_context(_progress_bar(title, frames)))

        def report(row: Row) -> None:
            for output in outputs:
                output(row)

        yield report


@contextmanager
def _tensorboard(folder: Path) -> Iterator[Report]:
    require("tensorboard", "tensorboard")
    from torchrl.record.loggers import TensorboardLogger

    logger = TensorboardLogger("tensorboard", log_dir=str(folder))

    def log(row: Row) -> None:
        for name in row.keys() - {"frames"}:
            logger.log_scalar(printable(name, "utf-8"), row[name], step=int(row["frames"]))

    try:
        yield log
    finally:
        logger.experiment.close()


@contextmanager
def _progress_bar(title: str, frames: int) -> Iterator[Report]:
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TextColumn("{task.completed:,.0f} frames"),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.fields[status]}", markup=False),
    )
    console = Console(stderr=True)
    bar = bars.Progress(*columns, console=console, auto_refresh=False)
    line = bar.add_task(printable(title, console.encoding), total=frames, status="")
    latest: Row = {}

    def show(row: Row) -> None:
        latest.update(row)
        status = printable(_status(latest), console.encoding)
        bar.update(line, completed=row["frames"], status=status, refresh=True)

    with bar:
        yield show


def _status(latest: Row) -> str:
    """The newest returns, and the env's first figures."""
    figures = [column for column in latest if figure_in(column)][:_FIGURES_ON_THE_BAR]
    words = {"train_return": "return", "greedy_return": "greedy"}
    words |= {column: column[:_LONGEST_NAME] for column in figures}
    return "  ".join(f"{word} {latest[name]:.2f}" for name, word in words.items() if name in latest)
