"""n-step targets: a frame's transition goes on for as long as the agents acted greedily.

A window is a frame with the steps after it. Windows are `[length, count]`, and one that must end
early repeats its last step.
"""

from collections.abc import Iterable
from functools import reduce
from itertools import accumulate
from operator import and_

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchspecs.algorithms.replay.buffer import N_STEP_LIMIT_KEY, Replay
from torchspecs.algorithms.returns.advantage import active_agents
from torchspecs.algorithms.steps import N_STEP_KEY, spread
from torchspecs.policy.actor import Actor
from torchspecs.policy.choice import best_choices, value_of
from torchspecs.spec.batch import Batch, Key, as_path, next_key
from torchspecs.spec.groups import Group


def n_step_limits(groups: Iterable[Group], batch: Batch, most: int) -> ndarray:
    """For each frame of an `[envs, time]` batch, the `most` steps that its target may cover.

    It stops at the end of the batch or of an episode, and where an agent comes or goes.
    """

    def read(key: Key) -> ndarray:
        return batch[key].numpy(force=True).reshape(*batch.batch_size, -1)[:, :-1]

    joins_next = ~read(("next", "done"))[..., 0]
    for group in groups:
        keys = [group.active_key, group.key("done")] if group.prefix else [group.active_key]
        for key in keys:
            if key in batch:
                joins_next &= (read(key) == read(next_key(key))).all(-1)
    limits = np.ones(batch.batch_size, np.int8)
    for _ in range(most - 1):
        limits[:, :-1] = 1 + joins_next * limits[:, 1:]
    return limits


def window_rows(replay: Replay, rows: ndarray, length: int) -> ndarray:
    """The `[..., length, count]` rows of the windows that start at `[..., count]` rows."""
    first = rows[..., None, :]
    last = replay.n_step.take(first) - 1
    return replay.later(first, np.minimum(np.arange(length)[:, None], last))


def greedy_transitions(actors: list[Actor], windows: Batch, gamma: float) -> Batch:
    """Each window as one step, as from TorchRL's `MultiStep`, up to its first action not greedy.

        r = r_0 + gamma r_1 + ... + gamma^(n - 1) r_(n - 1),  s' = s_n

    The first action may be any: it is the one whose value is learned. `windows` are rows of a
    buffer's `columns`.
    """
    length, count = windows.batch_size
    stored = windows.select(key for key in windows if key != N_STEP_LIMIT_KEY)
    transitions = stored.map(lambda value: value[0], (count,))
    if length == 1:
        return transitions
    later = stored.map(lambda value: value[1:].flatten(0, 1), ((length - 1) * count,))
    limits = windows[N_STEP_LIMIT_KEY][0].long()
    greedy = is_greedy(actors, later).reshape(length - 1, count)
    # For each later step, whether the transition covers it.
    covered = list(accumulate((each & (limits > k) for k, each in enumerate(greedy, 1)), and_))
    last = reduce(torch.add, [each.long() for each in covered])
    last_rows = last * count + torch.arange(count, device=last.device)
    reward_keys = [next_key(key) for key in actors[0].spec.reward_spec.keys(True, True)]
    for key, value in stored.items():
        if key in reward_keys:
            transitions[key] = _discounted_sum(value.float(), covered, gamma)
        elif as_path(key)[0] == "next":
            transitions[key] = value.flatten(0, 1).index_select(0, last_rows)
    transitions[N_STEP_KEY] = last + 1
    return transitions


def _discounted_sum(rewards: Tensor, covered: list[Tensor], gamma: float) -> Tensor:
    """The first of `[length, count, ...]` rewards, and the later ones that are `covered`."""
    total, *later = rewards
    for step, (reward, counts) in enumerate(zip(later, covered, strict=True), 1):
        total = total + gamma**step * reward * spread(counts, reward)
    return total


@torch.no_grad()
def is_greedy(actors: list[Actor], steps: Batch) -> Tensor:
    """For each of `[count]` steps, whether today's nets rank every active agent's action first.

    Only then are its rewards those of the greedy policy. The net that collected it cannot tell:
    its mistakes would stay in the targets for as long as the buffer holds them.
    """
    by_group = []
    for actor in actors:
        group = actor.group
        q, constraints = actor.stored_scores(steps)
        # The stored mask already holds what hooks and Dependent rules said of this action.
        searches = constraints.joint is not None and not actor.dependent
        masks = actor.branch_masks(steps, constraints) if searches else None
        best = best_choices(q, group.branches, constraints, masks).choices
        taken = group.read_actions(steps).discrete
        greedy = value_of(q, taken, group.branches) >= value_of(q, best, group.branches)
        active = active_agents(group, steps)
        if active is not None:
            greedy = greedy | ~active
        by_group.append(greedy.flatten(1).all(-1) if group.agent_shape else greedy)
    return reduce(and_, by_group)
