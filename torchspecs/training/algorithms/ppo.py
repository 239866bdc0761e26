"""PPO updates for every group of a policy."""

from collections.abc import Iterator

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.modules import set_recurrent_mode

from torchspecs.actions.groups import Group, as_path
from torchspecs.errors import SetupError
from torchspecs.losses.advantage import agent_flags, agent_rewards
from torchspecs.losses.ppo import ppo_loss
from torchspecs.policies.stochastic import MaskedPolicy
from torchspecs.training.options import Options

_MAX_GRADIENT_NORM = 0.5


class RewardScale(nn.Module):
    """Divides rewards by the spread of their discounted sums so far, to suit any task."""

    moments: Tensor

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self._gamma = gamma
        self._discounted: Tensor | float = 0.0
        self.register_buffer("moments", torch.zeros(3, dtype=torch.float64))

    def forward(self, reward: Tensor, done: Tensor) -> Tensor:
        """Scale `[envs, time, ...]` rewards."""
        sums = []
        for paid, carried in zip(reward.unbind(1), (self._gamma * ~done).unbind(1), strict=True):
            sums.append(self._discounted + paid)
            self._discounted = sums[-1] * carried
        seen = torch.stack(sums).double()
        self.moments += torch.stack(
            [seen.new_tensor(seen.numel()), seen.sum(), seen.square().sum()]
        )
        count, total, squares = self.moments
        # The floor holds where every return is the same, as before a sparse reward is first met.
        variance = (squares / count - (total / count) ** 2).clamp(min=1e-4 * squares / count + 1e-8)
        return reward / variance.sqrt().to(reward.dtype)


class Learner(nn.Module):
    """One loss and one reward scale a group, under one optimiser."""

    def __init__(self, policy: MaskedPolicy, options: Options) -> None:
        super().__init__()
        self._options, self._groups = options, list(policy._groups.values())
        self._recurrent = any(as_path(key)[0] == "next" for key in policy.out_keys)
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
            for group in self._groups
        )
        self.critics = nn.ModuleList(loss.get_submodule("critic_network") for loss in self.losses)
        self.scales = nn.ModuleList(RewardScale(options.gamma) for _ in self._groups)
        self.to(options.device)
        self._parameters_trained = [*policy.parameters(), *self.critics.parameters()]
        self.optimizer = torch.optim.Adam(
            self._parameters_trained, options.lr, eps=1e-5, fused=True
        )

    def update(self, batch: TensorDictBase, progress: float) -> dict[str, float]:
        """Learn from an `[envs, time]` batch. `progress`, from 0 to 1, anneals the step size."""
        options = self._options
        self.optimizer.param_groups[0]["lr"] = options.lr * (1 - progress * options.anneal)
        batch = batch.copy()
        for group, loss, scale in zip(self._groups, self.losses, self.scales, strict=True):
            _scale_rewards(group, batch.get("next"), scale)
            loss.value_estimator(batch)  # type: ignore[operator]
        batch = batch.exclude("next", "collector")
        with set_recurrent_mode(self._recurrent):
            for _ in range(options.epochs):
                for minibatch in self._minibatches(batch):
                    results = [loss(minibatch) for loss in self.losses]
                    self._step(results)
        entropy = torch.stack([result.get("entropy") for result in results]).mean()
        return {"entropy": float(entropy)}

    def _minibatches(self, batch: TensorDictBase) -> Iterator[TensorDictBase]:
        # A recurrent net learns from whole stretches of time.
        rows = batch if self._recurrent else batch.reshape(-1)
        count = min(max(1, round(batch.numel() / self._options.minibatch)), len(rows))
        for indices in torch.randperm(len(rows), device=batch.device).tensor_split(count):
            yield rows[indices]

    def _step(self, results: list[TensorDictBase]) -> None:
        terms = [v for result in results for name, v in result.items() if name.startswith("loss_")]
        self.optimizer.zero_grad()
        torch.stack(terms).sum().backward()
        norm = nn.utils.clip_grad_norm_(self._parameters_trained, _MAX_GRADIENT_NORM)
        if not norm.isfinite():
            raise SetupError(
                "a gradient is not finite, so training stops before it spoils the weights. Look for"
                " NaN or inf in the env's observations and rewards, or lower `lr`."
            )
        self.optimizer.step()


def _scale_rewards(group: Group, following: TensorDictBase, scale: nn.Module) -> None:
    scaled = scale(agent_rewards(group, following), agent_flags(group, following, "done"))
    following.set(group.key("reward"), scaled.unsqueeze(-1))
