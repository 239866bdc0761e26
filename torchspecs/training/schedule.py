"""When a run evaluates its policy, and on how many episodes."""

from typing import Any

import numpy as np
from torchrl.envs import EnvBase

from torchspecs.evaluation.play import Evaluation, evaluate
from torchspecs.games.contest import exploitability, hides_a_contest
from torchspecs.games.opponents.base import Opponent, RandomOpponent
from torchspecs.policy.base import PolicyBase
from torchspecs.tasks.task import StepFigures
from torchspecs.training.generators import generators_kept, seed_generators
from torchspecs.training.options import Options
from torchspecs.training.progress import Progress
from torchspecs.training.rewards import refuse_false_returns

# The minimum number of training frames per evaluation frame.
_TRAINING_PER_EVALUATION = 12
# The same after each check of a target: early checks are closer, since a near target saves time.
_TRAINING_PER_TARGET_CHECK = range(7, 15)
# Without a target: the most evaluations along the curve, and the share of episodes in each.
_CURVE_POINTS, _CURVE_SHARE = 10, 0.1
# Unless `eval_episodes` is given, the last evaluation gets this share of the run's frames.
_LAST_EVALUATION_SHARE = 0.05
_LAST_EVALUATION_MIN_FRAMES = 500
_LAST_EVALUATION_MIN_EPISODES = 10
# The largest share of the run's frames that replaying it for best.pt may cost.
_REPLAY_SHARE = 0.075
# What a seed is for. Each has its own, so that no evaluation repeats the luck of another.
_CURVE, _TARGET, _CONFIRMATION, _LAST, _TRAINING = range(1, 6)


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
        refuse_false_returns(env)
        self._opponent = opponent
        self._env, self._policy, self._figures = env, policy, figures
        self._options, self._progress = options, progress
        self._next, self._target_gaps = self._after(0), iter(_TRAINING_PER_TARGET_CHECK)
        self._newest_seed = 0
        self._is_first = True

    def meets_the_target(self, evaluation: Evaluation) -> bool:
        target = self._options.target_return
        # A rare bad episode widens the standard error, so a policy that has them trains on.
        margin = evaluation.standard_error if len(evaluation._returns) > 1 else 0.0
        lower_bound = evaluation.mean_return - margin
        return target is not None and evaluation._complete and lower_bound >= target

    def is_due(self) -> bool:
        """Whether it is time for an evaluation along the way."""
        return self._progress.frames >= self._next

    def along_the_way(self) -> Evaluation:
        """A point of the curve, or a check of the target."""
        options = self._options
        episodes, target = options.most_eval_episodes, options.target_return
        few = round(max(episodes * _CURVE_SHARE, self._env.batch_size.numel()))
        if target is not None:
            evaluation = self._evaluate(episodes, self._seed(_TARGET), stop_below=target)
            if self.meets_the_target(evaluation):
                # Among many evaluations one passes by luck, so confirm it on a fresh sample.
                evaluation = self._evaluate(episodes, self._seed(_CONFIRMATION), stop_below=target)
            gap = evaluation.frames * next(self._target_gaps, _TRAINING_PER_TARGET_CHECK[-1])
        elif options.eval_every:
            evaluation = self._evaluate(options.eval_episodes or few, self._seed(_CURVE))
            gap = 0
        else:
            min_gap = options.frames // _CURVE_POINTS
            budget = min_gap / _TRAINING_PER_EVALUATION
            seed = self._seed(_CURVE)
            evaluation = self._evaluate(few, seed, enough=lambda played, _: played >= budget)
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
        seed = self._seed(_LAST)
        if self._options.eval_episodes:
            return self._evaluate(self._options.eval_episodes, seed)
        budget = max(_LAST_EVALUATION_SHARE * self._progress.frames, _LAST_EVALUATION_MIN_FRAMES)

        def is_enough(frames: int, episodes: int) -> bool:
            return episodes >= _LAST_EVALUATION_MIN_EPISODES and frames >= budget

        return self._evaluate(self._options.most_eval_episodes, seed, enough=is_enough)

    def can_afford_again(self, evaluation: Evaluation) -> bool:
        """Not in a run that is only a few episodes long, unless `eval_episodes` sets the cost."""
        budget = _REPLAY_SHARE * self._progress.frames
        return bool(self._options.eval_episodes) or evaluation.frames <= budget

    def again(self, episodes: int) -> Evaluation:
        """The first episodes of the newest evaluation once more, with the policy as it is now."""
        return self._evaluate(max(episodes, 1), self._newest_seed)

    def _seed(self, purpose: int) -> int:
        """The points of a curve share theirs, so that only the weights differ between them."""
        frames = 0 if purpose == _CURVE else self._progress.frames
        sequence = np.random.SeedSequence([self._options.seed, frames, purpose])
        return int(sequence.generate_state(1)[0] // 2)

    def _evaluate(self, episodes: int, seed: int, **stops: Any) -> Evaluation:
        self._newest_seed = seed
        with generators_kept():
            evaluation = self._play(episodes, seed, **stops)
            if self._is_first and hides_a_contest(self._env, self._policy, evaluation):
                self._opponent = RandomOpponent(self._env)
                evaluation = self._play(episodes, seed, **stops)
            self._is_first = False
            # Training may go on in this env, and must not meet the same episodes each time.
            self._env.set_seed(self._seed(_TRAINING))
        return evaluation

    def _play(self, episodes: int, seed: int, **stops: Any) -> Evaluation:
        self._env.set_seed(seed)
        seed_generators(seed)
        options = {"figures": self._figures, "opponent": self._opponent, **stops}
        evaluation = evaluate(self._env, self._policy, episodes, finds_repeats=False, **options)
        self._progress.illegal_actions += evaluation.illegal_actions
        return evaluation
