"""What the commands print. Users' names are shown as text, on any terminal."""

import io
import json
import math
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len
from rich.console import Console

from torchspecs._text import printable

if TYPE_CHECKING:
    from torchspecs.evaluation.scores import Evaluation
    from torchspecs.training.result import TrainResult

# What a command reports, as --json prints it.
Result = dict[str, Any]

_NAME_WIDTH = 18
_OUTCOMES = {"wins": "win", "draws": "draw", "losses": "loss"}


@contextmanager
def escaping() -> Iterator[None]:
    """Escape what the terminal cannot encode, and the control characters in warnings."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    plain = warnings.formatwarning
    warnings.formatwarning = _warning_text
    try:
        yield
    finally:
        warnings.formatwarning = plain


def _warning_text(message: Warning | str, *_where: object, **_more: object) -> str:
    """Without the line of source, which is not the user's."""
    return _lines(f"Warning: {message}\n")


def _lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def say(line: str) -> None:
    """Print one line."""
    print(printable(line))


def say_lines(text: str) -> None:
    """Print text that has lines of its own, such as a board."""
    print(_lines(text))


def complain(message: str, error: BaseException | None = None) -> None:
    """Print to standard error, with the notes on `error`, such as where a run is saved."""
    print(_lines("\n".join([message, *getattr(error, "__notes__", ())])), file=sys.stderr)


def console() -> Console:
    """A console that reads no markup in users' names."""
    return Console(markup=False, highlight=False, emoji=False)


def scores(source: "Evaluation | TrainResult") -> Result:
    """What an evaluation or a run scored, under the keys of the JSON result."""
    result: Result = {
        "mean_return": source.mean_return,
        "standard_error": source.standard_error,
        "win_rate": source.win_rate,
        "outcomes": source.outcomes,
        "by_seat": source.by_seat,
        "figures": source.figures,
        "return_by_group": source.by_group,
        "return_by_mission": source.by_mission,
        "mask_source": source.mask_source,
        "illegal_actions": source.illegal_actions,
        "episodes": source.episodes,
    }
    for key in ("win_rate", "outcomes", "by_seat", "return_by_mission"):
        if result[key] in (None, {}):
            del result[key]
    return result


def with_flat_figures(result: Result) -> Result:
    """The result with each figure at the top level too, unless its name is taken there."""
    figures = {name: value for name, value in result["figures"].items() if name not in result}
    return result | figures


def print_result(result: Result, *, as_json: bool) -> None:
    """Print `scores` and whatever was added to them: one per line, or as JSON."""
    if as_json:
        print_json(with_flat_figures(result))
        return
    shown = dict(result)
    shown["figures"] = dict(result["figures"])
    shown["figures"].pop("win_rate", None)
    if len(result["return_by_group"]) < 2:
        del shown["return_by_group"]
    if result["mask_source"] is None:  # Nothing could have counted as illegal.
        shown["mask_source"] = "no mask"
        del shown["illegal_actions"]
    by_seat = shown.pop("by_seat", {})
    outcomes = shown.pop("outcomes", None)
    for key, value in shown.items():
        print_entry(key, value)
    if outcomes:
        rows = [_seat_row(seat, record) for seat, record in by_seat.items()]
        print_table([["seat", "games", *_OUTCOMES], *rows, _seat_row("all", outcomes)])


def _seat_row(seat: str, record: Mapping[str, float]) -> list[str]:
    row = [seat, str(record["games"])]
    for outcome in _OUTCOMES.values():
        row.append(_share(record[f"{outcome}_rate"], record[f"{outcome}_error"]))
    return row


def _share(rate: float, error: float) -> str:
    """One game has no standard error."""
    return f"{rate:.1%}" if math.isnan(error) else f"{rate:.1%} +/- {error:.1%}"


def print_entry(key: str, value: object) -> None:
    """Print a value beside its key, or a dict below it."""
    name = key.replace("_", " ")
    if not isinstance(value, Mapping):
        say(f"{name:<{_NAME_WIDTH}} {number(value)}")
    elif value:
        say(name)
        for inner, each in value.items():
            say(f"  {_padded(printable(inner), _NAME_WIDTH - 2)} {number(each)}")


def number(value: object) -> str:
    """A float to three decimals, or to three digits if those would hide it; "-" for None."""
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    return f"{value:.3g}" if 0 < abs(value) < 0.01 or abs(value) >= 1e12 else f"{value:.3f}"


def print_json(result: Result) -> None:
    """Print one line of strict JSON, in which NaN and the infinities are null."""
    print(json.dumps(_finite(result)))


def _finite(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print names, then right-aligned columns. Rich's tables would cut numbers to fit a line."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        line = _padded(row[0], widths[0])
        for cell, width in zip(row[1:], widths[1:], strict=True):
            line += "  " + " " * (width - cell_len(cell)) + cell
        print(line.rstrip())


def _padded(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))
