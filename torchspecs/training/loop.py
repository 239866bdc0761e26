"""The training loop: collect, learn, evaluate, call back, save."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torchrl.envs import EnvBase

from torchspecs.algorithms.base import Algorithm
from torchspecs.errors import RunError
from torchspecs.evaluation.figures import FigureMeans
from torchspecs.evaluation.play import Evaluation
from torchspecs.evaluation.scores import columns_of, mission_columns
from torchspecs.missions.env import numbering_of
from torchspecs.missions.numbering import numbers_by_name
from torchspecs.policy.base import PolicyBase, actors_of
from torchspecs.simulators.gym.self_resetting import real_steps
from torchspecs.storage.saving import Saver
from torchspecs.training.best import BestWeights
from torchspecs.training.collection import Batches
from torchspecs.training.curriculum import SetWeights
from torchspecs.training.interrupts import Interrupts
from torchspecs.training.progress import BatchFigures, Row
from torchspecs.training.rewards import check_rewards
from torchspecs.training.schedule import Evaluations

_MOST_MISSION_COLUMNS = 100


@dataclass(frozen=True)
class Now:
    """What a callback gets after each batch.

    Attributes:
        frames: Env steps trained on so far.
        figures: The batch's row of metrics.csv. It has "greedy_return" after an evaluation.
        policy: The policy that is being trained.
        stop: Call it to end the run after this batch.
        set_mission_weights: Call it with `{mission name: weight}` to steer the training envs'
            next episodes.
    """

    frames: int
    figures: dict[str, float]
    policy: PolicyBase = field(repr=False)
    stop: Callable[[], None] = field(repr=False)
    set_mission_weights: SetWeights = field(repr=False)


@dataclass
class Training:
    """An algorithm, with where its batches come from and where its results go.

    Attributes:
        env: A training env, for its specs.
        shares_env: Whether evaluations interrupt the training env's episodes.
    """

    env: EnvBase
    algorithm: Algorithm
    batches: Batches
    evaluations: Evaluations
    saver: Saver
    report: Callable[[Row], None]
    callback: Callable[[Now], Any] | None
    shares_env: bool

    def __post_init__(self) -> None:
        self._actors = actors_of(self.algorithm.policy)
        self._interrupts = Interrupts()
        self._evaluated_figures = FigureMeans()
        self._stopped = False
        numbering = numbering_of(self.env)
        few = numbering and len(numbers_by_name(numbering.played)) <= _MOST_MISSION_COLUMNS
        self._numbering = numbering if few else None
        self._rewards_are_checked = False
        policy = self.algorithm.policy
        self._best = BestWeights(policy, self.evaluations, self.saver, self._interrupts)

    def run(self, title: str) -> Evaluation:
        """Train until the budget or the target is reached, and return the last evaluation.

        Whatever ends it, every finished update is saved.
        """
        with self._interrupts:
            try:
                evaluation = self._loop()
            except BaseException as error:
                self._save_after(error, title)
                raise
            with self._interrupts.deferred():
                self.saver.finish(title)
        return evaluation

    def _save_after(self, error: BaseException, title: str) -> None:
        try:
            with self._interrupts.deferred():
                self.saver.finish(title)
        except RunError as failure:
            if str(failure) != str(error):
                error.add_note(f"Saving the run failed too: {failure}")
        else:
            if frames := self.saver.progress.frames:
                error.add_note(f"The run is saved in {self.saver.folder.path}, at {frames} frames.")

    def _stop(self) -> None:
        self._stopped = True

    def _loop(self) -> Evaluation:
        evaluations, progress = self.evaluations, self.saver.progress
        budget, figures = self.algorithm.options.frames, self._new_figures()
        while progress.frames < budget:
            row = self._learn(figures)
            is_last = progress.frames >= budget
            evaluation = None
            if is_last or evaluations.is_due():
                play = evaluations.last if is_last else evaluations.along_the_way
                evaluation = self._evaluate(play)
                is_last = is_last or evaluations.meets_the_target(evaluation)
                self._record(row, evaluation, is_final=is_last)
            self.report(row)
            if self.callback is not None:
                controls = self._stop, self.batches.set_mission_weights
                self.callback(Now(progress.frames, dict(row), self.algorithm.policy, *controls))
            if evaluation is not None and is_last:
                return evaluation
            if self._stopped:
                evaluation = self._evaluate(evaluations.last)
                self._record(row, evaluation, is_final=True)
                self.report(row)
                return evaluation
            if evaluation is not None and self.shares_env:
                self.batches.restart()
                figures = self._new_figures()
            with self._interrupts.deferred():
                self.saver.save_if_due()
        return evaluations.last()

    def _new_figures(self) -> BatchFigures:
        return BatchFigures((actor.group for actor in self._actors), self._numbering)

    def _learn(self, figures: BatchFigures) -> Row:
        """Collect one batch, update on it, and add its row to the history."""
        progress, start = self.saver.progress, time.perf_counter()
        batch = self.batches.collect()
        if not self._rewards_are_checked:
            check_rewards(self.env, batch)
            self._rewards_are_checked = True
        row, illegal = figures.read(batch)
        with self._interrupts.deferred():
            # First, so that the weights are fitted to the statistics that they will act with.
            for actor in self._actors:
                actor.update_statistics(batch)
                if actor.critic is not None:
                    actor.critic.is_stale = False
            learned = self.algorithm.update(batch, progress.frames / self.algorithm.options.frames)
            progress.frames += real_steps(self.env, batch)
            progress.seconds += time.perf_counter() - start
            progress.illegal_actions += illegal
            row.update(learned, frames=progress.frames, seconds=round(progress.seconds, 3))
            progress.history.append(row)
        row.update(self.batches.figures(batch, row))
        return row

    def _evaluate(self, play: Callable[[], Evaluation]) -> Evaluation:
        # An evaluation may take long, and a process that is killed gets no chance to save.
        with self._interrupts.deferred():
            self.saver.save_if_due()
        return play()

    def _record(self, row: Row, evaluation: Evaluation, *, is_final: bool) -> None:
        figures = self._evaluated_figures.of([evaluation.figures])
        row.update(columns_of(replace(evaluation, figures=figures)))
        if self._numbering:
            row.update(mission_columns("greedy_return", evaluation.by_mission))
        self._best.offer(evaluation, is_final=is_final)
