"""Chooses the weights for `best.pt`, by comparing evaluations of the same episodes."""

import copy
import math
from collections.abc import Mapping

from torch import Tensor

from torchspecs.evaluation.scores import Evaluation, mean, standard_error
from torchspecs.storage.saving import Saver
from torchspecs.torchrl.policies.base import PolicyBase, actors_of
from torchspecs.training.interrupts import Interrupts
from torchspecs.training.schedule import Evaluations

# The lead that the weights in the file need to stay there, in standard errors of the difference.
_ALONG_THE_WAY = 0.0
_AT_THE_END = 1.0  # Of two that cannot be told apart, the one that the run reports is taken.
_AFTER_A_RESUME = -2.0  # They have won a long evaluation, which a lucky short one must not undo.
_PLAINLY = 3.0  # A lead that needs no replay on the same episodes.


class BestWeights:
    """Follows a run's evaluations, and keeps the best weights in its folder."""

    def __init__(
        self, policy: PolicyBase, evaluations: Evaluations, saver: Saver, interrupts: Interrupts
    ) -> None:
        self._policy = policy
        self._evaluations = evaluations
        self._saver = saver
        self._interrupts = interrupts
        # Of the weights in the file: their evaluation, and their frames unless they are inherited.
        self._held: Evaluation | None = None
        self._held_frames: int | None = None

    def offer(self, evaluation: Evaluation, *, is_final: bool) -> None:
        """Keep the policy's weights, which have just had `evaluation`, unless others are better."""
        if self._earlier_ones_stay(evaluation, is_final):
            return
        with self._interrupts.deferred():
            self._saver.save_best(evaluation.mean_return)
        self._held = evaluation
        self._held_frames = self._saver.progress.frames

    def _earlier_ones_stay(self, evaluation: Evaluation, is_final: bool) -> bool:
        if self._held_frames == self._saver.progress.frames:
            return False
        margin = _AFTER_A_RESUME if self._held_frames is None else _ALONG_THE_WAY
        if self._held is not None and not is_final:
            return _leads(self._held, evaluation, margin)
        if self._held is not None and _is_plainly_ahead(evaluation, self._held):
            return False
        is_own = self._held_frames is not None
        if self._held is not None and is_own and not self._evaluations.can_afford_again(evaluation):
            return _is_plainly_ahead(self._held, evaluation)
        # The best of many short evaluations is partly luck, and an earlier run's is on other terms.
        weights = self._saver.best_weights()
        if weights is None:
            return False
        self._held = self._replayed(weights, evaluation)
        stays = _leads(self._held, evaluation, _AT_THE_END if is_final else margin)
        if stays and is_final:
            with self._interrupts.deferred():
                self._saver.rescore_best(self._held.mean_return)
        return stays

    def _replayed(self, weights: Mapping[str, Tensor], evaluation: Evaluation) -> Evaluation:
        """What other weights get on the episodes of the newest evaluation."""
        own = copy.deepcopy(self._policy.state_dict())
        critics = [actor.critic for actor in actors_of(self._policy) if actor.critic is not None]
        were_stale = [critic.is_stale for critic in critics]
        try:
            self._policy.load_state_dict(weights)
            return self._evaluations.again(evaluation.episodes)
        finally:
            with self._interrupts.deferred():
                self._policy.load_state_dict(own)
                for critic, was_stale in zip(critics, were_stale, strict=True):
                    critic.is_stale = was_stale


def _is_plainly_ahead(first: Evaluation, second: Evaluation) -> bool:
    """Whether no luck in the choice of their episodes could explain that `first` is not behind."""
    if math.isnan(_score(second)):
        return True
    noise = math.hypot(_noise(first), _noise(second))
    return _score(first) - _score(second) >= _PLAINLY * noise


def _score(evaluation: Evaluation) -> float:
    """The mean return, in which an episode that did not end counts as far as it got."""
    return mean(list(evaluation.episode_returns.values()))


def _noise(evaluation: Evaluation) -> float:
    returns = evaluation.episode_returns
    return standard_error(list(returns.values()), list(returns))


def _leads(first: Evaluation, second: Evaluation, margin: float) -> bool:
    """Whether `first` is ahead by over `margin` standard errors, in the episodes of both."""
    if math.isnan(_score(second)):
        return True
    shared = [episode for episode in first.episode_returns if episode in second.episode_returns]
    gaps = [first.episode_returns[one] - second.episode_returns[one] for one in shared]
    return mean(gaps) > (margin * standard_error(gaps, shared) if len(shared) > 1 else 0)
