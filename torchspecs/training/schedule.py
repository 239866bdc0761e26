"""When a run evaluates its policy, and on how many episodes."""

import time
from typing import Any

from torchrl.envs import EnvBase

from torchspecs.policies.base import PolicyBase
from torchspecs.tasks.task import StepFigures
from torchspecs.training.contest import exploitability
from torchspecs.training.evaluation import Evaluation, evaluate
from torchspecs.training.opponents.base import Opponent
from torchspecs.training.options import Options
from torchspecs.training.progress import Progress

# The minimum number of training frames per evaluation frame.
_TRAINING_PER_EVALUATION = 12
# The same after each check of a target: early checks are closer, since a near target saves time.
_TRAINING_PER_TARGET_CHECK = range(7, 15)
# Without a target: the most evaluations along the curve, and the share of episodes in each.
_CURVE_POINTS, _CURVE_SHARE = 10, 0.1
# Unless `eval_episodes` is given, the last evaluation gets this share of the training time.
_LAST_EVALUATION_SHARE, _LAST_EVALUATION_MIN_SECONDS = 0.05, 3.0
_LAST_EVALUATION_MIN_EPISODES = 10


class Evaluations:
    """The schedule counts frames and not seconds, so that a seed always gives the same run."""

    def __init__(
        self,
        env: EnvBase,
        policy: PolicyBase,
        options: Options,
        progress: Progress,
        figures: StepFigures | None,
        opponent: Opponent | None = None,
    ) -> None:
        self._opponent = opponent
        self._env, self._policy, self._figures = env, policy, figures
        self._options, self._progress = options, progress
        self._next, self._target_gaps = self._after(0), iter(_TRAINING_PER_TARGET_CHECK)

    def meets_the_target(self, evaluation: Evaluation) -> bool:
        target = self._options.target_return
        # A rare bad episode widens the standard error, so a policy that has them trains on.
        lower_bound = evaluation.mean_return - evaluation.standard_error
        return target is not None and evaluation._complete and lower_bound >= target

    def if_due(self) -> Evaluation | None:
        """An evaluation along the way, or None if it is too early for one."""
        options = self._options
        if self._progress.frames < self._next:
            return None
        episodes, target = options.most_eval_episodes, options.target_return
        few = round(max(episodes * _CURVE_SHARE, self._env.batch_size.numel()))
        if target is not None:
            evaluation = self._evaluate(episodes, stop_below=target)
            if self.meets_the_target(evaluation):
                # Among many evaluations one passes by luck, so confirm it on a fresh sample.
                evaluation = self._evaluate(episodes, stop_below=target)
            gap = evaluation.frames * next(self._target_gaps, _TRAINING_PER_TARGET_CHECK[-1])
        elif options.eval_every:
            evaluation, gap = self._evaluate(options.eval_episodes or few), 0
        else:
            min_gap = options.frames // _CURVE_POINTS
            budget = min_gap / _TRAINING_PER_EVALUATION
            evaluation = self._evaluate(few, enough=lambda played, _: played >= budget)
            gap = max(evaluation.frames * _TRAINING_PER_EVALUATION, min_gap)
        self._next = self._after(gap)
        return evaluation

    def _after(self, gap: int) -> int:
        frames, every = self._progress.frames, self._options.eval_every
        return (frames // every + 1) * every if every else frames + gap

    def last(self) -> Evaluation:
        """The evaluation that the run reports."""
        evaluation = self._last()
        evaluation.figures |= exploitability(self._env, self._policy, greedy=True)
        return evaluation

    def _last(self) -> Evaluation:
        if self._options.eval_episodes:
            return self._evaluate(self._options.eval_episodes)
        budget = max(_LAST_EVALUATION_SHARE * self._progress.seconds, _LAST_EVALUATION_MIN_SECONDS)
        deadline = time.perf_counter() + budget

        def is_enough(frames: int, episodes: int) -> bool:
            return episodes >= _LAST_EVALUATION_MIN_EPISODES and time.perf_counter() > deadline

        return self._evaluate(self._options.most_eval_episodes, enough=is_enough)

    def _evaluate(self, episodes: int, **stops: Any) -> Evaluation:
        options = {"opponent": self._opponent, "warns_of_repeats": False, **stops}
        evaluation = evaluate(self._env, self._policy, episodes, figures=self._figures, **options)
        self._progress.illegal_actions += evaluation.illegal_actions
        return evaluation
