"""Finds the runs of consecutive steps in a batch, and follows a move to the agent's next turn."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchspecs.errors import SetupError


class Outcome(NamedTuple):
    """The outcome of each move, as `[*batch, ...]`.

    Attributes:
        reward: The sum of the rewards until the agent's next turn.
        terminated: Whether nothing follows it.
        next_value: The value of that turn.
        known: Whether there was a move, and the batch holds its outcome.
    """

    reward: Tensor
    terminated: Tensor
    next_value: Tensor
    known: Tensor


class Paths(NamedTuple):
    """Runs of consecutive rows of a buffer, each of which counts as one step.

    Attributes:
        rows: `[steps, count]`. A short run repeats its last row.
        weights: The discount of each row, and 0 for a repeat.
        lengths: The number of steps in each run.
    """

    rows: ndarray
    weights: ndarray
    lengths: ndarray

    def summed(self, rewards: ndarray) -> ndarray:
        """The discounted sums of a buffer's `[rows, ...]` rewards."""
        return np.einsum("ij,ij...->j...", self.weights, rewards.take(self.rows, 0))


def spread(value: Tensor, like: Tensor) -> Tensor:
    """Expand `value` along the trailing axes of `like`."""
    return value.reshape(value.shape + (1,) * (like.ndim - value.ndim)).expand(like.shape)


def continued(td: TensorDictBase, keys: Iterable[NestedKey]) -> Tensor:
    """Whether each step is followed, along the last batch axis, by the next one of its episode.

    That is so where its "next" holds what the following step starts from, under every key. So
    rollouts, slices laid end to end and shuffled steps are told apart by their content.
    """
    following, time = td.get("next"), td.ndim - 1
    ended = following.get("done").reshape(td.batch_size)
    steps = td.batch_size[-1] - 1
    pairs = [(following.get(key, None), td.get(key, None)) for key in keys]
    pairs.append((td.get(("collector", "traj_ids"), None),) * 2)
    linked = ~ended[..., :-1]
    for left, right in pairs:
        if isinstance(left, Tensor) and isinstance(right, Tensor):
            left, right = left.narrow(time, 0, steps), right.narrow(time, 1, steps)
            same = (left == right) | (left.isnan() & right.isnan())
            linked = linked & same.unsqueeze(-1).flatten(td.ndim).all(-1)
    return torch.cat([linked, torch.zeros_like(ended[..., :1])], -1)


def after_waiting(
    td: TensorDictBase,
    keys: Iterable[NestedKey],
    step: Outcome,
    acts_next: Tensor,
    done: Tensor,
    *,
    checks: bool,
) -> Outcome:
    """Turn the outcomes of single steps into those of moves, where agents wait for their turn.

    A move whose run ends before that turn comes is not `known`: there is nothing to bootstrap from.
    With `checks`, it raises if the batch seems shuffled.
    """
    if not (step.known & ~acts_next & ~step.terminated).any():
        return step
    done = done | step.terminated
    linked, time = continued(td, keys), td.ndim - 1
    length = td.batch_size[-1]
    steps = spread(torch.arange(length, device=done.device).expand(td.batch_size), done)
    stops = acts_next | done | ~spread(linked, done)
    last = torch.where(stops, steps, length).flip(time).cummin(time).values.flip(time)
    reward = torch.zeros_like(step.reward).scatter_add(time, last, step.reward).gather(time, last)
    terminated, turn_came, ended, next_value = (
        column.gather(time, last) for column in (step.terminated, acts_next, done, step.next_value)
    )
    known = step.known & (terminated | turn_came)
    if not checks:
        return Outcome(reward, terminated, next_value, known)
    lost = step.known & ~known
    breaks = ~(linked | td.get(("next", "done")).reshape(td.batch_size))[..., :-1]
    shuffled = (lost & ~ended).any() and 2 * breaks.sum() >= linked.sum()
    if shuffled or lost.sum() > known.sum():
        raise SetupError(
            f"after {lost.sum()} of this batch's {step.known.sum()} moves the agent waits, and its"
            " next turn is not in the batch. A target needs that turn, so pass runs of consecutive"
            " steps, several turns long: whole rollouts, or samples from a buffer with"
            ' sampler=SliceSampler(slice_len=16, traj_key=("collector", "traj_ids"),'
            " strict_length=False). If the agent is dead, not waiting, set its own"
            ' "terminated" flag.'
        )
    return Outcome(reward, terminated, next_value, known)
