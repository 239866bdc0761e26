"""Saves a run as it trains, and restores one that is resumed."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from torchspecs._compat.python import warn_caller
from torchspecs.algorithms.base import Algorithm
from torchspecs.errors import RunError
from torchspecs.games.opponents.pool import Pool
from torchspecs.storage.checkpoints import read_archive, write_archive
from torchspecs.storage.code_records import edited_parts
from torchspecs.storage.folder import RunFolder
from torchspecs.storage.metrics import MetricsFile
from torchspecs.storage.weights import critic_weights, load_critics, load_weights
from torchspecs.training.config import changes_of_the_problem
from torchspecs.training.curriculum import Curriculum
from torchspecs.training.progress import Progress

_SECONDS_BETWEEN_SAVES = 5.0
# For large networks and slow disks: the least time that passes per second of saving.
_TIME_PER_SAVING = 20


class Saver:
    """`header` holds the checkpoint's entries that never change.

    Nothing is written before the first update, so a faulty set-up cannot overwrite a run.

    Attributes:
        curriculum: The mission weights that the checkpoint keeps.
        met_target: Whether the run has ended at its `target_return`.
    """

    def __init__(
        self, folder: RunFolder, header: dict[str, Any], algorithm: Algorithm, pool: Pool | None
    ) -> None:
        self.folder = folder
        self.progress = Progress()
        self.curriculum = Curriculum()
        self.met_target = False
        self._header = header
        self._algorithm = algorithm
        self._pool = pool
        self._stored_pool: dict[str, Any] | None = None
        self._metrics = MetricsFile(folder.metrics)
        self._metrics_error: RunError | None = None
        # The files that a resumed run cannot go on with, and why.
        self._outdated: dict[Path, str] = {}
        self._resumed_at = 0
        # Where a resumed run keeps the files that it would replace.
        self._kept = folder.path
        self._inherits_best = False
        self._owns_the_files = False
        self._has_best = False
        self._next_save = -math.inf

    def restore(self, content: dict[str, Any]) -> None:
        """Continue from a checkpoint."""
        folder = self.folder
        algorithm = self._algorithm
        load_weights(algorithm.policy, content["policy"])
        load_critics(algorithm.policy, content["critics"])
        load_weights(algorithm, content["learner"])
        self._stored_pool = content["pool"]  # It outlasts a spell with another opponent.
        if self._pool and self._stored_pool:
            self._pool.load_state_dict(self._stored_pool)
        self.progress = Progress(**content["progress"], history=folder.history(content))
        self._resumed_at = self.progress.frames
        self._kept = folder.free_subfolder(self._resumed_at)
        self._owns_the_files = True
        if content["options"].get("missions") == self._header["options"]["missions"]:
            self.curriculum.restore(content["mission_weights"], self._header["specs"])
        algorithm.resume_at(min(self.progress.frames / algorithm.options.frames, 1))
        self._has_best = bool(self._optional(folder.best, "eval_env"))
        self._inherits_best = self._has_best
        self._restore_experience()

    def _restore_experience(self) -> None:
        path = self.folder.experience
        content = self._optional(path)
        if edited := edited_parts(content.get("code", {}), self._header["code"]):
            self._outdated[path] = f"{path.name} was written with another {' and '.join(edited)}"
        elif experience := content.get("experience"):
            self._algorithm.load_experience(experience)

    def _optional(self, path: Path, *also: str) -> dict[str, Any]:
        """A file's content, unless it is missing, damaged, or from another set-up of the env."""
        try:
            content = read_archive(path) if path.exists() else {}
        except RunError:
            self._outdated[path] = f"{path.name} cannot be read"
            return {}
        if content and (changed := changes_of_the_problem(content, self._header, also)):
            self._outdated[path] = f"{path.name} was written with another {' and '.join(changed)}"
            return {}
        return content

    def _keep_outdated_files(self) -> None:
        if self._outdated:
            reasons = ", and ".join(self._outdated.values())
            kept = self._kept
            self.folder.set_aside(kept, list(self._outdated))
            self._outdated = {}
            warn_caller(f"{reasons}. The run starts anew on that, and keeps what it had in {kept}.")

    def _models(self) -> dict[str, Any]:
        policy = self._algorithm.policy
        critics = critic_weights(policy)
        totals = {name: value for name, value in vars(self.progress).items() if name != "history"}
        models = {"policy": policy.state_dict(), "critics": critics}
        return {**self._header, **models, "progress": totals}

    def _save_last(self) -> None:
        content = self._models()
        content["learner"] = self._algorithm.state_dict()
        content["pool"] = self._pool.state_dict() if self._pool else self._stored_pool
        content["mission_weights"] = self.curriculum.weights
        content["met_target"] = self.met_target
        if self._metrics_error or not self._owns_the_files:  # metrics.csv is behind, or not ours.
            content["history"] = [
                {name: _plain(value) for name, value in row.items()}
                for row in self.progress.history
            ]
        write_archive(self.folder.last, content)

    def _take_over_the_files(self) -> None:
        """Replace the run that this one overwrites: its checkpoint first, which may fail."""
        folder = self.folder
        self._save_last()
        for file in (folder.best, folder.experience):
            file.unlink(missing_ok=True)
        for file in (folder.metrics, folder.curve):
            with suppress(OSError):  # Another program may have it open.
                file.unlink()
        self._owns_the_files = True

    def save(self) -> None:
        """Write the checkpoint, after the metrics: a resume drops rows that are ahead of it."""
        start = time.perf_counter()
        self._keep_outdated_files()
        if not self._owns_the_files:
            self._take_over_the_files()
        try:
            self._metrics.write(self.progress.history)
            self._metrics_error = None
        except RunError as error:  # On Windows, a spreadsheet locks the file that it shows.
            self._metrics_error = error
        self._save_last()
        now = time.perf_counter()
        self._next_save = now + max(_SECONDS_BETWEEN_SAVES, _TIME_PER_SAVING * (now - start))

    def save_if_due(self) -> None:
        if time.perf_counter() > self._next_save:
            self.save()

    def save_best(self, mean_return: float) -> None:
        """Write the current weights to best.pt."""
        if self._outdated or not self._owns_the_files:
            self.save()
        if self._inherits_best:  # The env's code may have been edited, which nothing shows.
            self.folder.copy_to(self._kept, [self.folder.best])
            self._inherits_best = False
        content = {**self._models(), "learner": {}, "mean_return": mean_return}
        write_archive(self.folder.best, content)
        self._has_best = True

    def best_weights(self) -> dict[str, Tensor] | None:
        """The policy's state dict in best.pt, if that is of this run and this set-up."""
        if self._has_best and self.folder.best.exists():
            return read_archive(self.folder.best)["policy"]
        return None

    def rescore_best(self, mean_return: float) -> None:
        """Give the weights in best.pt a new score."""
        content = read_archive(self.folder.best)
        write_archive(self.folder.best, {**content, "mean_return": mean_return})

    def finish(self, title: str) -> None:
        """Write everything, the most valuable first."""
        if self.progress.frames == self._resumed_at:
            return
        self.save()
        if (experience := self._algorithm.experience()) is not None:
            if not experience:  # A faulty step has spoilt the buffer, whose earlier state stays.
                self.folder.copy_to(self._kept, [self.folder.experience])
            write_archive(self.folder.experience, {**self._header, "experience": experience})
        try:
            self.folder.draw(self.progress.history, title)
        except RunError as error:
            warn_caller(f"The run is saved, but for its picture: {error}")
        if self._metrics_error:
            warn_caller(
                f"The run is saved, with its metrics inside checkpoint.pt: {self._metrics_error}"
                " Close the program that has that file open. A resume then writes it."
            )

    def catch_up(self, content: dict[str, Any]) -> None:
        """Write the metrics of a finished run, if its last save could not."""
        if content["metrics_are_behind"]:
            with suppress(RunError):
                self._metrics.write(self.progress.history)


def why_finished(stored: Mapping[str, Any], header: Mapping[str, Any]) -> str | None:
    """Why the `stored` run does not train on under the new `header`; None if it does."""
    frames = stored["progress"]["frames"]
    before = stored["options"]
    now = header["options"]
    if frames >= now["frames"]:
        return (
            f"This run has trained on its {frames:,} frames, so nothing is trained or changed. To"
            " go on, raise `frames` (--frames)."
        )
    if not stored["met_target"]:
        return None
    if now["frames"] != before["frames"] or now["target_return"] > before["target_return"]:
        return None
    is_comparable = stored["specs"]["knows_wrappers"]  # Or else it does not know its masks either.
    if is_comparable and changes_of_the_problem(stored, header, ["eval_env"]):
        return None
    return (
        f"This run has met its target of {before['target_return']:g}, so nothing is trained or"
        " changed. To go on, raise `target_return` (--target-return)."
    )


def _plain(value: float) -> float:
    """A NumPy number would not load with `weights_only`."""
    return value if type(value) is int else float(value)
