"""Proximal policy optimisation."""

import statistics
from collections.abc import Iterable
from itertools import chain
from typing import Any, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase
from torchrl.modules import set_recurrent_mode

from torchspecs.actions.groups import groups_of
from torchspecs.actions.rules import Rules
from torchspecs.losses.advantage import agent_flags, agent_rewards
from torchspecs.losses.ppo import GroupPPOLoss, ppo_loss
from torchspecs.losses.ppo_gradient import FusedPPO, PlainPPO
from torchspecs.losses.scan import scan_forward
from torchspecs.policies.base import actor_of
from torchspecs.policies.group_net import Nets
from torchspecs.policies.stochastic import MaskedPolicy
from torchspecs.training.algorithms.adam import ClippedAdam
from torchspecs.training.algorithms.base import Algorithm
from torchspecs.training.options import Options

_SAVED = ("critics", "scales", "optimizer")


class RewardScale(nn.Module):
    """Divides rewards by the running standard deviation of their discounted sums."""

    moments: Tensor

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self._gamma = gamma
        self._discounted: Tensor | float = 0.0
        self.register_buffer("moments", torch.zeros(3, dtype=torch.float64))

    def forward(self, reward: Tensor, done: Tensor) -> Tensor:
        """Scale `[envs, time, ...]` rewards."""
        discount = self._gamma * (~done).movedim(1, 0).double()
        # A step's discount applies to the sum that it hands on.
        carry = torch.cat([torch.ones_like(discount[:1]), discount[:-1]])
        seen = scan_forward(reward.movedim(1, 0).double(), carry, self._discounted)
        self._discounted = seen[-1] * discount[-1]
        self.moments += torch.stack([torch.ones_like(seen).sum(), seen.sum(), seen.square().sum()])
        count, total, squares = self.moments
        # The floor matters while all returns are equal, as before the first sparse reward.
        variance = (squares / count - (total / count) ** 2).clamp(min=1e-4 * squares / count + 1e-8)
        return reward / variance.sqrt().to(reward.dtype)


class PPO(Algorithm[MaskedPolicy]):
    """One loss and one reward scale per group, under one optimiser."""

    @staticmethod
    def build_policy(env: EnvBase, net: Nets, mask_hook: Rules, options: Options) -> MaskedPolicy:
        return MaskedPolicy(env, net, mask_hook=mask_hook)

    def __init__(self, env: EnvBase, policy: MaskedPolicy, options: Options) -> None:
        super().__init__(env, policy, options)
        self.groups, device = list(groups_of(env).values()), options.device
        self._recurrent = any(actor_of(policy, group.name).memory_keys for group in self.groups)
        self.losses = nn.ModuleList(
            ppo_loss(
                policy,
                group.name,
                central_critic=options.central_critic,
                gamma=options.gamma,
                lmbda=options.lmbda,
                hidden=options.hidden,
                clip_epsilon=options.clip,
                entropy_coeff=options.entropy,
                critic_coeff=0.5,
                loss_critic_type="l2",
                normalize_advantage=True,
                log_explained_variance=False,
            )
            for group in self.groups
        ).to(device)
        self.critics = nn.ModuleList(loss.get_submodule("critic_network") for loss in self.losses)
        self.scales = nn.ModuleList(RewardScale(options.gamma) for _ in self.groups).to(device)
        parameters = [*policy.parameters(), *self.critics.parameters()]
        self.optimizer = torch.optim.Adam(parameters, options.lr, eps=1e-5, fused=True)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name).state_dict() for name in _SAVED}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _SAVED:
            getattr(self, name).load_state_dict(state[name])

    def update(self, batch: TensorDictBase, progress: float) -> dict[str, float]:
        options = self.options
        self.optimizer.param_groups[0]["lr"] = options.lr * (1 - progress * options.anneal)
        batch = batch.copy()
        following = batch.get("next")
        for group, scale in zip(self.groups, self.scales, strict=True):
            scaled = scale(agent_rewards(group, following), agent_flags(group, following, "done"))
            following.set(group.key("reward"), scaled.unsqueeze(-1))
        learners = self._learners(batch)
        steady = [learner.steady_parameters for learner in learners]
        adam = ClippedAdam(self.optimizer, chain(*steady) if all(steady) else ())
        with set_recurrent_mode(self._recurrent):
            for _ in range(options.epochs):
                for indices in self._minibatches(batch):
                    adam.zero_grad()
                    terms = [learner.backward(indices) for learner in learners]
                    adam.step()
        return {"entropy": statistics.fmean(float(each["entropy"]) for each in terms)}

    def _learners(self, batch: TensorDictBase) -> list[PlainPPO]:
        """Each group's loss on this batch, with its advantages estimated."""
        learners = []
        for loss in cast(Iterable[GroupPPOLoss], self.losses):
            fused = not self._recurrent and FusedPPO.fits(loss)
            learners.append(
                FusedPPO(loss, batch) if fused else PlainPPO(loss, batch, self._recurrent)
            )
        return learners

    def _minibatches(self, batch: TensorDictBase) -> tuple[Tensor, ...]:
        # A recurrent net learns from whole sequences.
        rows = len(batch) if self._recurrent else batch.numel()
        count = min(max(1, round(batch.numel() / self.options.minibatch)), rows)
        return torch.randperm(rows, device=batch.device).tensor_split(count)
