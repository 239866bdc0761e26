"""Keeps the return of an unfinished episode out of an experiment's figures."""

from collections.abc import Callable

import torch
from tensordict import NestedKey, TensorDictBase

from torchspecs._compat.python import warn_caller


def log_whole_episodes(
    log_evaluation: Callable[..., None],
    reward_keys: list[NestedKey],
    rollouts: list[TensorDictBase],
    **options: object,
) -> None:
    """Call the logger's `log_evaluation`, with NaN for the rewards of an episode that was cut."""
    cut = [rollout for rollout in rollouts if not rollout.get(("next", "done")).any()]
    if cut:
        warn_caller(
            f"{len(cut)} of {len(rollouts)} evaluation episodes did not end in {len(cut[0])} steps,"
            " so their return is NaN. Give the env a step limit, such as"
            " gymnasium.wrappers.TimeLimit(env, steps), and the evaluation will last that long."
        )
    for rollout in cut:
        following = rollout.get("next")
        for key in reward_keys:
            following.set(key, torch.full_like(following.get(key), torch.nan))
    log_evaluation(rollouts, **options)
