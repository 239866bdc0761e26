"""Keeps the moves whose outcome comes only in a later batch."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchspecs.algorithms.critics.stand_ins import pays_the_dead
from torchspecs.algorithms.replay.turn_gaps import Waits
from torchspecs.algorithms.returns.advantage import active_agents, agent_flags
from torchspecs.policy.actor import Actor
from torchspecs.spec.groups import Group

# While waits are below this share of a batch, few moves are cut off, and no kind of them always.
_SHORT_WAIT = 0.25


class PendingMoves:
    """Puts the steps since the oldest such move in front of the next `[envs, time]` batch.

    Each group's `"to_be_credited"` then marks the moves that no update has learned from.
    """

    def __init__(self, actors: list[Actor]) -> None:
        waiting = [actor for actor in actors if not pays_the_dead(actor)]
        self._groups = [actor.group for actor in actors]
        self._waiting = [actor.group.name for actor in waiting]
        self._waits = [Waits(actor, as_team=False) for actor in waiting]
        self._has_long_waits = False
        self._held: TensorDictBase | None = None

    def joined(self, batch: TensorDictBase) -> TensorDictBase:
        """`batch`, after the steps that are held. It holds those that are still needed."""
        for waits in self._waits:
            self._has_long_waits |= waits.longest_in(batch) > _SHORT_WAIT * batch.shape[1]
        if not self._has_long_waits:
            return batch
        batch = batch.copy()
        for group in self._groups:
            everyone = torch.ones(group.leading_shape(batch), dtype=torch.bool, device=batch.device)
            batch.set(group.key("to_be_credited"), everyone)
        if self._held is not None:
            batch = torch.cat([self._held, batch], 1)
        rest = batch.copy()
        for group in self._groups:
            key = group.key("to_be_credited")
            rest.set(key, batch.get(key) & self._pending(group, batch))
        times = self.due_frames(rest).any(0).nonzero()
        self._held = rest[:, int(times[0]) :].clone() if len(times) else None
        return batch

    def due_frames(self, batch: TensorDictBase) -> Tensor:
        """Which frames of a joined batch have a move that is due, as `[envs, time]`."""
        due = [batch.get(group.key("to_be_credited")) for group in self._groups]
        return torch.cat([flags.reshape(*batch.shape, -1) for flags in due], -1).any(-1)

    def _pending(self, group: Group, batch: TensorDictBase) -> Tensor:
        following = batch.get("next")
        done = agent_flags(group, following, "done")
        acts = active_agents(group, batch)
        acts_next = active_agents(group, following)
        if acts is None or acts_next is None or group.name not in self._waiting:
            return torch.zeros_like(done)
        later_turns = (acts_next | done).flip(1).cumsum(1).flip(1)
        return acts & (later_turns == 0)
