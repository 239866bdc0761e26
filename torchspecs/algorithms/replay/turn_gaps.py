"""Measures how long agents wait for their next turn."""

import numpy as np
from tensordict import TensorDictBase

from torchspecs.algorithms.critics.stand_ins import StandIns, pays_the_dead
from torchspecs.algorithms.returns.advantage import active_agents, agent_flags, agent_rewards
from torchspecs.policy.actor import Actor


class Waits:
    """Counts the steps between a move and the agent's next turn, across consecutive batches.

    With `as_team` a group has its turn whenever one of its agents does. A dead agent that is still
    paid waits for as long as no one stands in for it.
    """

    def __init__(self, actor: Actor, *, as_team: bool) -> None:
        self._group = actor.group
        self._as_team = as_team
        self._stand_ins = StandIns(actor.group) if pays_the_dead(actor) else None
        self._waited: np.ndarray | int = 0

    def longest_in(self, batch: TensorDictBase) -> int:
        """The most steps that a move has waited for, at any time of an `[envs, time]` batch."""
        group, following = self._group, batch.get("next")
        acts, acts_next = active_agents(group, batch), active_agents(group, following)
        if acts is None or acts_next is None:
            return 0
        done = agent_flags(group, following, "done")
        if self._as_team:
            acts_next = acts_next & ~agent_flags(group, following, "terminated")
            acts, acts_next, done = acts.any(-1), acts_next.any(-1), done.all(-1)
        elif self._stand_ins:
            self._stand_ins.compare(agent_rewards(group, following))
            acts = self._stand_ins.covered(acts)
            acts_next = self._stand_ins.covered(acts_next)
        columns = (flag.transpose(0, 1).numpy(force=True) for flag in (acts, ~(acts_next | done)))
        longest = 0
        for moves, waits in zip(*columns, strict=True):
            self._waited = (self._waited + 1) * (waits & (moves | (self._waited > 0)))
            longest = max(longest, int(np.max(self._waited)))
        return longest
