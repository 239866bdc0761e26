"""Lets a policy act in an env that is on another device."""

from functools import partial

import torch

from torchspecs.envs.collect import Act
from torchspecs.spec.batch import Batch


def acting_on(device: torch.device, act: Act, env_device: torch.device | None) -> Act:
    """`act`, which works on `device`, for an env's states: one transfer each way per step."""
    if device == (env_device or torch.device("cpu")):
        return act
    return partial(_act_elsewhere, device, act)


def _act_elsewhere(device: torch.device, act: Act, state: Batch) -> Batch:
    sent = state.to(device)
    acted = act(sent.copy())
    written = acted.select(key for key, value in acted.items() if value is not sent.get(key))
    return state.like({**state, **written.to(state.device)})
