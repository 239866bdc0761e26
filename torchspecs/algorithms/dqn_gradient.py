"""The gradient of the double DQN loss, written out by hand."""

import copy
import math
from collections.abc import Mapping
from functools import reduce
from itertools import accumulate
from typing import Self

import numpy as np
from numpy import ndarray
from tensordict import NestedKey

from torchspecs.algorithms.critics.stand_ins import pays_the_dead
from torchspecs.algorithms.returns.sequences import Paths
from torchspecs.kernels.branch_arrays import all_true
from torchspecs.kernels.dense import DenseNet
from torchspecs.policy.actor import Actor
from torchspecs.spec.batch import as_path
from torchspecs.torchrl.losses.dqn import MaskedDQNLoss

# By key, the `[frames, ...]` values of stored steps.
Columns = Mapping[tuple[str, ...], ndarray]


class FusedDQN:
    """`MaskedDQNLoss` with `double_dqn` and a squared error, in NumPy, on a buffer's own arrays.

    It takes an MLP, independent branches under the env's mask alone, and agents that never wait.

    Attributes:
        parameters: Those that it trains.
    """

    def __init__(
        self, actor: Actor, gamma: float, nets: tuple[DenseNet, DenseNet], columns: Columns
    ) -> None:
        self._group, self._gamma, self._columns = actor.group, gamma, columns
        self._online, self._target = nets
        self._pays_the_dead = pays_the_dead(actor)
        self._inputs, self._agents = actor.net.in_keys, math.prod(actor.group.agent_shape)
        ends = list(accumulate(actor.group.branches))
        self._branches = [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]
        self._starts = np.array([branch.start for branch in self._branches])
        self.parameters = [weight for weight in actor.net.parameters() if weight.requires_grad]
        for net in nets:
            net.expect_few_shapes(True)

    @classmethod
    def of(cls, actor: Actor, loss: MaskedDQNLoss, columns: Columns) -> Self | None:
        """None unless it fits. It sees changes to the weights until they are moved."""
        group, net = actor.group, actor.net
        only_env_mask = group.mask_key in actor.narrowing.env_keys and not actor.keeps_history
        plain = only_env_mask and group.stores_indices and not actor.idle
        if not (plain and (online := net.on_arrays(actor.spec))):
            return None
        twin = copy.deepcopy(net, {id(shared): shared for shared in (net.normalizer, group)})
        for name, weight in twin.named_parameters():
            weight.data = loss.target_value_network_params.get(tuple(name.split("."))).data
        target = twin.on_arrays(actor.spec)
        return cls(actor, loss.gamma, (online, target), columns) if target else None

    def _take(self, frames: ndarray, key: NestedKey, *, following: bool = False) -> ndarray | None:
        column = self._columns.get(("next",) * following + as_path(key))
        return None if column is None else column.take(frames, 0)

    def _by_agent(self, frames: ndarray, key: NestedKey, *, following: bool) -> ndarray | None:
        """An entry with one value per agent, or one for all, as `[rows]`."""
        if (value := self._take(frames, key, following=following)) is None:
            return None
        value = value.ravel()
        return value if len(value) == len(frames) * self._agents else value.repeat(self._agents)

    def _flag(self, frames: ndarray, name: str) -> ndarray:
        keys = dict.fromkeys([name, self._group.key(name)])
        flags = (self._by_agent(frames, key, following=True) for key in keys)
        return reduce(np.logical_or, [flag for flag in flags if flag is not None])

    def _counted(self, frames: ndarray, ends: ndarray, terminated: ndarray) -> ndarray | None:
        """The rows whose value is learned, and whose outcome is known; None for all."""
        group, flags = self._group, []
        if group.prefix:
            before = self._by_agent(frames, group.key("done"), following=False)
            after = self._by_agent(ends, group.key("done"), following=True)
            flags += [] if before is None or after is None else [~(before & after)]
        acts = self._by_agent(frames, group.active_key, following=False)
        if acts is not None and not self._pays_the_dead:
            flags += [acts, terminated | self._by_agent(ends, group.active_key, following=True)]
        return reduce(np.logical_and, flags) if flags else None

    def _next_value(self, frames: ndarray) -> ndarray:
        inputs = [self._columns["next", *as_path(key)].take(frames, 0) for key in self._inputs]
        ranked, values = self._online.forward(inputs), self._target.forward(inputs)
        mask = self._columns["next", *as_path(self._group.mask_key)].take(frames, 0)
        mask, rows = mask.reshape(ranked.shape), np.arange(len(ranked))
        total = np.zeros(len(ranked), values.dtype)
        for branch in self._branches:
            best = np.where(mask[:, branch], ranked[:, branch], -np.inf).argmax(1)
            if not all_true(allowed := mask[rows, best + branch.start]):
                # Where an episode is cut off, nothing need be allowed.
                best = np.where(allowed, best, ranked[:, branch].argmax(1))
            total += values[rows, best + branch.start]
        return total

    def _with_stand_ins(self, next_value: ndarray, frames: ndarray) -> ndarray:
        """As `StandIns.values`. The dead that have none wait, and so never get here."""
        if not self._pays_the_dead:
            return next_value
        alive = self._by_agent(frames, self._group.active_key, following=True)
        if alive is None:
            return next_value
        living = alive.reshape(len(frames), -1)
        total = np.where(living, next_value.reshape(living.shape), 0).sum(1)
        mean = (total / living.sum(1).clip(min=1)).repeat(self._agents)
        return np.where(alive | ~living.any(1).repeat(self._agents), next_value, mean)

    def _choices(self, frames: ndarray) -> ndarray:
        """The stored actions, as `[rows, branches]`."""
        parts = (self._columns[as_path(key)].take(frames, 0) for key in self._group.action_keys)
        by_row = [part.reshape(len(frames) * self._agents, -1) for part in parts]
        return np.concatenate(by_row, 1, dtype=np.int64, casting="unsafe")

    def is_greedy(self, frames: ndarray) -> ndarray:
        """For each frame, whether the net ranks every active agent's stored action first."""
        group, columns = self._group, self._columns
        values = self._online.forward([columns[as_path(k)].take(frames, 0) for k in self._inputs])
        mask = columns[as_path(group.mask_key)].take(frames, 0).reshape(values.shape)
        best = np.maximum.reduceat(np.where(mask, values, -np.inf), self._starts, 1)
        taken = values[np.arange(len(values))[:, None], self._choices(frames) + self._starts]
        greedy = (taken >= best).all(1)
        if (acts := self._by_agent(frames, group.active_key, following=False)) is not None:
            greedy |= ~acts
        return greedy.reshape(len(frames), -1).all(1)

    @np.errstate(all="ignore")
    def backward(self, paths: Paths, divisor: float) -> float:
        """Add to each `grad`, with the rewards divided by `divisor`, and return the loss."""
        group, columns = self._group, self._columns
        frames, ends, own = paths.rows[0], paths.rows[-1], ("next", *group.prefix, "reward")
        reward = paths.summed(columns[own if own in columns else ("next", "reward")]) / divisor
        terminated = self._flag(ends, "terminated")
        future = self._with_stand_ins(self._next_value(ends), ends)
        future = np.where(terminated, 0, future).reshape(len(frames), -1)
        discount = self._gamma ** paths.lengths[:, None].astype(np.float64)
        target = (reward.reshape(len(frames), -1) + discount * future).ravel()
        inputs = [columns[as_path(key)].take(frames, 0) for key in self._inputs]
        values = self._online.forward(inputs, learning=True)
        choices = self._choices(frames)
        count, counted = len(values), self._counted(frames, ends, terminated)
        if counted is not None:
            count, choices = max(int(counted.sum()), 1), choices * counted[:, None]
        taken = np.arange(len(values))[:, None], choices + self._starts
        error = values[taken].sum(1) - target
        error = error if counted is None else np.where(counted, error, 0)
        gradient = np.zeros_like(values)
        gradient[taken] = error[:, None] * (2 / count)
        self._online.backward(gradient)
        return float(error.dot(error)) / count
