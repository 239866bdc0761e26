"""Puts stored weights into a policy and its critics, or says why they do not fit."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from torchspecs.algorithms.base import Algorithm
from torchspecs.errors import RunError
from torchspecs.networks.shaped.places import ByPlace
from torchspecs.policy.critic import Critic
from torchspecs.torchrl.policies.base import PolicyBase, actors_of

# A state dict. That of a user's module may hold any extra state.
Weights = dict[str, Any]


def load_weights(target: nn.Module | Algorithm[Any], weights: Weights) -> None:
    """Load stored weights, or say that the run does not fit."""
    if isinstance(target, PolicyBase):
        had = _normalizes(weights)
        if had != _normalizes(target.state_dict()):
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


def critic_weights(policy: PolicyBase) -> list[Weights | None]:
    """Each group's critic's state dict, as a checkpoint holds them."""
    critics = (actor.critic for actor in actors_of(policy))
    return [None if critic is None else critic.state_dict() for critic in critics]


def load_critics(policy: PolicyBase, stored: Sequence[Weights | None]) -> None:
    """Load one state dict per group."""
    for actor, weights in zip(actors_of(policy), stored, strict=True):
        if actor.critic is not None and weights is not None:
            load_weights(actor.critic, weights)


def load_critics_that_fit(policy: PolicyBase, stored: Sequence[Weights | None]) -> list[str]:
    """`load_critics`, for those whose layers are as stored. Returns the other groups' names."""
    others = []
    for actor, weights in zip(actors_of(policy), stored, strict=True):
        if actor.critic is not None and weights and _fits(actor.critic, weights):
            load_weights(actor.critic, weights)
        else:
            others.append(actor.group.name)
    return others


def _fits(critic: Critic, weights: Weights) -> bool:
    own = critic.state_dict()
    parts = critic.named_modules(remove_duplicate=False)
    any_rows = {f"{name}.weight" for name, part in parts if isinstance(part, ByPlace)}
    if own.keys() != weights.keys():
        return False
    for key, weight in own.items():
        first_axis = 1 if key in any_rows else 0
        if not is_lazy(weight) and weight.shape[first_axis:] != weights[key].shape[first_axis:]:
            return False
    return True
