"""A run's files: its checkpoints, its metrics and its learning curve."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import filelock

from torchspecs._files import atomic_path, remove_scratch_files
from torchspecs.diagnostics.curve import plot_curve
from torchspecs.errors import RunError, SetupError
from torchspecs.storage.checkpoints import read_checkpoint
from torchspecs.storage.metrics import MetricsFile, Row


class RunFolder:
    """The paths of one run, from its folder or from one of its two checkpoints.

    Attributes:
        checkpoint: The one that `read` opens: `last`, unless `best` was asked for or named.
    """

    def __init__(self, path: str | os.PathLike[str], *, best: bool = False) -> None:
        if not isinstance(path, str | os.PathLike):
            raise SetupError(
                f'the run folder is {path!r:.60}; expected a path, such as "runs/mine". For what'
                " `train` returned, pass `result.out`."
            )
        path = Path(path).expanduser()
        is_file = path.name in ("checkpoint.pt", "best.pt") and not path.is_dir()
        self.path = path.parent if is_file else path
        self.last = self.path / "checkpoint.pt"
        self.best = self.path / "best.pt"
        self.checkpoint = self.best if best or path == self.best else self.last
        self.experience = self.path / "replay.pt"
        self.metrics = self.path / "metrics.csv"
        self.curve = self.path / "curve.png"
        self._files = self.last, self.best, self.experience, self.metrics, self.curve
        self._made: list[Path] = []

    def _make(self, *, exist_ok: bool) -> None:
        missing = [each for each in (self.path, *self.path.parents) if not each.exists()]
        self.path.mkdir(parents=True, exist_ok=exist_ok)
        self._made += missing

    @classmethod
    def unused(cls, name: str) -> "RunFolder":
        """A new folder, `runs/<name>-<number>`."""
        stem = re.sub(r"[^\w-]+", "-", name).strip("-")
        for number in count(1):
            folder = cls(Path("runs", f"{stem}-{number}"))
            with suppress(FileExistsError):
                folder._make(exist_ok=False)
                return folder
        raise AssertionError

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder and keep other runs out of it. A new one left empty is removed."""
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            self._make(exist_ok=True)
            with suppress(NotImplementedError):  # Some clusters' file systems have no locks.
                lock.acquire()
        except filelock.Timeout:
            raise RunError(
                f"another run is training in {self.path}. Wait for it, or choose another folder."
            ) from None
        except OSError as error:
            raise RunError(f"cannot write to {self.path}: {error}. Choose another.") from error
        try:
            for file in self._files:
                remove_scratch_files(file)
            yield
        finally:
            with suppress(OSError):
                Path(lock.lock_file).unlink()
            lock.release()
            with suppress(OSError):
                for folder in self._made:
                    folder.rmdir()

    def seeds(self) -> list[int]:
        """The seeds that have a run below this folder."""
        files = self.path.glob("seed-*/checkpoint.pt")
        names = (file.parent.name.removeprefix("seed-") for file in files)
        return sorted(int(name) for name in names if name.isdecimal())

    def refuse_to_overwrite(self) -> None:
        """Raise if the folder holds any of a run's files."""
        if any(file.exists() for file in self._files):
            raise RunError(
                f"{self.path} already holds a run. Continue it with --resume (resume=True), replace"
                " it with --overwrite (overwrite=True), or choose another folder."
            )

    def free_subfolder(self, frames: int) -> Path:
        """A name that is not yet taken, for what the run had at these frames."""
        names = (f"until-{frames}" + (f"-{number}" if number > 1 else "") for number in count(1))
        return next(self.path / name for name in names if not os.path.lexists(self.path / name))

    def copy_to(self, kept: Path, files: Iterable[Path]) -> None:
        """Copy those of `files` that exist."""
        for file in filter(Path.exists, files):
            with atomic_path(kept / file.name, RunError) as scratch:
                shutil.copyfile(file, scratch)

    def set_aside(self, kept: Path, files: Iterable[Path]) -> None:
        """Move `files` to `kept`, with a copy of the run as it stands."""
        self.copy_to(kept, [self.metrics, self.last])
        for file in files:
            try:
                file.rename(kept / file.name)
            except FileNotFoundError:
                continue
            except OSError as error:
                raise RunError(f"cannot move {file} to {kept}: {error.strerror}.") from error

    def draw(self, history: list[Row], title: str) -> None:
        """Store the learning curve."""
        with atomic_path(self.curve, RunError) as scratch:
            plot_curve(history, title, scratch)

    def read(self) -> dict[str, Any]:
        """The checkpoint's content, in the newest format."""
        if self.checkpoint.is_file():
            return read_checkpoint(self.checkpoint)
        if self.last.is_file():
            raise RunError(
                f"{self.path} has no best.pt: no evaluation of the run gave a finite return, or it"
                " is of format 1. Leave `best` out."
            )
        if seeds := self.seeds():
            first = self.path / f"seed-{seeds[0]}"
            raise RunError(f"{self.path} holds one run per seed. Give one, such as {first}.")
        raise RunError(
            f"there is no run in {self.path}: it has no checkpoint.pt. Give the folder that"
            " `train` wrote."
        )

    def history(self, content: dict[str, Any] | None = None) -> list[Row]:
        """The metrics up to the checkpoint, whose `content` may have been read already."""
        content = content or self.read()
        if "history" in content:
            return content["history"]
        return MetricsFile(self.metrics).read(content["progress"]["frames"])
