"""Rebuilds one of our networks on fewer observations, for weights that have no inputs for some."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from torchspecs.networks.mlp import DEFAULT_HIDDEN, DefaultNetwork, output_size
from torchspecs.networks.recurrent import RecurrentNetwork
from torchspecs.networks.shaped.candidate import CandidateNet
from torchspecs.networks.shaped.grid import GridNet
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec


def has_other_shapes(net: nn.Module, weights: Mapping[str, Tensor], prefix: str) -> bool:
    """Whether any of the net's weights has another shape in `weights`."""
    own = net.state_dict(prefix=prefix).items()
    return any(key in weights and weights[key].shape != value.shape for key, value in own)


def rebuilt(net: nn.Module, spec: Spec, group: Group) -> nn.Module | None:
    """The same network for `env`, with fresh weights. None for a user's own."""
    if type(net) is DefaultNetwork:
        return DefaultNetwork(spec, group, output_size(group))
    if type(net) is RecurrentNetwork:
        return net.rebuilt(spec, DEFAULT_HIDDEN)
    if type(net) is CandidateNet:
        return CandidateNet(spec, net.key, group=group.name, hidden=net.hidden)
    if type(net) is GridNet:
        return GridNet(spec, group=group.name, hidden=net.hidden)
    return None


def become(net: nn.Module, other: nn.Module) -> None:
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


def advice_on_inputs(names: Sequence[str]) -> str:
    """The sentences that end an error about a net that may have been built without `names`."""
    return (
        f" The env's own {', '.join(map(repr, names))} is an input too. For a net that was built"
        " without it, wrap the env: gymnasium.wrappers.FilterObservation(env, [the other keys])."
    )
