"""A run's files: the checkpoint, the metrics and the learning curve."""

import csv
import os
import pickle
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

import torch

from torchspecs._files import atomic_path
from torchspecs.diagnostics.curve import plot_curve
from torchspecs.errors import RunError
from torchspecs.training.algorithms.registry import ALGORITHMS

FORMAT, VERSION = "torchspecs-run", 1
_FIRST_COLUMNS = ("frames", "seconds", "train_return", "greedy_return", "allowed_share")
_FIELDS = {"task", "options", "needs", "specs", "policy", "learner", "progress"}


class RunFolder:
    """Reads and writes one run. Every file is replaced atomically."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = Path(path).expanduser()
        self.path = path.parent if path.name == "checkpoint.pt" else path
        self.checkpoint = self.path / "checkpoint.pt"
        self.metrics = self.path / "metrics.csv"
        self.curve = self.path / "curve.png"

    @classmethod
    def unused(cls, name: str) -> "RunFolder":
        """A new folder, `runs/<name>-<number>`."""
        stem = re.sub(r"[^\w-]+", "-", name).strip("-")
        for number in count(1):
            folder = cls(Path("runs", f"{stem}-{number}"))
            with suppress(FileExistsError):
                folder.path.mkdir(parents=True)
                return folder
        raise AssertionError

    @contextmanager
    def created(self) -> Iterator[None]:
        """Make the folder before any time is spent, and remove it if a failure leaves it empty."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise RunError(f"cannot write to {self.path}: {error}. Choose another.") from error
        try:
            yield
        except BaseException:
            with suppress(OSError):
                self.path.rmdir()
            raise

    def refuse_to_overwrite(self) -> None:
        """Raise if the folder holds any of a run's files."""
        if any(file.exists() for file in (self.checkpoint, self.metrics, self.curve)):
            raise RunError(
                f"{self.path} already holds a run. Continue it with --resume (resume=True), replace"
                " it with --overwrite (overwrite=True), or choose another folder."
            )

    def write(self, content: dict[str, Any]) -> None:
        """Store a checkpoint, and the metrics that it holds, with a column for every figure."""
        history = content["progress"]["history"]
        with atomic_path(self.checkpoint, RunError) as scratch, scratch.open("wb") as file:
            torch.save({"format": FORMAT, "version": VERSION, **content}, file)
        with atomic_path(self.metrics, RunError) as scratch, scratch.open("w", newline="") as table:
            writer = csv.DictWriter(table, list(dict.fromkeys(chain(_FIRST_COLUMNS, *history))))
            writer.writeheader()
            writer.writerows(history)

    def draw(self, history: list[dict[str, float]], title: str) -> None:
        """Store the learning curve."""
        with atomic_path(self.curve, RunError) as scratch:
            plot_curve(history, title, scratch)

    def read(self) -> dict[str, Any]:
        """The checkpoint's content. Nothing in the file is executed."""
        if not self.checkpoint.is_file():
            raise RunError(
                f"there is no run in {self.path}: it has no checkpoint.pt. Give the folder that"
                " `train` wrote."
            )
        not_a_checkpoint = RunError(
            f"{self.checkpoint} is not a torchspecs checkpoint. Give the folder that `train` wrote."
        )
        try:
            # torch reads the archive without its checksums, so damage would pass as weights.
            with zipfile.ZipFile(self.checkpoint) as archive:
                if archive.testzip():
                    raise zipfile.BadZipFile
            content = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
        except zipfile.BadZipFile as error:
            raise RunError(
                f"{self.checkpoint} is truncated or damaged, or is not a torchspecs checkpoint."
                " Copy it again from where it was trained."
            ) from error
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise not_a_checkpoint from error
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise not_a_checkpoint
        if content.get("version") != VERSION:
            raise RunError(
                f"{self.checkpoint} has format version {content.get('version')!r}, newer than the"
                f" {VERSION} that this torchspecs reads. Upgrade torchspecs."
            )
        if missing := _FIELDS - set(content):
            raise RunError(f"{self.checkpoint} is damaged: it lacks {sorted(missing)}.")
        # The first release had one algorithm, and did not record it.
        if (algorithm := str(content["options"].setdefault("algorithm", "ppo"))) not in ALGORITHMS:
            raise RunError(
                f"{self.checkpoint} was trained with the algorithm {algorithm!r:.40}, and this"
                f" torchspecs has only {list(ALGORITHMS)}. Upgrade torchspecs."
            )
        return content
