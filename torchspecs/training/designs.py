"""Which network each group of a run gets."""

from collections.abc import Mapping
from typing import Any

from torchrl.envs import EnvBase

from torchspecs.errors import RunError, SetupError
from torchspecs.networks.shaped.base import ShapedNet
from torchspecs.networks.shaped.choice import Design, design_for
from torchspecs.policy.base import PolicyBase, actors_of
from torchspecs.policy.group_net import Nets, by_group
from torchspecs.torchrl.spec import tensor_spec_of
from torchspecs.training.options import Options

Designs = Mapping[str, Design]


def choose_designs(env: EnvBase, options: Options, net: Nets, earlier: Designs | None) -> Designs:
    """By group. `net` is the user's own, and `earlier` are those of the weights to be loaded."""
    spec = tensor_spec_of(env)
    network, groups = options.network, spec.groups
    if options.recurrent and network not in ("auto", "mlp"):
        raise SetupError(
            f'network="{network}" has no memory. Leave out `recurrent` or `network`; frame_stack'
            " and vector_stack can put the past into the observation."
        )
    if net is not None:
        return {name: _design_of(by_group(spec, net).get(name)) for name in groups}
    if earlier is not None:
        kinds = {design.kind for design in earlier.values()} or {"mlp"}
        if network != "auto" and kinds != {network}:
            raise RunError(
                f"these weights were trained with network={' and '.join(map(repr, sorted(kinds)))},"
                f" so they do not fit {network!r}. Leave `network` out, or start a new run."
            )
        reason = "as in the earlier run"
        return {name: earlier.get(name, Design("mlp"))._replace(reason=reason) for name in groups}
    if options.recurrent:
        return dict.fromkeys(groups, Design("mlp", None, "the others have no memory"))
    return {name: design_for(spec, group, network) for name, group in groups.items()}


def _design_of(net: Any) -> Design:
    return Design(net.kind, net.layout) if isinstance(net, ShapedNet) else Design("mlp")


def designs_of(policy: PolicyBase) -> Designs:
    """Those that build a policy's networks again."""
    return {actor.group.name: _design_of(actor.net.shaped) for actor in actors_of(policy)}


def stored_designs(content: Mapping[str, Any]) -> Designs:
    """Those of a checkpoint. It holds the layouts, so that no later release chooses anew."""
    return {name: Design(*record) for name, record in content["networks"].items()}


def design_records(designs: Designs) -> dict[str, Any]:
    """What `stored_designs` reads."""
    return {name: tuple(design) for name, design in designs.items()}


def common_kind(designs: Designs) -> str:
    """The value of the option `network` that these designs amount to."""
    kinds = {design.kind for design in designs.values()}
    return kinds.pop() if len(kinds) == 1 else "auto"


def describe(designs: Designs) -> str:
    """What was chosen and why, in a line per group."""
    lines = []
    for name, (kind, _, reason) in designs.items():
        owner = f" of {name!r}" if len(designs) > 1 else ""
        lines.append(f"Network{owner}: {kind} ({reason or 'as asked'}).")
    return "\n".join(lines)
