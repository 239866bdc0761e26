"""Saves a run as it trains, and restores one that is resumed."""

import math
import time
from pathlib import Path
from typing import Any

from torchspecs._compat.python import warn_caller
from torchspecs.errors import RunError
from torchspecs.policies.base import actors_of
from torchspecs.training.algorithms.base import Algorithm
from torchspecs.training.choosing import changes_of_the_problem
from torchspecs.training.opponents.pool import Pool
from torchspecs.training.progress import Progress
from torchspecs.training.runs.checkpoints import read_archive, write_archive
from torchspecs.training.runs.folder import RunFolder
from torchspecs.training.runs.metrics import MetricsFile
from torchspecs.training.runs.weights import load_critics, load_weights

_SECONDS_BETWEEN_SAVES = 5.0
# For large networks and slow disks: the least time that passes per second of saving.
_TIME_PER_SAVING = 20


class Saver:
    """`header` holds the checkpoint's entries that never change.

    Nothing is written before the first update, so a faulty set-up cannot overwrite a run.
    """

    def __init__(
        self, folder: RunFolder, header: dict[str, Any], algorithm: Algorithm, pool: Pool | None
    ) -> None:
        self.folder, self.progress, self._pool = folder, Progress(), pool
        self._stored_pool: dict[str, Any] | None = None
        self._header, self._algorithm = header, algorithm
        self._metrics = MetricsFile(folder.metrics)
        self._owns_the_files, self._best_return, self._next_save = False, -math.inf, -math.inf

    def restore(self, content: dict[str, Any]) -> None:
        """Continue from a checkpoint."""
        folder, algorithm = self.folder, self._algorithm
        load_weights(algorithm.policy, content["policy"])
        load_critics(algorithm.policy, content["critics"])
        load_weights(algorithm, content["learner"])
        self._stored_pool = content.get("pool")  # It outlasts a spell with another opponent.
        if self._pool and self._stored_pool:
            self._pool.load_state_dict(self._stored_pool)
        self.progress = Progress(**content["progress"], history=folder.history(content))
        self._owns_the_files = True
        algorithm.resume_at(min(self.progress.frames / algorithm.options.frames, 1))
        if best := self._optional(folder.best, "eval_env"):
            self._best_return = best["mean_return"]
        if experience := self._optional(folder.experience).get("experience"):
            algorithm.load_experience(experience)

    def _optional(self, path: Path, *also: str) -> dict[str, Any]:
        """A file's content, unless it is missing, damaged, or from another set-up of the env."""
        lead = "The run goes on without this file, and will replace it:"
        try:
            content = read_archive(path) if path.exists() else {}
        except RunError as error:
            warn_caller(f"{lead} {error}")
            return {}
        if content and (changed := changes_of_the_problem(content, self._header, also)):
            warn_caller(f"{lead} {path} was written with another {' and '.join(changed)}.")
            return {}
        return content

    def _models(self) -> dict[str, Any]:
        policy, progress = self._algorithm.policy, self.progress
        critics = [actor.critic and actor.critic.state_dict() for actor in actors_of(policy)]
        totals = {name: value for name, value in vars(progress).items() if name != "history"}
        models = {"policy": policy.state_dict(), "critics": critics}
        return {**self._header, **models, "progress": totals}

    def _save_last(self) -> None:
        folder = self.folder
        pool = self._pool.state_dict() if self._pool else self._stored_pool
        state = {"learner": self._algorithm.state_dict(), "pool": pool}
        write_archive(folder.last, {**self._models(), **state})
        if not self._owns_the_files:  # They are of the run that this one overwrites.
            for file in (folder.best, folder.experience, folder.metrics, folder.curve):
                file.unlink(missing_ok=True)
            self._owns_the_files = True

    def save(self) -> None:
        """Write the checkpoint, after the metrics: a resume drops rows that are ahead of it."""
        start = time.perf_counter()
        if not self._owns_the_files:
            self._save_last()
            self._metrics.write(self.progress.history)
        else:
            self._metrics.write(self.progress.history)
            self._save_last()
        now = time.perf_counter()
        self._next_save = now + max(_SECONDS_BETWEEN_SAVES, _TIME_PER_SAVING * (now - start))

    def save_if_due(self) -> None:
        if time.perf_counter() > self._next_save:
            self.save()

    def save_if_best(self, mean_return: float) -> None:
        """Keep the weights if no earlier evaluation was better."""
        if mean_return >= self._best_return:
            if not self._owns_the_files:
                self._save_last()
            content = {**self._models(), "learner": {}, "mean_return": mean_return}
            write_archive(self.folder.best, content)
            self._best_return = mean_return

    def finish(self, title: str) -> None:
        """Write everything, the most valuable first."""
        if not self.progress.frames:
            return
        self.save()
        self.folder.draw(self.progress.history, title)
        if (experience := self._algorithm.experience()) is not None:
            write_archive(self.folder.experience, {**self._header, "experience": experience})
