"""Counts episodes in an env that never ends, whose agents each restart on their own."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchspecs.algorithms.returns.advantage import active_agents, agent_flags
from torchspecs.evaluation.tally import Endings, Episode, GroupEpisodes
from torchspecs.spec.groups import Group


class Tickets:
    """Numbers the first episodes to begin, whose lengths thus have no say in which ones count.

    Attributes:
        held: The numbers of each agent's episodes, by its group's name and its row.
        finished: How many of the first ones have all ended.
    """

    def __init__(self, groups: Iterable[Group], total: int) -> None:
        self._groups, self.total, self._dealt, self.finished = list(groups), total, 0, 0
        self.held: dict[tuple[str, int], list[int]] = defaultdict(list)
        self._running: set[tuple[str, int]] = set()
        self._ended: set[int] = set()

    def deal(self, batch: TensorDictBase) -> None:
        """To the episodes that begin in a `[1, time]` batch."""
        events = []
        for group in self._groups if self._dealt < self.total else ():
            done = agent_flags(group, batch.get("next"), "done")[0]
            acts = active_agents(group, batch)
            acts = torch.ones_like(done) if acts is None else acts[0]
            for ends, flags in enumerate((acts, done)):
                events += [(time, ends, row, group.name) for time, row in flags.nonzero().tolist()]
        for _, ends, row, name in sorted(events):  # By row before name, so that groups take turns.
            if ends:
                self._running.discard((name, row))
            elif (name, row) not in self._running and self._dealt < self.total:
                self._running.add((name, row))
                self.held[name, row].append(self._dealt)
                self._dealt += 1

    def collect(self, ticket: int) -> None:
        """Note that its episode has ended."""
        self._ended.add(ticket)
        while self.finished in self._ended:
            self.finished += 1


class TicketedEpisodes(GroupEpisodes):
    """One group's episodes that have a ticket. Each is a round of its own, of that number."""

    def __init__(
        self, tickets: Tickets, group: Group, quota: Tensor, endings: Endings, *, has_missions: bool
    ) -> None:
        super().__init__(group, quota, endings, has_missions=has_missions)
        self._tickets = tickets

    def _counted(self, ended: Tensor, *, cut: bool) -> list[Episode]:
        held = [self._tickets.held[self.group.name, row] for row in range(ended.shape[-1])]
        self.quota = self.played.new_tensor([list(map(len, held))])
        episodes = super()._counted(ended, cut=cut)
        episodes = [each._replace(number=held[each.agent][each.number]) for each in episodes]
        for each in episodes:
            self._tickets.collect(each.number)
        return episodes

    def by_env(self) -> Tensor:
        return self.played.new_tensor([self._tickets.finished])

    def needs_more(self, td: TensorDictBase) -> bool:
        return self._tickets.finished < self._tickets.total
