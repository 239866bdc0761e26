"""Takes a group's minibatches from an `[envs, time]` batch, and has a critic score that batch."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchspecs._compat.torch_modules import is_unaltered
from torchspecs.algorithms.critics.base import ValueNet
from torchspecs.algorithms.gradient import padded_size
from torchspecs.algorithms.returns.advantage import by_agent
from torchspecs.distributions.arguments import upcast
from torchspecs.networks.mlp import DefaultNetwork
from torchspecs.networks.shaped.base import ShapedNet
from torchspecs.policy.stochastic_actor import StochasticActor
from torchspecs.spec.batch import Batch, Key, as_path
from torchspecs.spec.groups import Group

# In a minibatch, the `[*batch, *agents]` flags of what the loss averages over.
COUNTED = ("learner", "counted")
# A critic scores a batch in pieces of this many rows, which stay in the cache.
_ROWS_PER_PASS = 1024
# Of wide rows, such as images, it takes fewer: up to this many entries, but at least 64 rows.
_ENTRIES_PER_PASS = 2**20
# An accelerator's pieces only have to fit in its memory.
_STATES_PER_ACCELERATED_PASS = 4096
# Layers that work along the last axis alone.
_ROW_LAYERS = {nn.Sequential, nn.Linear, nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU}


class Rows:
    """What a loss reads of a batch. A minibatch is a set of indices along its first axis."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def indices(self, chosen: Tensor) -> Tensor:
        """The rows of `batch` that belong to these frames, or envs."""
        return chosen


class AgentRows(Rows):
    """One row per agent that counts, for a net that sees each agent alone.

    In a game of turns that saves the work on all who wait.

    Args:
        frames: A batch with one axis, that has `COUNTED`.
        pads: Whether to fill a minibatch up with a row that does not count, to have few sizes.
    """

    def __init__(self, group: Group, frames: Batch, *, pads: bool) -> None:
        counted = frames[COUNTED].reshape(frames.numel(), -1)
        kept = counted.flatten().nonzero().flatten()
        # What a waiting agent observes may be NaN, which a weight of 0 would not hide.
        filler = kept[:1] if len(kept) else kept.new_zeros(1)
        super().__init__(_one_row_per_agent(group, frames).rows(torch.cat([kept, filler])))
        self.batch[COUNTED] = torch.arange(len(kept) + 1) < len(kept)
        self._filler = len(kept)
        self._counted = counted
        self._rows = counted.flatten().cumsum(0).reshape(counted.shape) - 1
        self._pads = pads

    def indices(self, chosen: Tensor) -> Tensor:
        rows = self._rows.index_select(0, chosen).masked_select(
            self._counted.index_select(0, chosen)
        )
        size = max(padded_size(len(rows)) if self._pads else len(rows), 1)
        return pad(rows, (0, size - len(rows)), value=self._filler)


def row_actor(actor: StochasticActor) -> StochasticActor | None:
    """The actor for `AgentRows`; None unless it is known to see each agent alone."""
    net = actor.net.net
    is_plain = all(type(part) in _ROW_LAYERS and is_unaltered(part) for part in net.modules())
    if actor.has_dependent_branches or not (
        is_plain or isinstance(net, DefaultNetwork | ShapedNet)
    ):
        return None
    return replace(actor.for_export(()), validate=actor.validate)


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
    now = [key for key in steps if as_path(key)[0] != "next"]
    return steps.select([*now, *kept])


@torch.no_grad()
def values_around(
    critic: ValueNet, group: Group, steps: Batch, needed: Tensor, needed_next: Tensor
) -> tuple[Tensor, Tensor]:
    """The `[envs, time, *agents]` values before and after each step, where they are needed."""
    following = steps.following()
    if not needed.is_cpu:  # Picking out the states would make the host wait.
        now = _all_values(critic, without_following(steps), needed)
        return now, _all_values(critic, following, needed_next)
    value = _values(critic, group, without_following(steps), needed)
    # Most next states are the following step's own, whose value is known by now.
    repeats = _repeats(steps, following, critic.in_keys)
    known = by_agent(group, steps, repeats) & needed.roll(-1, 1)
    others = _values(critic, group, following, needed_next & ~known)
    return value, torch.where(known, value.roll(-1, 1), others)


def _all_values(critic: ValueNet, states: Batch, needed: Tensor) -> Tensor:
    rows = states.reshape(states.numel())
    pieces = torch.arange(rows.numel(), device=needed.device).split(_STATES_PER_ACCELERATED_PASS)
    found = upcast(torch.cat([critic(rows.rows(some)) for some in pieces]))
    return torch.where(needed, found.reshape(needed.shape), 0)


def _values(critic: ValueNet, group: Group, states: Batch, needed: Tensor) -> Tensor:
    rows = states.reshape(states.numel())
    if critic.scores_rows:
        rows = _one_row_per_agent(group, rows.select(critic.in_keys))
    wanted = needed.reshape(rows.numel(), -1).any(1).nonzero().flatten()
    if not len(wanted):
        return torch.zeros_like(needed, dtype=torch.float32)
    width = sum(math.prod(rows[key].shape[1:]) for key in critic.in_keys if key in rows)
    size = min(max(_ENTRIES_PER_PASS // max(width, 1), 64), _ROWS_PER_PASS)
    found = upcast(torch.cat([critic(rows.rows(some)) for some in wanted.split(size)]))
    values = found.new_zeros(rows.numel(), *found.shape[1:])
    return values.index_copy(0, wanted, found).reshape(needed.shape)


def _repeats(steps: Batch, following: Batch, keys: Iterable[Key]) -> Tensor:
    """Where these entries after a step equal those before the next one, as `[envs, time]`."""
    same = torch.ones(steps.batch_size, dtype=torch.bool, device=steps.device)
    same[:, -1] = False
    for key in keys:
        equal = (steps[key][:, 1:] == following[key][:, :-1]).unsqueeze(-1).flatten(2)
        if equal.numel():
            same[:, :-1] &= equal.view(torch.uint8).amin(-1).bool()  # `all` is far slower.
    return same
