"""One stretch of training: collect, learn, evaluate, save."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

from torchrl.envs import EnvBase

from torchspecs.errors import SimulatorError
from torchspecs.masking.random_actions import mask_notes
from torchspecs.policies.stochastic import MaskedPolicy
from torchspecs.training.algorithms.ppo import Learner
from torchspecs.training.collection import Batches
from torchspecs.training.evaluation import Evaluation, evaluate
from torchspecs.training.progress import BatchFigures, Progress, Row
from torchspecs.training.recipe import EnvRecipe
from torchspecs.training.runs.folder import RunFolder
from torchspecs.training.runs.loading import load_weights
from torchspecs.training.runs.spec_records import record_specs

_SECONDS_BETWEEN_SAVES = 5.0
# At least this many frames are trained on for each one that an evaluation has played.
_TRAINING_PER_EVALUATION = 3
# Without a target, the curve gets up to this many greedy points, from this share of episodes.
_CURVE_POINTS, _CURVE_SHARE = 10, 0.1


class Training:
    """A policy, its learner and its envs, with the folder that they are saved to."""

    def __init__(
        self,
        recipe: EnvRecipe,
        env: EnvBase,
        eval_env: EnvBase,
        policy: MaskedPolicy,
        folder: RunFolder,
        origin: dict[str, Any],
    ) -> None:
        self.options, self.policy, self.folder = recipe.options, policy, folder
        self.learner, self.progress = Learner(policy, self.options), Progress()
        self._eval_env, self._shares_env = eval_env, recipe.task is None
        self._figures = recipe.task.figures if recipe.task else None
        dependent = ["dependent"] if any(mask_notes(env).dependent.values()) else []
        self._fixed = {
            "task": origin["task"],
            "needs": [*origin["needs"], *dependent],
            "options": self.options.as_record(),
            "specs": record_specs(env),
        }
        self._next_evaluation = 0

    def restore(self, content: dict[str, Any]) -> None:
        """Take up a stored run."""
        load_weights(self.policy, content["policy"])
        load_weights(self.learner.critics, content["learner"]["critics"])
        load_weights(self.learner.scales, content["learner"]["scales"])
        self.learner.optimizer.load_state_dict(content["learner"]["optimizer"])
        self.progress = Progress(**content["progress"])

    def save(self) -> None:
        parts = ("critics", "scales", "optimizer")
        self.folder.write(
            {
                **self._fixed,
                "policy": self.policy.state_dict(),
                "learner": {name: getattr(self.learner, name).state_dict() for name in parts},
                "progress": dataclasses.asdict(self.progress),
            }
        )

    def run(self, batches: Batches, report: Callable[[Row], None], title: str) -> Evaluation:
        """Train until the frames are spent or the target is met; return the last evaluation.

        Nothing is written before the first update, so a faulty set-up cannot cost an earlier run.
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
        figures, saved_at = BatchFigures(self.policy._groups.values()), -math.inf
        while progress.frames < options.frames:
            start = time.perf_counter()
            batch = batches.collect()
            losses = self.learner.update(batch, progress.frames / options.frames)
            progress.seconds += time.perf_counter() - start
            progress.frames += batch.numel()
            row, illegal = figures.read(batch)
            progress.illegal_actions += illegal
            row.update(losses, frames=progress.frames, seconds=round(progress.seconds, 3))
            progress.history.append(row)
            evaluation = self._evaluate_if_due()
            if evaluation is not None:
                row["greedy_return"] = evaluation.mean_return
            report(row)
            if evaluation is not None and self._ends_the_run(evaluation):
                return evaluation
            if evaluation is not None and self._shares_env:
                batches.restart()
                figures = BatchFigures(self.policy._groups.values())
            if time.perf_counter() - saved_at > _SECONDS_BETWEEN_SAVES:
                self.save()
                saved_at = time.perf_counter()
        return self._evaluate(options.eval_episodes)

    def _ends_the_run(self, evaluation: Evaluation) -> bool:
        target = self.options.target_return
        # One rare disaster in the sample suggests more outside it, and widens the error.
        assured = evaluation.mean_return - evaluation.standard_error
        met = target is not None and evaluation.complete and assured >= target
        return met or self.progress.frames >= self.options.frames

    def _evaluate_if_due(self) -> Evaluation | None:
        options, frames = self.options, self.progress.frames
        if frames >= options.frames:
            return self._evaluate(options.eval_episodes)
        if frames < self._next_evaluation:
            return None
        if options.target_return is None:
            share = max(options.eval_episodes * _CURVE_SHARE, self._eval_env.batch_size.numel())
            evaluation = self._evaluate(round(share))
        else:
            evaluation = self._evaluate(options.eval_episodes, options.target_return)
            if self._ends_the_run(evaluation):
                # Of many looks one will be lucky, so a run ends only on a second, fresh sample.
                evaluation = self._evaluate(options.eval_episodes, options.target_return)
        least = options.frames // _CURVE_POINTS if options.target_return is None else 0
        self._next_evaluation = frames + max(evaluation.frames * _TRAINING_PER_EVALUATION, least)
        return evaluation

    def _evaluate(self, episodes: int, target: float | None = None) -> Evaluation:
        evaluation = evaluate(
            self._eval_env, self.policy, episodes, figures=self._figures, give_up_below=target
        )
        self.progress.illegal_actions += evaluation.illegal_actions
        return evaluation
