"""Lets a group's net load the weights of earlier releases, which read their env otherwise."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from torchspecs.errors import RunError
from torchspecs.networks.mlp import DEFAULT_HIDDEN, DefaultNetwork, output_size
from torchspecs.networks.recurrent import RecurrentNetwork
from torchspecs.networks.shaped.candidate import CandidateNet
from torchspecs.networks.shaped.grid import GridNet
from torchspecs.policy.action_distribution import WIDEST_SCALED
from torchspecs.spec.branches import stands_for_unbounded
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec

if TYPE_CHECKING:
    from torchspecs.policy.group_net import GroupNet

Build = Callable[[Spec, Group, nn.Module, str], "GroupNet"]
# The first release scaled outputs to a range such as -1e10 to 1e10. Newer weights take that range
# for none, and say so by this entry.
_UNSCALED = "unscaled_outputs"


def follow_old_weights(net: "GroupNet", spec: Spec, build: Build) -> None:
    """Register the hooks that `net` needs in this env. `build` is `group_net`."""
    group = net.group
    if spec.form(group).own_names:
        net.register_load_state_dict_pre_hook(partial(_follow_inputs, spec, build))
    ranges = zip(group.spec.low, group.spec.high, strict=True)
    if any(stands_for_unbounded(low, high) and high - low < WIDEST_SCALED for low, high in ranges):
        net.register_buffer(_UNSCALED, torch.ones((), device=spec.device))
        net.register_load_state_dict_pre_hook(_follow_scaling)


def advice_on_inputs(spec: Spec, group: Group) -> str:
    """The end of an error about a net that may have been built without some observations."""
    names = spec.form(group).own_names
    if not names:
        return ""
    return (
        f" The env's own {', '.join(map(repr, names))} is an input too. For a net that was built"
        " without it, wrap the env: gymnasium.wrappers.FilterObservation(env, [the other keys])."
    )


def scale_to_huge_bounds(net: "GroupNet") -> None:
    """Read the net's outputs as the first release did, if its group has such a range."""
    if hasattr(net, _UNSCALED):
        net.group.scales_to_huge_bounds = True
        setattr(net, _UNSCALED, None)


def _follow_scaling(
    net: "GroupNet", weights: Mapping[str, Tensor], prefix: str, *_: object
) -> None:
    if any(key.startswith(prefix) for key in weights):
        is_scaled = prefix + _UNSCALED not in weights
        net.group.scales_to_huge_bounds = is_scaled
        device = next((weight.device for weight in net.parameters()), None)
        setattr(net, _UNSCALED, None if is_scaled else torch.ones((), device=device))


def _follow_inputs(
    spec: Spec,
    build: Build,
    net: "GroupNet",
    weights: Mapping[str, Tensor],
    prefix: str,
    *_: object,
) -> None:
    """Weights may come from a net that took an observation such as "step_count" for bookkeeping."""
    prefix = f"{prefix}net."
    if not _has_other_shapes(net.net, weights, prefix):
        return
    narrower = spec.with_own_names({})
    with torch.random.fork_rng(devices=[]):
        narrow = _rebuilt(net.net, narrower, net.group)
    if narrow is None or _has_other_shapes(narrow, weights, prefix):
        raise RunError(f"these weights do not fit the net.{advice_on_inputs(spec, net.group)}")
    other = build(narrower, net.group, narrow, "logits")
    _become(net.net, narrow)
    net.in_keys = other.in_keys
    net.readings = other.readings
    net.normalize(False)


def _has_other_shapes(net: nn.Module, weights: Mapping[str, Tensor], prefix: str) -> bool:
    own = net.state_dict(prefix=prefix).items()
    return any(key in weights and weights[key].shape != value.shape for key, value in own)


def _rebuilt(net: nn.Module, spec: Spec, group: Group) -> nn.Module | None:
    """The same network for `spec`, with fresh weights. None for a user's own."""
    if type(net) is DefaultNetwork:
        return DefaultNetwork(spec, group, output_size(group))
    if type(net) is RecurrentNetwork:
        return RecurrentNetwork(spec, group, net.kind, DEFAULT_HIDDEN)
    if type(net) is CandidateNet:
        return CandidateNet(spec, net.key, group=group.name, hidden=net.hidden)
    if type(net) is GridNet:
        return GridNet(spec, group=group.name, hidden=net.hidden)
    return None


def _become(net: nn.Module, other: nn.Module) -> None:
    """Turn `net` into `other` in place, since the user or an optimiser may hold its parts."""
    kept = dict(net.named_parameters())
    other.to(next(net.parameters()))
    for name, new in list(other.named_parameters()):
        parameter = kept.get(name, new)
        parameter.grad = None
        parameter.data = new.data
        path, _, leaf = name.rpartition(".")
        setattr(other.get_submodule(path), leaf, parameter)
    other.train(net.training)
    vars(net).update(vars(other))
