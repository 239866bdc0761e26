"""Takes a group's minibatches from an `[envs, time]` batch, and has a critic score that batch."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from torchspecs.algorithms.critics.base import ValueNet
from torchspecs.algorithms.gradient import padded_size
from torchspecs.algorithms.returns.advantage import by_agent
from torchspecs.spec.batch import Batch, Key, as_path
from torchspecs.spec.groups import Group

# In a minibatch, the `[*batch, *agents]` flags of what the loss averages over.
COUNTED = ("learner", "counted")
# A critic scores a batch in pieces of this many rows, which stay in the cache.
_ROWS_PER_PASS = 1024


class AgentRows:
    """Minibatches with one row per agent that counts, for a net that sees each agent alone.

    In a game of turns that saves the work on all who wait.

    Args:
        frames: A batch with one axis, that has `COUNTED`.
        pads: Whether to add rows that do not count, so that there are few sizes.
    """

    def __init__(self, group: Group, frames: Batch, *, pads: bool) -> None:
        self._rows = _one_row_per_agent(group, frames)
        self._counted = frames[COUNTED].flatten()
        self._numbers = torch.arange(len(self._counted)).reshape(frames.numel(), -1)
        self._pads = pads

    def rows(self, frames: Tensor) -> Batch:
        """The minibatch of the frames with these indices."""
        everyone = self._numbers.index_select(0, frames).flatten()
        counted = everyone[self._counted.index_select(0, everyone)]
        size = max(padded_size(len(counted)) if self._pads else len(counted), 1)
        # What a waiting agent observes may be NaN, which a weight of 0 would not hide.
        filler = counted[:1] if len(counted) else everyone[:1]
        minibatch = self._rows.rows(torch.cat([counted, filler.expand(size - len(counted))]))
        minibatch[COUNTED] = torch.arange(size) < len(counted)
        return minibatch


def _one_row_per_agent(group: Group, frames: Batch) -> Batch:
    """The entries that have the group's agent axes, as `[frames * agents, ...]`."""
    leading = group.leading_shape(frames)
    axes = len(leading)
    own = {
        key: value.flatten(0, axes - 1)
        for key, value in frames.items()
        if isinstance(value, Tensor) and value.shape[:axes] == leading
    }
    return Batch(own, (math.prod(leading),), {})


def without_following(steps: Batch, kept: Iterable[Key] = ()) -> Batch:
    """The states that were acted in, with their actions and the `kept` entries of "next"."""
    now = [key for key in steps if as_path(key)[0] not in ("next", "collector")]
    return steps.select([*now, *kept])


@torch.no_grad()
def values_around(
    critic: ValueNet, group: Group, steps: Batch, needed: Tensor, needed_next: Tensor
) -> tuple[Tensor, Tensor]:
    """The `[envs, time, *agents]` values before and after each step; maybe 0 where not needed."""
    following = steps.following()
    value = _values(critic, group, without_following(steps), needed)
    # Most next states are the following step's own, whose value is known by now.
    repeats = _repeats(steps, following, critic.in_keys)
    known = by_agent(group, steps, repeats) & needed.roll(-1, 1)
    others = _values(critic, group, following, needed_next & ~known)
    return value, torch.where(known, value.roll(-1, 1), others)


def _values(critic: ValueNet, group: Group, states: Batch, needed: Tensor) -> Tensor:
    rows = states.reshape(states.numel())
    if critic.scores_rows:
        rows = _one_row_per_agent(group, rows.select(critic.in_keys))
    wanted = needed.reshape(rows.numel(), -1)
    values = torch.zeros(wanted.shape, device=wanted.device)
    indices = wanted.any(1).nonzero().flatten()
    for some in indices.split(_ROWS_PER_PASS) if len(indices) else ():
        found = critic(rows.rows(some)).reshape(len(some), -1)
        values = values.to(torch.promote_types(values.dtype, found.dtype))
        values.index_copy_(0, some, found.to(values.dtype))
    return values.reshape(needed.shape)


def _repeats(steps: Batch, following: Batch, keys: Iterable[Key]) -> Tensor:
    """Where these entries after a step equal those before the next one, as `[envs, time]`."""
    same = torch.ones(steps.batch_size, dtype=torch.bool, device=steps.device)
    same[:, -1] = False
    for key in keys:
        equal = (steps[key][:, 1:] == following[key][:, :-1]).unsqueeze(-1).flatten(2)
        same[:, :-1] &= equal.all(-1)
    return same
