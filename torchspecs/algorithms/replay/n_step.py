"""Decides how many steps of rewards each Q-learning target sums before it bootstraps."""

from typing import cast

import numpy as np
import torch
from numpy import ndarray
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchspecs.masks.constraints import read_constraints
from torchspecs.policy.actor import Actor
from torchspecs.policy.q_policy import best_choices, value_of

MOST_STEPS = 3


def spans(actors: list[Actor], batch: TensorDictBase) -> ndarray:
    """For each frame of an `[envs, time]` batch, the most steps that its target may cover.

    It stops at the end of the batch or of an episode, and where an agent comes or goes.
    """
    (envs, steps), following = batch.shape, batch.get("next")

    def read(td: TensorDictBase, key: NestedKey) -> ndarray:
        return td.get(key).numpy(force=True).reshape(envs, steps, -1)

    joins = ~read(following, "done")[:, :-1, 0]
    for group in (actor.group for actor in actors):
        for key in (group.active_key, *[group.key("done")] * bool(group.prefix)):
            if batch.get(key, None) is not None:
                joins &= (read(batch, key) == read(following, key)).all(-1)[:, :-1]
    span = np.ones((envs, steps), np.int8)
    for _ in range(MOST_STEPS - 1):
        span[:, :-1] = 1 + joins * span[:, 1:]
    return span


@torch.no_grad()
def is_greedy(actors: list[Actor], steps: TensorDictBase) -> ndarray:
    """For each stored step, whether today's nets rank every active agent's action first.

    Only then are its rewards those of the greedy policy. The net that collected it cannot tell:
    its mistakes would stay in the targets for as long as the buffer holds them.
    """
    greedy = np.ones(len(steps), bool)
    for actor in actors:
        group, constraints = actor.group, read_constraints(actor.group, steps)
        shown = (
            actor.mask_before_draw(steps, constraints) if actor.net.reads_mask else constraints.mask
        )
        values = actor.net(steps, shown)[0]
        # The stored mask already holds what hooks and Dependent rules said of this action.
        searches = constraints.joint is not None and not actor.dependent
        masks = actor.branch_masks(steps, constraints) if searches else None
        best = best_choices(values, group.branches, constraints, masks).choices
        taken = group.read_actions(steps).discrete
        own = value_of(values, taken, group.branches) >= value_of(values, best, group.branches)
        if (acts := cast(Tensor | None, steps.get(group.active_key, None))) is not None:
            own = own | ~acts.reshape(own.shape)
        greedy &= own.reshape(len(steps), -1).all(-1).numpy(force=True)
    return greedy
