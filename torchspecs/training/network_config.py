"""Which network each group of a run gets."""

from collections.abc import Mapping
from typing import Any

from torchspecs.errors import RunError, SetupError
from torchspecs.networks.shaped.base import ShapedNet
from torchspecs.networks.shaped.choice import NetworkConfig, choose_network
from torchspecs.policy.group_net import Nets, by_group
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.policies.base import PolicyBase, actors_of
from torchspecs.training.options import Options

# By group.
NetworkConfigs = Mapping[str, NetworkConfig]


def choose_networks(
    spec: Spec, options: Options, net: Nets, earlier: NetworkConfigs | None
) -> NetworkConfigs:
    """`net` is the user's own, and `earlier` are the networks of the weights to be loaded."""
    kind = options.network
    if options.recurrent and kind not in ("auto", "mlp"):
        raise SetupError(
            f'network="{kind}" has no memory. Leave out `recurrent` or `network`; frame_stack'
            " and vector_stack can put the past into the observation."
        )
    if net is not None:
        own = by_group(spec, net)
        return {name: _config_of(own.get(name)) for name in spec.groups}
    if earlier is not None:
        _require_kind(earlier, kind)
        kept = {name: earlier.get(name, NetworkConfig("mlp")) for name in spec.groups}
        return {name: each._replace(reason="as in the earlier run") for name, each in kept.items()}
    if options.recurrent:
        return dict.fromkeys(spec.groups, NetworkConfig("mlp", reason="the others have no memory"))
    return {name: choose_network(spec, group, kind) for name, group in spec.groups.items()}


def _require_kind(earlier: NetworkConfigs, kind: str) -> None:
    kinds = {network.kind for network in earlier.values()} or {"mlp"}
    if kind != "auto" and kinds != {kind}:
        raise RunError(
            f"these weights were trained with network={' and '.join(map(repr, sorted(kinds)))},"
            f" so they do not fit {kind!r}. Leave `network` out, or start a new run."
        )


def _config_of(net: object) -> NetworkConfig:
    if isinstance(net, ShapedNet):
        return NetworkConfig(net.kind, net.layout)
    return NetworkConfig("mlp")


def networks_of(policy: PolicyBase) -> NetworkConfigs:
    """What builds a policy's networks again."""
    return {actor.group.name: _config_of(actor.net.shaped) for actor in actors_of(policy)}


def stored_networks(content: Mapping[str, Any]) -> NetworkConfigs:
    """Those of a checkpoint. It holds the layouts, so that no later release chooses anew."""
    return {name: NetworkConfig(*record) for name, record in content["networks"].items()}


def network_records(networks: NetworkConfigs) -> dict[str, tuple[object, ...]]:
    """What `stored_networks` reads."""
    return {name: tuple(network) for name, network in networks.items()}


def common_kind(networks: NetworkConfigs) -> str:
    """The value of the option `network` that these amount to."""
    kinds = {network.kind for network in networks.values()}
    return kinds.pop() if len(kinds) == 1 else "auto"


def describe_networks(networks: NetworkConfigs) -> str:
    """What was chosen and why, in a line per group."""
    lines = []
    for name, network in networks.items():
        owner = f" of {name!r}" if len(networks) > 1 else ""
        lines.append(f"Network{owner}: {network.kind} ({network.reason or 'as asked'}).")
    return "\n".join(lines)
