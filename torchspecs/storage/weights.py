"""Puts stored weights into a policy and its critics, or says why they do not fit."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from torchspecs.algorithms.base import Algorithm
from torchspecs.errors import RunError
from torchspecs.networks.shaped.places import ByPlace
from torchspecs.policy.base import PolicyBase, actors_of
from torchspecs.policy.critic import Critic


def load_weights(target: nn.Module | Algorithm[Any], weights: dict[str, Any]) -> None:
    """Load stored weights, or say that the run does not fit."""
    if isinstance(target, PolicyBase):
        had, has = _normalizes(weights), _normalizes(target.state_dict())
        if had != has:
            raise RunError(
                f"these weights were trained on {'normalised' if had else 'raw'} observations, and"
                " would compute something else on others. Leave `normalize` out."
            )
    try:
        target.load_state_dict(weights)
    except (RuntimeError, ValueError) as error:
        detail = " ".join(str(error).split("\n")[1:2]).strip() or error
        raise RunError(
            "this run does not fit the env or net: its weights are for other observations or"
            f" layers. {detail}"
        ) from error
    if isinstance(target, Critic):
        target.is_stale = False


def _normalizes(keys: Iterable[str]) -> bool:
    return any(key.split(".")[2:3] == ["normalizer"] for key in keys)


def load_critics(policy: PolicyBase, stored: Sequence[Any]) -> None:
    """Load one state dict per group."""
    for actor, weights in zip(actors_of(policy), stored, strict=True):
        if actor.critic is not None:
            load_weights(actor.critic, weights)


def load_critics_that_fit(policy: PolicyBase, stored: Sequence[Any]) -> list[str]:
    """`load_critics`, for those whose layers are as stored. Returns the other groups' names."""
    others = []
    for actor, weights in zip(actors_of(policy), stored, strict=True):
        if actor.critic is not None and weights and _fits(actor.critic, weights):
            load_weights(actor.critic, weights)
        else:
            others.append(actor.group.name)
    return others


def _fits(critic: Critic, weights: Mapping[str, Any]) -> bool:
    own = critic.state_dict()
    parts = critic.named_modules(remove_duplicate=False)
    any_rows = {f"{name}.weight" for name, part in parts if isinstance(part, ByPlace)}
    return own.keys() == weights.keys() and all(
        nn.parameter.is_lazy(value)
        or value.shape[key in any_rows :] == weights[key].shape[key in any_rows :]
        for key, value in own.items()
    )
