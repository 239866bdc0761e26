"""Builds a run's policy, with its normalisers and critics, from the options."""

import math
from contextlib import AbstractContextManager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from torchspecs._memory import require_memory
from torchspecs.algorithms.registry import ALGORITHMS
from torchspecs.errors import SetupError
from torchspecs.masks.rules import Rules
from torchspecs.networks.mlp import DefaultNetwork, default_encoder, output_size
from torchspecs.networks.modes import batch_norms, eval_mode, has_statistics, set_eval_mode
from torchspecs.networks.per_agent import PerAgentModule, PerAgentNetwork
from torchspecs.networks.recurrent import RecurrentNetwork
from torchspecs.networks.shaped.base import shaped_net
from torchspecs.networks.shaped.choice import SHAPED, NetworkConfig
from torchspecs.policy.actor import Actor
from torchspecs.policy.critic import UsersCritic
from torchspecs.policy.group_net import Nets, by_group
from torchspecs.policy.net_writes import standardised_constraints
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.policies.base import PolicyBase, actors_of
from torchspecs.training.network_config import NetworkConfigs
from torchspecs.training.options import Options

# An actor and a critic, each with float32 weights, their gradients and Adam's two moments.
_BYTES_PER_WEIGHT = 2 * 4 * 4
_MOST_WEIGHTS = 10**9
# A joint mask's history, and the copies that acting and a minibatch make. This is measured.
_JOINT_COPIES = 7
_OF_THE_CRITIC = ("algorithm", "hidden", "central_critic", "normalize")


def build_policy(
    spec: Spec,
    options: Options,
    net: Nets,
    mask_hook: Rules,
    networks: NetworkConfigs | None = None,
) -> PolicyBase:
    """The algorithm's policy, on the user's net or else on those of `networks`, or on MLPs."""
    own = {name: module for name, module in by_group(spec, net).items() if module is not None}
    if own and (options.recurrent or not options.share_params):
        option = "`recurrent`" if options.recurrent else "share_params=False"
        raise SetupError(
            f"{option} picks the default network, and `net` replaces it. Give one. A recurrent net"
            " of your own needs an env with TorchRL's InitTracker and the net's primer."
        )
    if net is None:
        net = {
            name: default_net(
                spec, group, options, (networks or {}).get(name, NetworkConfig("mlp"))
            )
            for name, group in spec.groups.items()
        }
    policy = ALGORITHMS[options.algorithm].build_policy(spec, net, mask_hook, options)
    policy.to(options.device)
    if own:
        set_eval_mode(policy)
    for actor in actors_of(policy):
        if options.normalize and actor.net.declared_constraints:
            raise standardised_constraints()
        ours = actor.group.name not in own or actor.net.shaped is not None
        actor.net.normalize(ours if options.normalize is None else options.normalize)
    return policy


def add_critics(spec: Spec, policy: PolicyBase, options: Options, critic: Nets) -> None:
    """Give each actor the algorithm's untrained critic, around the user's if there is one."""
    own = by_group(spec, critic)
    for actor in actors_of(policy):
        given = own.get(actor.group.name)
        for module in given if isinstance(given, list | tuple) else [given]:
            if isinstance(module, nn.Module):
                set_eval_mode(module)
        add_critic(actor, given, options)
        if actor.critic is not None:
            actor.critic.to(options.device)


def add_critic(actor: Actor, own: UsersCritic, options: Options) -> None:
    """Give one actor its untrained critic, which remembers how to build it again."""
    actor.critic = ALGORITHMS[options.algorithm].build_critic(actor, own, options)  # type: ignore[arg-type]
    if actor.critic is not None:
        actor.critic.built_from = {name: getattr(options, name) for name in _OF_THE_CRITIC}, own


def nets_in_eval_mode(policy: PolicyBase) -> AbstractContextManager[None]:
    """A context for a run, in which an RNN with dropout has none and still gives gradients."""
    actors = actors_of(policy)
    return eval_mode(*(actor.net.net for actor in actors), *(actor.critic for actor in actors))


def refuse_unfitted_batch_norm(policy: PolicyBase) -> None:
    """Raise for a BatchNorm layer without statistics, which it would never get in eval mode."""
    for actor in actors_of(policy):
        for role, module in (("net", actor.net.net), ("critic", actor.critic)):
            for layer in [] if module is None else batch_norms(module):
                if not has_statistics(layer):
                    raise SetupError(
                        f"the {role} has a layer without running statistics, {layer}, and it would"
                        " get none: `train` runs your modules in eval mode, so that an output does"
                        " not depend on the rest of the batch. To standardise the inputs, remove it"
                        " and pass normalize=True. Between layers, use nn.LayerNorm. A run that was"
                        " begun with that layer has to be started again."
                    )


def joint_mask_overhead(policy: PolicyBase) -> int:
    """The bytes per frame that joint masks take in a batch, beyond the entries of a step."""
    groups = (a.group for a in actors_of(policy) if a.group.joint_key in a.limit_keys)
    return _JOINT_COPIES * sum(math.prod((*group.agent_shape, *group.branches)) for group in groups)


def default_net(spec: Spec, group: Group, options: Options, network: NetworkConfig) -> nn.Module:
    """One of our networks for a group, as the options shape it."""
    hidden, separate = options.hidden, not options.share_params and group.agent_shape
    _require_room(spec, group, hidden, torch.Size(separate or ()).numel(), options.device)
    if options.recurrent:
        build: Any = partial(RecurrentNetwork, spec, group, options.recurrent, hidden)
        return PerAgentModule(group, build) if separate else build()
    build = partial(DefaultNetwork, spec, group, output_size(group), hidden)
    if network.kind in SHAPED:
        build = partial(shaped_net, SHAPED[network.kind], spec, group, network.layout, hidden)
    return PerAgentNetwork(spec, group, build) if separate else build()


def _require_room(
    spec: Spec, group: Group, hidden: tuple[int, ...], copies: int, device: str
) -> None:
    with torch.random.fork_rng(devices=[]):
        sizes = default_encoder(spec, group)[2], *hidden, output_size(group)
    weights = copies * sum(inputs * outputs for inputs, outputs in pairwise(sizes))
    what, advice = f"a network with hidden={hidden}", "Choose smaller layers, as in 256,256."
    if weights > _MOST_WEIGHTS:
        raise SetupError(
            f"{what} has {weights:,} weights; the limit is {_MOST_WEIGHTS:,}. {advice}"
        )
    require_memory(weights * _BYTES_PER_WEIGHT, f"training {what}", advice, device)
