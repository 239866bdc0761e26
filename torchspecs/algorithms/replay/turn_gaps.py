"""Measures how long agents wait for their next turn."""

import numpy as np

from torchspecs.algorithms.critics.stand_ins import StandIns
from torchspecs.algorithms.returns.advantage import active_agents, agent_flags, agent_rewards
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import Group


class TurnGaps:
    """Counts the steps between a move and the agent's next turn, across consecutive batches.

    A dead agent that is still paid waits for as long as none of its `stand_ins` covers it.
    """

    def __init__(self, group: Group, stand_ins: StandIns | None) -> None:
        self._group = group
        self._stand_ins = stand_ins
        self._waited: np.ndarray | int = 0

    def longest_in(self, batch: Batch, following: Batch, *, as_team: bool) -> int:
        """The most steps that a move has waited for, at any time of an `[envs, time]` batch.

        With `as_team`, the group has its turn whenever one of its agents does.
        """
        group = self._group
        acts = active_agents(group, batch)
        acts_next = active_agents(group, following)
        if acts is None or acts_next is None:
            return 0
        done = agent_flags(group, following, "done")
        if as_team:
            acts = acts.any(-1)
            acts_next = (acts_next & ~agent_flags(group, following, "terminated")).any(-1)
            done = done.all(-1)
        elif self._stand_ins is not None:
            self._stand_ins.compare(agent_rewards(group, following))
            acts = self._stand_ins.covered(acts)
            acts_next = self._stand_ins.covered(acts_next)
        moves = acts.numpy(force=True)
        waits = (~acts_next & ~done).numpy(force=True)
        longest = 0
        for step in range(batch.batch_size[1]):
            has_moved = moves[:, step] | (self._waited > 0)
            self._waited = np.where(has_moved & waits[:, step], self._waited + 1, 0)
            longest = max(longest, int(self._waited.max()))
        return longest
