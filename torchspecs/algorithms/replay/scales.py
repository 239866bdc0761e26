"""Scales the raw rewards of a replay buffer when they are sampled."""

import math
from typing import cast

import numpy as np
from tensordict import TensorDictBase

from torchspecs.algorithms.replay.buffer import Replay
from torchspecs.algorithms.returns.advantage import agent_rewards
from torchspecs.algorithms.returns.scale import ReturnTracker, require_finite
from torchspecs.policy.actor import Actor
from torchspecs.policy.critic import Critic

_FRAMES_PER_UPDATE = 512


class RewardScales:
    """Keeps each group's `ReturnScale` up to date.

    An update costs as much as a gradient step, so very short batches are added several at a time,
    unless one has a larger reward than any before.

    Attributes:
        divisors: What each group's rewards are divided by.
    """

    def __init__(self, teams: list[list[Actor]], gamma: float) -> None:
        actors = [actor for team in teams for actor in team]
        self._groups = [actor.group for actor in actors]
        self._scales = [cast(Critic, actor.critic).scale for actor in actors]
        # A team's rewards are summed, so each of its groups' scales counts the returns of all.
        self._trackers = [
            ReturnTracker(paid.group, cast(Critic, actor.critic).scale, gamma)
            for team in teams
            for actor in team
            for paid in team
        ]
        self._largest, self._steps = np.full(len(actors), -1.0), 0
        self.divisors = [1.0] * len(actors)

    def largest_rewards(self, batch: TensorDictBase) -> list[float]:
        """Each group's, by absolute value. Raises if one is not finite."""
        largest = []
        for group in self._groups:
            reward = agent_rewards(group, batch.get("next"))
            largest.append(float(reward.abs().max()))
            if not math.isfinite(largest[-1]):
                require_finite(group, reward)
        return largest

    def update(self, batch: TensorDictBase, largest: list[float], replay: Replay) -> None:
        """Count an `[envs, time]` batch, which is the newest in `replay`."""
        steps = batch.shape[1]
        self._steps += steps
        has_room = self._steps + steps <= replay.steps
        is_usual = (self._largest >= largest).all()
        if is_usual and has_room and self._steps * replay.envs < _FRAMES_PER_UPDATE:
            return
        if self._steps > steps:
            batch = replay.tensordict(replay.newest(self._steps)).to(self._scales[0].moments.device)
        for tracker in self._trackers:
            tracker.update(batch)
        self._largest, self._steps = np.maximum(self._largest, largest), 0
        self.divisors = [float(scale.divisor) for scale in self._scales]

    def scale(self, following: TensorDictBase) -> None:
        """Give each group its scaled rewards in a "next" tensordict."""
        rewards = [agent_rewards(group, following) for group in self._groups]
        for group, reward, divisor in zip(self._groups, rewards, self.divisors, strict=True):
            following.set(group.key("reward"), (reward / divisor).unsqueeze(-1))
