"""Keeps the moves whose outcome comes only in a later batch."""

import torch
from torch import Tensor

from torchspecs.algorithms.returns.advantage import active_agents, agent_flags
from torchspecs.kernels.scan import scan_backward, scan_forward
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import Group

# While waits are below this share of a batch, few moves are cut off, and no kind of them always.
_SHORT_WAIT = 0.25


class PendingMoves:
    """Puts the steps since the oldest such move in front of the next `[envs, time]` batch.

    Args:
        groups: Those whose inactive agents wait for their turn.
    """

    def __init__(self, groups: list[Group]) -> None:
        self._groups = groups
        self._waited: dict[str, Tensor] = {}
        self._has_long_waits = False
        self._held: Batch | None = None
        self._held_moves: dict[str, Tensor] = {}

    def joined(self, batch: Batch) -> tuple[Batch, dict[str, Tensor]]:
        """`batch` after the steps that were held, and the moves of those that are still due.

        The moves are `[envs, held time, *agents]` flags, by group. It holds the steps that the next
        batch will need.
        """
        groups = [group for group in self._groups if group.active_key in batch]
        if not self._has_long_waits:
            waits = [self._longest_wait(group, batch) for group in groups]
            self._has_long_waits = max(waits, default=0) > _SHORT_WAIT * batch.batch_size[1]
        if not self._has_long_waits:
            return batch, {}
        due = self._held_moves
        steps = batch if self._held is None else _concatenated(self._held, batch)
        self._hold(steps, {group.name: _cut_off(group, steps) for group in groups})
        return steps, due

    def drop(self) -> None:
        """Forget the moves that wait: their episodes were broken off, so no outcome will come."""
        self._waited = {}
        self._held = None
        self._held_moves = {}

    def _longest_wait(self, group: Group, batch: Batch) -> int:
        """The most steps that a move has waited for its outcome, in earlier batches too."""
        moves, waits = _moves_and_waits(group, batch)
        before = self._waited.get(group.name, torch.zeros_like(waits[0], dtype=torch.int64))
        is_owed = scan_forward(moves & waits, waits, before > 0)
        waited = scan_forward(is_owed.long(), is_owed, before)
        self._waited[group.name] = waited[-1]
        return int(waited.max())

    def _hold(self, steps: Batch, moves: dict[str, Tensor]) -> None:
        envs, length = steps.batch_size
        by_time = [flags.transpose(0, 1).reshape(length, -1) for flags in moves.values()]
        times = torch.cat(by_time, 1).any(1).nonzero()
        self._held = None
        self._held_moves = {}
        if len(times):
            start = int(times[0])
            self._held = steps.map(lambda value: value[:, start:].clone(), (envs, length - start))
            self._held_moves = {name: flags[:, start:] for name, flags in moves.items()}


def _moves_and_waits(group: Group, steps: Batch) -> tuple[Tensor, Tensor]:
    """As `[time, envs, *agents]`: who moves in a step, and who still waits after it."""
    following = steps.following()
    acts = active_agents(group, steps)
    acts_next = active_agents(group, following)
    assert acts is not None
    assert acts_next is not None
    waits = ~(acts_next | agent_flags(group, following, "done"))
    return acts.transpose(0, 1), waits.transpose(0, 1)


def _cut_off(group: Group, steps: Batch) -> Tensor:
    """The moves after which the agent waits until the last step, as `[envs, time, *agents]`."""
    moves, waits = _moves_and_waits(group, steps)
    has_outcome = scan_backward(~waits, torch.ones_like(waits))
    return (moves & ~has_outcome).transpose(0, 1)


def _concatenated(first: Batch, second: Batch) -> Batch:
    entries = {key: torch.cat([first[key], value], 1) for key, value in second.items()}
    envs, length = second.batch_size
    return Batch(entries, (envs, first.batch_size[1] + length), second.agent_axes)
