"""Soft actor-critic for discrete actions. Every expectation is exact, over the allowed actions."""

import copy
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import cast

import torch
from torch import Tensor, nn
from torchrl.envs import EnvBase

from torchspecs.algorithms.gradient import Figures
from torchspecs.algorithms.off_policy import (
    OffPolicy,
    moved_to_policy,
    require_discrete,
    with_random_biases,
)
from torchspecs.algorithms.steps import GroupSteps
from torchspecs.algorithms.targets import materialise
from torchspecs.algorithms.td import (
    TDSettings,
    agent_targets,
    sample_weights,
    takes_next,
    value_loss,
    weighted_mean,
)
from torchspecs.distributions.arguments import upcast
from torchspecs.distributions.plain_softmax import PlainSoftmax
from torchspecs.errors import SetupError, SpecError
from torchspecs.masks.rules import Rules
from torchspecs.networks.mlp import DefaultNetwork, default_encoder, mlp
from torchspecs.networks.per_agent import PerAgentNetwork
from torchspecs.networks.shaped.base import ShapedNet, shaped_net
from torchspecs.policy.actor import Actor
from torchspecs.policy.choice import best_choices, value_of
from torchspecs.policy.critic import Critic
from torchspecs.policy.group_net import OUR_NETWORKS, GroupNet, Nets, group_net
from torchspecs.spec.batch import Batch, as_path, next_key
from torchspecs.spec.branches import empty_branches, open_branches
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.policies.stochastic import MaskedPolicy
from torchspecs.training.options import Options


def soft_value(
    logits: Tensor, mask: Tensor, q: Tensor, alpha: Tensor | float, branches: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """A state's value in discrete SAC (Christodoulou, 2019).

        V(s) = sum of pi(a|s) min_k Q_k(s, a) over the allowed a, + alpha H(pi(.|s))

    The actor's loss is -V(s), and each critic's is the TD loss for a target from V(s').

    Args:
        logits: `[..., sum(branches)]`, the policy's.
        mask: The same shape, with no empty branch.
        q: `[critics, ..., sum(branches)]`. An action's value is the sum of its branches'.
        alpha: The temperature.
        branches: The number of choices in each.

    Returns:
        V(s) and the entropy H, as `[...]`.
    """
    pairs = zip(
        upcast(logits).split(list(branches), -1), mask.split(list(branches), -1), strict=True
    )
    policies = [PlainSoftmax(*pair) for pair in pairs]
    probs = [policy.log_probs().exp().to(logits.dtype) for policy in policies]
    entropy = reduce(torch.add, [policy.entropy() for policy in policies]).to(logits.dtype)
    if len(branches) == 1:
        least = torch.where(mask, reduce(torch.minimum, q), 0)
        return (probs[0] * least).sum(-1) + alpha * entropy, entropy
    # Critics may split a value among the branches differently, so only their sums compare.
    by_critic = (torch.cat(probs, -1) * torch.where(mask, q, 0)).sum(-1)
    return by_critic.amin(0) + alpha * entropy, entropy


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: Tensor) -> Tensor:
    """The loss that tunes SAC's temperature (Haarnoja et al., 2018), from three scalars.

    L = log(alpha) (H - H_target)
    """
    return log_alpha * (entropy - target_entropy).detach()


def sac_loss(
    steps: GroupSteps, critics: nn.ModuleList, alpha: Tensor, settings: TDSettings
) -> Figures:
    """The "loss_actor" and the critics' "loss_qvalue" of one group, with its "td_error".

    With them come the mean "entropy", and the mean "max_entropy" that the masks leave possible.
    """
    actor = steps.actor
    branches = actor.group.branches
    mask = open_branches(steps.mask, empty_branches(steps.mask, branches), branches)
    logits = actor.net(steps.now, mask)[0]  # Before the critics, which may read its new memory.
    target, counted = _soft_targets(steps, critics, alpha, settings)
    q = _q_values(critics, steps.now, mask)
    allowed_q = torch.where(mask, q, 0)
    taken = [value_of(each, steps.choices, branches) for each in allowed_q]
    critic = value_loss(steps.batch, taken, target, counted, settings.distance)

    if steps.acting is not None:
        logits = torch.where(steps.acting.unsqueeze(-1), logits, 0)
        q = torch.where(steps.acting.unsqueeze(-1), q, 0)
    value, entropy = soft_value(logits, mask, q.detach(), alpha, branches)
    choices = torch.stack([branch.sum(-1) for branch in mask.split(list(branches), -1)])
    weight = sample_weights(steps.batch, steps.acting, value)
    return {
        "loss_actor": -weighted_mean(value, weight),
        "loss_qvalue": critic["loss"],
        "td_error": critic["td_error"],
        "entropy": weighted_mean(entropy.detach(), weight),
        "max_entropy": weighted_mean(choices.to(entropy.dtype).log().sum(0), weight),
    }


@torch.no_grad()
def _soft_targets(
    steps: GroupSteps, critics: nn.ModuleList, alpha: Tensor, settings: TDSettings
) -> tuple[Tensor, Tensor | None]:
    """`agent_targets`, from the policy as it is and the critics' target weights."""
    branches = steps.actor.group.branches
    logits, constraints = steps.actor.next_scores(steps.following)
    mask = cast(Tensor, constraints.mask)
    with settings.target_weights():
        q = _q_values(critics, steps.following, mask)
    next_value = soft_value(logits, mask, q, alpha, branches)[0]
    if not settings.sums_greedy_steps:
        return agent_targets(steps, next_value, settings)
    likeliest = best_choices(logits, branches, constraints, None).choices
    taken_next = steps.choices.roll(-1, len(steps.batch.batch_size) - 1)
    taken_q = [value_of(each, taken_next, branches) for each in torch.where(mask, q, 0)]
    regret = next_value - torch.stack(taken_q).amin(0)
    return agent_targets(steps, next_value, settings, takes_next(steps, likeliest), regret)


def _q_values(critics: nn.ModuleList, states: Batch, mask: Tensor) -> Tensor:
    return torch.stack([critic(states, mask)[0] for critic in critics])


def q_networks(actor: Actor, given: nn.Module | Sequence[nn.Module] | None) -> nn.ModuleList:
    """A `GroupNet` for each critic of a list. A single one is paired with a re-initialised copy."""
    if given is None:
        return nn.ModuleList([_default_q_network(actor), _default_q_network(actor)])
    if isinstance(given, list | tuple | nn.ModuleList):
        if not given:
            raise SetupError("critic is empty; expected a module, or a list of at least one.")
        return nn.ModuleList(_q_network(actor, net) for net in given)
    first = _q_network(actor, cast(nn.Module, given))
    second = copy.deepcopy(first)
    for layer in second.modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()  # type: ignore[operator]
    return nn.ModuleList([first, second])


def _q_network(actor: Actor, net: nn.Module | None) -> GroupNet:
    wrapped = group_net(actor.spec, actor.group, net, "action_value")
    materialise(actor, wrapped, None)
    return wrapped


def _default_q_network(actor: Actor) -> GroupNet:
    """An MLP, unless the policy has a `ShapedNet`."""
    like = actor.net.shaped
    net = None
    if like is not None:
        net = shaped_net(type(like), actor.spec, actor.group, like.layout, like.hidden)
    return moved_to_policy(actor, _q_network(actor, net))


class SoftValue(Critic):
    """The policy's expectation of the minimum over the Q-networks."""

    def __init__(self, actor: Actor, nets: nn.ModuleList) -> None:
        keys = [key for net in (actor.net, *nets) for key in cast(GroupNet, net).in_keys]
        super().__init__(dict.fromkeys(key for key in keys if as_path(key)[0] != "next"))
        self.nets = nets

    def scaled_value(self, actor: Actor, states: Batch) -> Tensor:
        logits, constraints = actor.next_scores(states)
        mask = cast(Tensor, constraints.mask)
        q = _q_values(self.nets, states, mask)
        return soft_value(logits, mask, q, 0.0, actor.group.branches)[0]


class _QWithMemory(DefaultNetwork):
    """Reads the actor's memory in place of one of its own.

    From our recurrent network it takes the state just computed, so that the Q-loss teaches that
    network what to remember. From any other it takes the stored states.
    """

    def __init__(self, actor: Actor, hidden: tuple[int, ...]) -> None:
        nn.Module.__init__(self)
        group = actor.group
        observed, self.encoder, size = default_encoder(actor.spec, group)
        self._observed = len(observed)
        specs = dict(actor.spec.observation_spec.items(True, True))
        memories = [key for key in actor.memory_keys if key in specs]
        if isinstance(actor.net.net, OUR_NETWORKS):
            memories = memories[:1]
            self.in_keys = [*observed, next_key(memories[0])]
        else:
            self.in_keys = [*observed, *memories]
        size += sum(specs[key].shape[len(group.agent_shape) :].numel() for key in memories)
        self.head = mlp(size, hidden, group.spec.mask_size, out_gain=0.01)

    def forward(self, *inputs: Tensor) -> Tensor:
        encoded = self.encoder(*inputs[: self._observed])
        memories = [state.flatten(encoded.ndim - 1) for state in inputs[self._observed :]]
        q: Tensor = self.head(torch.cat([encoded, *memories], -1))
        return q


def _network_like_the_policys(actor: Actor, hidden: tuple[int, ...]) -> nn.Module:
    """One of the Q-networks that `train` builds."""
    spec = actor.spec
    group = actor.group
    like = actor.net.shaped
    build: Callable[[], nn.Module]
    if actor.memory_keys:
        build = partial(_QWithMemory, actor, hidden)
    elif like is not None:
        build = partial(shaped_net, type(like), spec, group, like.layout, like.hidden)
    else:
        build = partial(DefaultNetwork, spec, group, group.spec.mask_size, hidden)
    net = PerAgentNetwork(spec, group, build) if actor.net.per_agent else build()
    return with_random_biases(net).to(spec.device)


class SAC(OffPolicy[MaskedPolicy]):
    """`entropy` is the temperature. Returns are scaled, so one value suits many tasks."""

    @staticmethod
    def build_policy(spec: Spec, net: Nets, mask_hook: Rules, options: Options) -> MaskedPolicy:
        require_discrete(spec, "sac")
        return MaskedPolicy(spec, net, mask_hook=mask_hook)

    @staticmethod
    def build_critic(actor: Actor, own: nn.Module | None, options: Options) -> SoftValue:
        if actor.has_dependent_branches:
            raise SpecError(
                f"sac averages over each branch of the action on its own, and in {actor.group} a"
                ' Joint or Dependent mask ties the branches together. Use algorithm="ppo" or "dqn".'
            )
        if own is None:
            ours = [_network_like_the_policys(actor, options.hidden) for _ in range(2)]
            nets = q_networks(actor, ours)
        else:
            nets = q_networks(actor, own)
            for part in nets.modules():  # The copy, too, runs without dropout.
                part.training = isinstance(part, nn.RNNBase)
        if own is None or options.normalize or isinstance(own, ShapedNet):
            for net in nets:
                cast(GroupNet, net).normalizer = actor.net.normalizer
        return SoftValue(actor, nets)

    def __init__(self, env: EnvBase, policy: MaskedPolicy, options: Options) -> None:
        super().__init__(env, policy, options)
        self._alpha = torch.ones((), device=options.device)

    def _delayed(self, team: list[Actor]) -> list[nn.Module]:
        return [cast(SoftValue, actor.critic).nets for actor in team]

    def _loss(self, team: list[GroupSteps], settings: TDSettings) -> tuple[Tensor, Figures]:
        (steps,) = team
        terms = sac_loss(steps, cast(SoftValue, steps.actor.critic).nets, self._alpha, settings)
        figures = {"value_loss": terms["loss_qvalue"], "entropy": terms["entropy"]}
        return terms["loss_actor"] + terms["loss_qvalue"], figures

    def _follow_schedules(self, progress: float) -> dict[str, float]:
        self._alpha.fill_(max(self.options.scheduled("entropy", progress), 0))
        return {}
