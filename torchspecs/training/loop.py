"""The training loop: collect, learn, evaluate, save."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

from torchrl.envs import EnvBase

from torchspecs.actions.groups import groups_of
from torchspecs.errors import SimulatorError
from torchspecs.training.algorithms.base import Algorithm
from torchspecs.training.collection import Batches
from torchspecs.training.evaluation import Evaluation, evaluate
from torchspecs.training.progress import BatchFigures, Progress, Row
from torchspecs.training.recipe import EnvRecipe
from torchspecs.training.rewards import check_rewards
from torchspecs.training.runs.folder import RunFolder
from torchspecs.training.runs.loading import load_weights

_SECONDS_BETWEEN_SAVES = 5.0
# The minimum number of training frames per evaluation frame.
_TRAINING_PER_EVALUATION = 12
# The same after each check of a target: early checks are closer, since a near target saves time.
_TRAINING_PER_TARGET_CHECK = range(7, 15)
# Without a target: the most evaluations along the curve, and the share of episodes in each.
_CURVE_POINTS, _CURVE_SHARE = 10, 0.1
# Unless `eval_episodes` is given, the last evaluation gets this share of the training time.
_LAST_EVALUATION_SHARE, _LAST_EVALUATION_MIN_SECONDS = 0.05, 3.0
_LAST_EVALUATION_MIN_EPISODES = 10


class Training:
    """An algorithm, the env that it is evaluated in, and the folder that it is saved to.

    `header` holds the checkpoint's entries that never change.
    """

    def __init__(
        self, recipe: EnvRecipe, env: EnvBase, algorithm: Algorithm, folder: RunFolder, header: dict
    ) -> None:
        self.options, self.algorithm, self.folder = recipe.options, algorithm, folder
        self.policy, self.progress = algorithm.policy, Progress()
        self._groups, self._header = list(groups_of(env).values()), header
        self._eval_env, self._shares_env = env, recipe.task is None
        self._figures = recipe.task.figures if recipe.task else None
        self._next_evaluation, self._target_gaps = 0, iter(_TRAINING_PER_TARGET_CHECK)

    def restore(self, content: dict[str, Any]) -> None:
        """Continue from a checkpoint."""
        load_weights(self.policy, content["policy"])
        load_weights(self.algorithm, content["learner"])
        self.progress = Progress(**content["progress"])

    def save(self) -> None:
        state = {"policy": self.policy.state_dict(), "learner": self.algorithm.state_dict()}
        self.folder.write({**self._header, **state, "progress": dataclasses.asdict(self.progress)})

    def run(self, batches: Batches, report: Callable[[Row], None], title: str) -> Evaluation:
        """Train until the frame budget or the target is reached; return the last evaluation.

        Nothing is written before the first update, so a faulty set-up cannot overwrite a run.
        """
        try:
            evaluation = self._loop(batches, report)
        except (KeyboardInterrupt, SimulatorError):
            self._finish(title)
            raise
        self._finish(title)
        return evaluation

    def _finish(self, title: str) -> None:
        if self.progress.history:
            self.save()
            self.folder.draw(self.progress.history, title)

    def _loop(self, batches: Batches, report: Callable[[Row], None]) -> Evaluation:
        options, progress = self.options, self.progress
        figures, saved_at = BatchFigures(self._groups), -math.inf
        while progress.frames < options.frames:
            start = time.perf_counter()
            batch = batches.collect()
            if not progress.frames:
                check_rewards(self._eval_env, batch)
            learned = self.algorithm.update(batch, progress.frames / options.frames)
            progress.frames += batch.numel()
            row, illegal = figures.read(batch)
            progress.seconds += time.perf_counter() - start
            progress.illegal_actions += illegal
            row.update(learned, frames=progress.frames, seconds=round(progress.seconds, 3))
            progress.history.append(row)
            if (evaluation := self._evaluate_if_due()) is not None:
                row["greedy_return"] = evaluation.mean_return
            report(row)
            if evaluation is not None and self._ends_the_run(evaluation):
                return evaluation
            if evaluation is not None and self._shares_env:
                batches.restart()
                figures = BatchFigures(self._groups)
            if time.perf_counter() - saved_at > _SECONDS_BETWEEN_SAVES:
                self.save()
                saved_at = time.perf_counter()
        return self._evaluate_last()

    def _ends_the_run(self, evaluation: Evaluation) -> bool:
        target = self.options.target_return
        # A rare bad episode widens the standard error, so a policy that has them trains on.
        lower_bound = evaluation.mean_return - evaluation.standard_error
        met = target is not None and evaluation.complete and lower_bound >= target
        return met or self.progress.frames >= self.options.frames

    def _evaluate_if_due(self) -> Evaluation | None:
        """The schedule counts frames and not seconds, so that a seed always gives the same run."""
        options, frames = self.options, self.progress.frames
        if frames >= options.frames:
            return self._evaluate_last()
        if frames < self._next_evaluation:
            return None
        episodes, target = options.most_eval_episodes, options.target_return
        if target is None:
            min_gap = options.frames // _CURVE_POINTS
            episodes = round(max(episodes * _CURVE_SHARE, self._eval_env.batch_size.numel()))
            budget = min_gap / _TRAINING_PER_EVALUATION
            evaluation = self._evaluate(episodes, enough=lambda played, _: played >= budget)
            gap = max(evaluation.frames * _TRAINING_PER_EVALUATION, min_gap)
        else:
            evaluation = self._evaluate(episodes, stop_below=target)
            if self._ends_the_run(evaluation):
                # Among many evaluations one passes by luck, so confirm it on a fresh sample.
                evaluation = self._evaluate(episodes, stop_below=target)
            gap = evaluation.frames * next(self._target_gaps, _TRAINING_PER_TARGET_CHECK[-1])
        self._next_evaluation = frames + gap
        return evaluation

    def _evaluate_last(self) -> Evaluation:
        if self.options.eval_episodes:
            return self._evaluate(self.options.eval_episodes)
        budget = max(_LAST_EVALUATION_SHARE * self.progress.seconds, _LAST_EVALUATION_MIN_SECONDS)
        deadline = time.perf_counter() + budget

        def is_enough(frames: int, episodes: int) -> bool:
            return episodes >= _LAST_EVALUATION_MIN_EPISODES and time.perf_counter() > deadline

        return self._evaluate(self.options.most_eval_episodes, enough=is_enough)

    def _evaluate(self, episodes: int, **stops: Any) -> Evaluation:
        evaluation = evaluate(self._eval_env, self.policy, episodes, figures=self._figures, **stops)
        self.progress.illegal_actions += evaluation.illegal_actions
        return evaluation
