"""When a run evaluates its policy, and on how many episodes."""

from enum import IntEnum

import numpy as np

from torchspecs.evaluation.evaluator import Enough, Evaluator
from torchspecs.evaluation.scores import Evaluation
from torchspecs.games.search.policy_exploitability import exploitability_figures
from torchspecs.training.generators import generators_kept
from torchspecs.training.options import Options
from torchspecs.training.progress import Progress
from torchspecs.training.rewards import refuse_false_returns

# The minimum number of training frames per evaluation frame.
_TRAINING_PER_EVALUATION = 12
# The same after each check of a target: early checks are closer, since a near target saves time.
_TRAINING_PER_TARGET_CHECK = range(7, 15)
# Without a target: the most evaluations along the curve, and the share of episodes in each.
_CURVE_POINTS = 10
_CURVE_SHARE = 0.1
# Unless `eval_episodes` is given, the last evaluation gets this share of the run's frames.
_LAST_EVALUATION_SHARE = 0.05
_LAST_EVALUATION_MIN_FRAMES = 500
_LAST_EVALUATION_MIN_EPISODES = 10
# The largest share of the run's frames that replaying it for best.pt may cost.
_REPLAY_SHARE = 0.075


class _Purpose(IntEnum):
    """What a seed is for. Each has its own, so that no evaluation repeats the luck of another."""

    CURVE = 1
    TARGET = 2
    CONFIRMATION = 3
    LAST = 4
    TRAINING = 5


class Evaluations:
    """The schedule counts frames and not seconds, so that a seed always gives the same run."""

    def __init__(self, evaluator: Evaluator, options: Options, progress: Progress) -> None:
        refuse_false_returns(evaluator.env)
        self._evaluator = evaluator
        self._options = options
        self._progress = progress
        self._due_at = self._frames_after(0)
        self._target_gaps = iter(_TRAINING_PER_TARGET_CHECK)
        self._newest_seed = 0

    def meets_the_target(self, evaluation: Evaluation) -> bool:
        target = self._options.target_return
        if target is None or not evaluation.is_complete:
            return False
        # A rare bad episode widens the standard error, so a policy that has them trains on.
        margin = evaluation.standard_error if len(evaluation.episode_returns) > 1 else 0.0
        return evaluation.mean_return - margin >= target

    def is_due(self) -> bool:
        """Whether it is time for an evaluation along the way."""
        return self._progress.frames >= self._due_at

    def along_the_way(self) -> Evaluation:
        """A check of the target, or without one a point of the curve."""
        if self._options.target_return is None:
            evaluation = self._point_of_the_curve()
            least_gap = self._options.frames // _CURVE_POINTS
            gap = max(evaluation.frames * _TRAINING_PER_EVALUATION, least_gap)
        else:
            evaluation = self._check_of_the_target()
            gap = evaluation.frames * next(self._target_gaps, _TRAINING_PER_TARGET_CHECK[-1])
        self._due_at = self._frames_after(gap)
        return evaluation

    def last(self) -> Evaluation:
        """The evaluation that the run reports."""
        budget = max(_LAST_EVALUATION_SHARE * self._progress.frames, _LAST_EVALUATION_MIN_FRAMES)

        def is_enough(frames: int, episodes: int) -> bool:
            return episodes >= _LAST_EVALUATION_MIN_EPISODES and frames >= budget

        seed = self._seed(_Purpose.LAST)
        if self._options.eval_episodes:
            evaluation = self._play(self._options.eval_episodes, seed)
        else:
            evaluation = self._play(self._options.most_eval_episodes, seed, enough=is_enough)
        evaluator = self._evaluator
        evaluation.figures |= exploitability_figures(evaluator.env, evaluator.policy, greedy=True)
        return evaluation

    def can_afford_again(self, evaluation: Evaluation) -> bool:
        """Not in a run that is only a few episodes long, unless `eval_episodes` sets the cost."""
        budget = _REPLAY_SHARE * self._progress.frames
        return bool(self._options.eval_episodes) or evaluation.frames <= budget

    def again(self, episodes: int) -> Evaluation:
        """The first episodes of the newest evaluation once more, with the policy as it is now."""
        return self._play(max(episodes, 1), self._newest_seed)

    def _point_of_the_curve(self) -> Evaluation:
        options = self._options
        num_envs = self._evaluator.env.batch_size.numel()
        episodes = round(max(options.most_eval_episodes * _CURVE_SHARE, num_envs))
        seed = self._seed(_Purpose.CURVE)
        if options.eval_every:
            return self._play(options.eval_episodes or episodes, seed)
        budget = options.frames // _CURVE_POINTS / _TRAINING_PER_EVALUATION
        return self._play(episodes, seed, enough=lambda frames, _: frames >= budget)

    def _check_of_the_target(self) -> Evaluation:
        episodes = self._options.most_eval_episodes
        target = self._options.target_return
        evaluation = self._play(episodes, self._seed(_Purpose.TARGET), stop_below=target)
        if not self.meets_the_target(evaluation):
            return evaluation
        # Among many evaluations one passes by luck, so confirm it on a fresh sample.
        return self._play(episodes, self._seed(_Purpose.CONFIRMATION), stop_below=target)

    def _frames_after(self, gap: int) -> int:
        """When the next evaluation is due. `eval_every` overrules the `gap`."""
        frames = self._progress.frames
        every = self._options.eval_every
        return (frames // every + 1) * every if every else frames + gap

    def _seed(self, purpose: _Purpose) -> int:
        """The points of a curve share theirs, so that only the weights differ between them."""
        frames = 0 if purpose is _Purpose.CURVE else self._progress.frames
        sequence = np.random.SeedSequence([self._options.seed, frames, purpose.value])
        return int(sequence.generate_state(1)[0] // 2)

    def _play(
        self,
        episodes: int,
        seed: int,
        *,
        stop_below: float | None = None,
        enough: Enough | None = None,
    ) -> Evaluation:
        self._newest_seed = seed
        with generators_kept():
            evaluation = self._evaluator.play(episodes, seed, stop_below=stop_below, enough=enough)
            # Training may go on in this env, and must not meet the same episodes each time.
            self._evaluator.env.set_seed(self._seed(_Purpose.TRAINING))
        self._progress.illegal_actions += evaluation.illegal_actions
        return evaluation
