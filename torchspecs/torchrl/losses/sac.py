"""Soft actor-critic for discrete actions."""

import copy
import math
from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, TensorDictParams
from torch import Tensor, nn

from torchspecs._arguments import real_number
from torchspecs._compat.torch_modules import using_weights
from torchspecs.distributions.categorical import MaskedCategorical
from torchspecs.errors import SetupError, SpecError
from torchspecs.masks.constraints import all_allowed
from torchspecs.networks.shaped.base import shaped_net
from torchspecs.policy.actor import Actor
from torchspecs.policy.group_net import GroupNet, group_net
from torchspecs.policy.q_policy import best_choices, value_of
from torchspecs.policy.stochastic import MaskedPolicy
from torchspecs.spec.branches import empty_branches, open_branches
from torchspecs.torchrl.losses.off_policy import OffPolicyLoss, materialise, moved_to_policy


class MaskedSACLoss(OffPolicyLoss):
    """Takes every expectation exactly, over the allowed actions alone."""

    actor_network: GroupNet
    actor_network_params: TensorDictParams
    target_actor_network_params: TensorDictParams
    qvalue_network: nn.ModuleList
    qvalue_network_params: TensorDictParams
    target_qvalue_network_params: TensorDictParams

    def __init__(
        self,
        policy: MaskedPolicy,
        group: NestedKey | None = None,
        *,
        critic: nn.Module | Sequence[nn.Module] | None = None,
        gamma: float = 0.99,
        alpha_init: float = 1.0,
        fixed_alpha: bool = False,
        target_entropy_weight: float = 0.98,
        loss_function: str = "smooth_l1",
    ) -> None:
        if not isinstance(policy, MaskedPolicy):
            raise SetupError(f"SAC needs a ts.MaskedPolicy; got a {type(policy).__name__}.")
        super().__init__(policy, group, gamma, loss_function)
        self._require_independent_branches()
        if not isinstance(alpha_init, int | float) or not 0 < alpha_init < math.inf:
            raise SetupError(f"alpha_init is {alpha_init!r}; expected a number above 0.")
        self.target_entropy_weight = real_number(
            "target_entropy_weight", target_entropy_weight, 0, 1
        )
        self.convert_to_functional(self._actor.net, "actor_network")
        critics = q_networks(self._actor, critic)
        self.convert_to_functional(critics, "qvalue_network", create_target_params=True)
        like = next(self.qvalue_network.parameters(), torch.empty(0))
        log_alpha = like.new_tensor(math.log(alpha_init))
        if fixed_alpha:
            self.register_buffer("log_alpha", log_alpha)
        else:
            self.log_alpha = nn.Parameter(log_alpha)
        self.out_keys = ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"]
        self.out_keys.append("target_entropy")

    def _require_independent_branches(self) -> None:
        if size := self._group.spec.continuous_size:
            raise SpecError(
                f"this SAC is for discrete actions, and the action has {size} continuous"
                " dimensions. For continuous actions use torchrl.objectives.SACLoss, which runs on"
                ' this env as it is; for a mix of both, make_loss("ppo", policy).'
            )
        if self._actor.has_dependent_branches:
            raise SpecError(
                "SAC averages over each branch on its own, and a Joint or Dependent mask ties the"
                ' branches together. Use make_loss("ppo", policy), or "dqn" with a MaskedQPolicy.'
            )

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """`loss_actor`, `loss_qvalue` and `loss_alpha`, beside `alpha` and both entropies."""
        group, actor = self._group, self._actor
        now, following = self._steps.states(tensordict)
        acting = self._steps.acting(tensordict)
        choices, stored = self._steps.stored(now, acting)
        mask = all_allowed(group, now) if stored.mask is None else stored.mask
        mask = open_branches(mask, empty_branches(mask, group.branches), group.branches)
        alpha = self.log_alpha.detach().exp()
        with using_weights(self.actor_network, self.actor_network_params):
            logits = self.actor_network(now, mask)[0]
            with torch.no_grad():
                given = actor.constraints_from_env(following)
                next_logits, constraints = actor.scores_and_constraints(following, given)
        constraints = actor.resolve(following, constraints)
        assert constraints.mask is not None
        with torch.no_grad():
            next_values = self._values(
                self.target_qvalue_network_params, following, constraints.mask
            )
            expected_q, entropy = expected_value(
                next_logits, constraints.mask, next_values, group.branches
            )
        next_value = expected_q + alpha * entropy
        if self.sums_greedy_steps:
            taken_next = choices.roll(-1, now.ndim - 1)
            likeliest = best_choices(next_logits, group.branches, constraints, None).choices
            stops = (likeliest != taken_next).flatten(now.ndim).any(-1)
            next_q = torch.stack(
                [value_of(each, taken_next, group.branches) for each in next_values]
            )
            gap = next_value - next_q.amin(0)
            target, counted = self._target(self._steps, tensordict, next_value, stops, gap)
        else:
            target, counted = self._target(self._steps, tensordict, next_value)
        values = self._values(self.qvalue_network_params, now, mask)
        taken = [value_of(value, choices, group.branches) for value in values]
        if acting is not None:
            logits = torch.where(acting.unsqueeze(-1), logits, 0)
            values = torch.where(acting.unsqueeze(-1), values, 0)
        expected_q, entropy = expected_value(logits, mask, values.detach(), group.branches)
        counts = torch.stack([branch.sum(-1) for branch in mask.split(list(group.branches), -1)])
        target_entropy = self.target_entropy_weight * counts.to(entropy.dtype).log().sum(0)
        mean_entropy = self._mean(now, entropy.detach(), acting)
        mean_target = self._mean(now, target_entropy.detach(), acting)
        return TensorDict(
            loss_actor=self._mean(now, -(expected_q + alpha * entropy), acting),
            loss_qvalue=self._value_loss(tensordict, taken, target, counted),
            loss_alpha=self.log_alpha * (mean_entropy - mean_target),
            alpha=alpha,
            entropy=mean_entropy,
            target_entropy=mean_target,
        )

    def _values(self, params: TensorDictParams, td: TensorDictBase, mask: Tensor) -> Tensor:
        """Each critic's values as `[critics, ..., mask_size]`, and 0 for forbidden actions."""
        with using_weights(self.qvalue_network, params):
            values = torch.stack([critic(td, mask)[0] for critic in self.qvalue_network])
        return torch.where(mask, values, 0)


def q_networks(actor: Actor, critic: nn.Module | Sequence[nn.Module] | None) -> nn.ModuleList:
    """A `GroupNet` for each critic of a list. A single one is paired with a re-initialised copy."""

    def wrapped(net: nn.Module | None) -> GroupNet:
        if isinstance(net, GroupNet):
            return net
        like = actor.net.shaped if net is None else None
        shaped = like and shaped_net(type(like), actor.spec, actor.group, like.layout, like.hidden)
        made = group_net(actor.spec, actor.group, shaped or net, "action_value")
        materialise(actor, made, None)
        return moved_to_policy(actor, made) if net is None else made

    if isinstance(critic, list | tuple | nn.ModuleList):
        if not critic:
            raise SetupError("critic is empty; expected a module, or a list of at least one.")
        return nn.ModuleList(wrapped(net) for net in critic)
    first = wrapped(critic)  # type: ignore[arg-type]
    if critic is None:
        return nn.ModuleList([first, wrapped(None)])
    second = copy.deepcopy(first)
    for layer in second.modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()  # type: ignore[operator]
    return nn.ModuleList([first, second])


def expected_value(
    logits: Tensor, mask: Tensor, values: Tensor, branches: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """The policy's expectation of the minimum over `[critics, ...]` values, and its entropy."""
    sizes = list(branches)
    pairs = zip(logits.split(sizes, -1), mask.split(sizes, -1), strict=True)
    each = [MaskedCategorical(*pair, validate_args=False) for pair in pairs]
    probs = torch.cat([branch.probs for branch in each], -1)
    entropy = torch.stack([branch.entropy() for branch in each]).sum(0)
    if len(sizes) == 1:
        return (probs * values.amin(0)).sum(-1), entropy
    # Critics may split a value among the branches differently, so only sums compare.
    return (probs * values).sum(-1).amin(0), entropy
