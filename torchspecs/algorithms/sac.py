"""Soft actor-critic for discrete actions."""

import math
from functools import partial
from typing import Any, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchspecs.algorithms.off_policy import OffPolicy, require_discrete, with_random_biases
from torchspecs.errors import SpecError
from torchspecs.masks.rules import Rules
from torchspecs.networks.mlp import DefaultNetwork, default_encoder, mlp
from torchspecs.networks.per_agent import PerAgentNetwork
from torchspecs.networks.shaped.base import ShapedNet, shaped_net
from torchspecs.policy.actor import Actor
from torchspecs.policy.critic import Critic
from torchspecs.policy.group_net import OUR_NETWORKS, GroupNet, Nets
from torchspecs.policy.stochastic import MaskedPolicy
from torchspecs.spec.batch import as_path
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.losses.sac import MaskedSACLoss, expected_value, q_networks
from torchspecs.training.options import Options


class SoftValue(Critic):
    """The policy's expectation of the minimum over the Q-networks."""

    def __init__(self, actor: Actor, nets: nn.ModuleList) -> None:
        keys = [key for net in (actor.net, *nets) for key in cast(GroupNet, net).in_keys]
        super().__init__(dict.fromkeys(key for key in keys if as_path(key)[0] != "next"))
        self.nets = nets

    def scaled_value(self, actor: Actor, td: TensorDictBase) -> Tensor:
        logits, constraints = actor.scores_and_constraints(td, actor.constraints_from_env(td))
        mask = cast(Tensor, actor.resolve(td, constraints).mask)
        values = torch.where(mask, torch.stack([net(td, mask)[0] for net in self.nets]), 0)
        return expected_value(logits, mask, values, actor.group.branches)[0]


class _QWithMemory(DefaultNetwork):
    """Reads the actor's memory in place of one of its own.

    From our recurrent network it takes the state just computed, so that the Q-loss teaches that
    network what to remember. From any other it takes the stored states.
    """

    def __init__(self, actor: Actor, hidden: tuple[int, ...]) -> None:
        nn.Module.__init__(self)
        spec, group = actor.spec, actor.group
        keys, self.encoder, size = default_encoder(spec, group)
        specs = dict(spec.observation_spec.items(True, True))
        memories = [key for key in actor.memory_keys if key in specs]
        is_ours = isinstance(actor.net.net, OUR_NETWORKS)
        memories = memories[:1] if is_ours else memories
        read = [("next", *as_path(key)) if is_ours else key for key in memories]
        self.in_keys, self._observed = [*keys, *read], len(keys)
        leading = len(group.agent_shape)
        size += sum(specs[key].shape[leading:].numel() for key in memories)
        self.head = mlp(size, hidden, group.spec.mask_size, out_gain=0.01)

    def forward(self, *inputs: Tensor) -> Tensor:
        encoded = self.encoder(*inputs[: self._observed])
        memories = (state.flatten(encoded.ndim - 1) for state in inputs[self._observed :])
        return self.head(torch.cat([encoded, *memories], -1))


class SAC(OffPolicy[MaskedPolicy]):
    """`entropy` is the temperature. Returns are scaled, so one value suits many tasks."""

    @staticmethod
    def build_policy(spec: Spec, net: Nets, mask_hook: Rules, options: Options) -> MaskedPolicy:
        require_discrete(spec, "sac")
        return MaskedPolicy(spec, net, mask_hook=mask_hook)

    @staticmethod
    def build_critic(actor: Actor, own: nn.Module | None, options: Options) -> SoftValue:
        spec, group = actor.spec, actor.group
        if actor.has_dependent_branches:
            raise SpecError(
                f"sac averages over each branch of the action on its own, and in {group} a Joint or"
                ' Dependent mask ties the branches together. Use algorithm="ppo" or "dqn".'
            )
        build: Any = partial(DefaultNetwork, spec, group, group.spec.mask_size, options.hidden)
        if like := actor.net.shaped:
            build = partial(shaped_net, type(like), spec, group, like.layout, like.hidden)
        if actor.memory_keys:
            build = partial(_QWithMemory, actor, options.hidden)
        if actor.net.per_agent:
            build = partial(PerAgentNetwork, spec, group, build)
        ours = (with_random_biases(build()).to(spec.device) for _ in range(2))
        nets = q_networks(actor, list(ours) if own is None else own)
        if own is None or options.normalize or isinstance(own, ShapedNet):
            for net in cast(list[GroupNet], nets):
                net.normalizer = actor.net.normalizer
        for part in () if own is None else nets.modules():  # The copy, too, runs without dropout.
            part.training = isinstance(part, nn.RNNBase)
        return SoftValue(actor, nets)

    def _loss(self, actor: Actor) -> MaskedSACLoss:
        nets, gamma = cast(SoftValue, actor.critic).nets, self.options.gamma
        return MaskedSACLoss(
            self.policy,
            actor.group.name,
            critic=nets,
            gamma=gamma,
            fixed_alpha=True,
            loss_function="l2",
        )

    def _follow_schedules(self, progress: float) -> dict[str, float]:
        alpha = max(self.options.scheduled("entropy", progress), 1e-30)
        for loss in cast(list[MaskedSACLoss], self.losses):
            loss.log_alpha.fill_(math.log(alpha))
        return {}

    def _figures(self, result: TensorDictBase) -> dict[str, float]:
        return {"loss": float(result.get("loss_qvalue")), "entropy": float(result.get("entropy"))}
