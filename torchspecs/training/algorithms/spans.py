"""Decides how many steps of rewards each Q-learning target sums before it bootstraps."""

import numpy as np
from numpy import ndarray
from tensordict import NestedKey, TensorDictBase

from torchspecs.actions.branch_arrays import branch_arrays
from torchspecs.policies.actor import Actor

MOST_STEPS = 3


def spans(actors: list[Actor], batch: TensorDictBase) -> ndarray:
    """For each frame of an `[envs, time]` batch, the number of steps that its target covers.

    It stops at the end of the batch or of an episode, where an agent comes or goes, and before a
    step on which one explored, whose rewards are not the greedy policy's.
    """
    (envs, steps), following = batch.shape, batch.get("next")

    def read(td: TensorDictBase, key: NestedKey) -> ndarray:
        return td.get(key).numpy(force=True).reshape(envs, steps, -1)

    joins = ~read(following, "done")[:, :-1, 0]
    for actor in actors:
        group = actor.group
        for key in (group.active_key, *[group.key("done")] * bool(group.prefix)):
            if batch.get(key, None) is not None:
                joins &= (read(batch, key) == read(following, key)).all(-1)[:, :-1]
        values = batch.get(group.key("action_value")).float().numpy(force=True).ravel()
        masked = np.where(read(batch, group.mask_key).ravel(), values, -np.inf)
        starts = branch_arrays(group.branches, len(values) // group.spec.mask_size).starts
        choices = group.read_actions(batch).discrete.numpy(force=True).ravel()
        greedy = masked[starts + choices] >= np.maximum.reduceat(masked, starts)
        greedy = greedy.reshape(envs, steps, -1, len(group.branches)).all(-1)
        if batch.get(group.active_key, None) is not None:
            greedy |= ~read(batch, group.active_key)
        joins &= greedy.all(-1)[:, 1:]
    span = np.ones((envs, steps), np.int8)
    for _ in range(MOST_STEPS - 1):
        span[:, :-1] = 1 + joins * span[:, 1:]
    return span
