"""`metrics.csv`: one row per batch. Rows are appended, so a save does not slow as a run grows."""

import csv
import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from torchspecs._files import atomic_path
from torchspecs.errors import RunError

Row = dict[str, float]

_FIRST_COLUMNS = ("frames", "seconds", "train_return", "greedy_return", "allowed_share")
# A name that starts like a formula gets a leading ', which keeps it text in a spreadsheet.
_ESCAPED = tuple("'=+-@\t\r\n ")


class MetricsFile:
    """Keeps the file equal to a list of rows that only grows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._columns: dict[str, None] = {}
        self._written, self._size = 0, -1

    def write(self, rows: Sequence[Row]) -> None:
        """Append the new rows. A new column, or a change by another hand, rewrites the file."""
        new = rows[self._written :]
        columns = dict.fromkeys(chain(_FIRST_COLUMNS, self._columns, *new))
        try:
            if columns == self._columns and self._is_as_left():
                with self.path.open("a", newline="", encoding="utf-8") as table:
                    csv.DictWriter(table, columns).writerows(new)
                    table.flush()
                    os.fsync(table.fileno())
            else:
                self._rewrite(rows, list(columns))
            self._columns, self._written, self._size = columns, len(rows), self.path.stat().st_size
        except OSError as error:
            raise RunError(f"cannot write {str(self.path)!r}: {error.strerror}.") from error

    def _is_as_left(self) -> bool:
        return self.path.exists() and self.path.stat().st_size == self._size

    def _rewrite(self, rows: Sequence[Row], columns: list[str]) -> None:
        with (
            atomic_path(self.path, RunError) as scratch,
            scratch.open("w", newline="", encoding="utf-8", errors="backslashreplace") as table,
        ):
            csv.writer(table).writerow("'" * name.startswith(_ESCAPED) + name for name in columns)
            csv.DictWriter(table, columns).writerows(rows)

    def read(self, frames: int) -> list[Row]:
        """The rows up to a checkpoint's `frames`. Later ones, whole or torn, were never saved."""
        if not self.path.exists():
            return []
        rows: list[Row] = []
        try:
            with self.path.open(newline="", encoding="utf-8-sig") as table:
                lines = (cells for cells in csv.reader(table) if any(map(str.strip, cells)))
                names = [name.removeprefix("'") for name in next(lines, ())]
                for cells in lines:
                    row = {n: _number(c) for n, c in zip(names, cells, strict=False) if c.strip()}
                    rows += [row] if row["frames"] <= frames else []
                    if row["frames"] >= frames:
                        break
        except (OSError, ValueError, KeyError, csv.Error) as error:
            raise RunError(
                f"cannot read row {len(rows) + 1} of {self.path}: {error!r:.120}. Expected numbers"
                " between commas, as `train` wrote them. Restore the file, or move it away to go"
                " on without the earlier metrics."
            ) from error
        return rows


def _number(text: str) -> float:
    return int(text) if text.isdigit() else float(text)
