"""Scales the raw rewards of a replay buffer when they are sampled."""

import math
from typing import cast

import torch

from torchspecs._devices import moved
from torchspecs.algorithms.replay.buffer import Replay
from torchspecs.algorithms.returns.advantage import agent_rewards
from torchspecs.algorithms.returns.scale import ReturnTracker, require_finite
from torchspecs.policy.actor import Actor
from torchspecs.policy.critic import Critic, ReturnScale
from torchspecs.spec.batch import Batch, next_key

_FRAMES_PER_UPDATE = 512


class RewardScales:
    """Keeps each group's `ReturnScale` up to date.

    An update costs as much as a gradient step, so very short batches are added several at a time,
    unless one has a larger reward than any before.
    """

    def __init__(self, teams: list[list[Actor]], gamma: float, device: torch.device) -> None:
        self._actors = [actor for team in teams for actor in team]
        # A team's rewards are summed, so each of its groups' scales counts the returns of all.
        self._trackers = [
            ReturnTracker(paid.group, _scale_of(actor), gamma)
            for team in teams
            for actor in team
            for paid in team
        ]
        self._largest = [-1.0] * len(self._actors)
        self._pending_steps = 0
        # A tensor, so that a recorded loss sees it change.
        self._divisors = torch.ones(len(self._actors), device=device)

    def largest_rewards(self, following: Batch) -> list[float]:
        """Each group's, by absolute value, after some steps. Raises if one is not finite."""
        largest = []
        for actor in self._actors:
            reward = agent_rewards(actor.group, following)
            largest.append(float(reward.abs().max()))
            if not math.isfinite(largest[-1]):
                require_finite(actor.group, reward)
        return largest

    def update(self, batch: Batch, largest_rewards: list[float], replay: Replay) -> None:
        """Count an `[envs, time]` batch, which is the newest in `replay`."""
        steps = batch.batch_size[1]
        self._pending_steps += steps
        largest = list(map(max, self._largest, largest_rewards))
        are_few = self._pending_steps * replay.envs < _FRAMES_PER_UPDATE
        stay_in_replay = self._pending_steps + steps <= replay.steps
        if are_few and stay_in_replay and largest == self._largest:
            return
        if self._pending_steps > steps:
            batch = replay.batch(replay.newest(self._pending_steps))
        for tracker in self._trackers:
            tracker.update(batch)
        self._largest = largest
        self._pending_steps = 0
        divisors = torch.stack([_scale_of(actor).divisor for actor in self._actors])
        self._divisors.copy_(moved(divisors, self._divisors.device))

    def scaled(self, steps: Batch) -> Batch:
        """The steps, with each group's rewards in the units that it learns in."""
        following = steps.following()
        scaled = steps.copy()
        for actor, divisor in zip(self._actors, self._divisors, strict=True):
            reward = agent_rewards(actor.group, following) / divisor
            scaled[next_key(actor.group.key("reward"))] = reward.unsqueeze(-1)
        return scaled


def _scale_of(actor: Actor) -> ReturnScale:
    return cast(Critic, actor.critic).scale
