"""Soft actor-critic for discrete actions, as a `LossModule`."""

import math
from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDictParams
from torch import nn

from torchspecs._arguments import real_number
from torchspecs.algorithms.gradient import Figures
from torchspecs.algorithms.sac import q_networks, sac_loss, temperature_loss
from torchspecs.algorithms.steps import GroupSteps
from torchspecs.algorithms.td import TDSettings
from torchspecs.errors import SetupError, SpecError
from torchspecs.policy.group_net import GroupNet
from torchspecs.torchrl.losses.off_policy import OffPolicyLoss
from torchspecs.torchrl.policies.stochastic import MaskedPolicy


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
        self._add_network(self._actor.net, "actor_network", delayed=False)
        self._add_network(q_networks(self._actor, critic), "qvalue_network", delayed=True)
        like = next(self.qvalue_network.parameters(), torch.empty(0))
        log_alpha = like.new_tensor(math.log(alpha_init))
        if fixed_alpha:
            self.register_buffer("log_alpha", log_alpha)
        else:
            self.log_alpha = nn.Parameter(log_alpha)
        self.out_keys = [
            "loss_actor",
            "loss_qvalue",
            "loss_alpha",
            "alpha",
            "entropy",
            "target_entropy",
        ]

    def _require_independent_branches(self) -> None:
        size = self._actor.group.spec.continuous_size
        if size:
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

    def _figures(self, team: list[GroupSteps], settings: TDSettings) -> Figures:
        alpha = self.log_alpha.detach().exp()
        figures = sac_loss(team[0], self.qvalue_network, alpha, settings)
        target_entropy = self.target_entropy_weight * figures["max_entropy"]
        return {
            **figures,
            "loss_alpha": temperature_loss(self.log_alpha, figures["entropy"], target_entropy),
            "alpha": alpha,
            "target_entropy": target_entropy,
        }
