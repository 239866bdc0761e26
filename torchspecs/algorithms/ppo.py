"""Proximal policy optimisation."""

import statistics
from collections.abc import Iterable
from itertools import chain
from typing import Any, cast

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase
from torchrl.modules import set_recurrent_mode

from torchspecs.algorithms.adam import ClippedAdam
from torchspecs.algorithms.base import Algorithm
from torchspecs.algorithms.critics.shaped import ShapedCritic
from torchspecs.algorithms.critics.state_value import OwnCritic, default_critic
from torchspecs.algorithms.ppo_gradient import FusedPPO, PlainPPO
from torchspecs.algorithms.returns.pending import PendingMoves
from torchspecs.algorithms.returns.scale import ReturnTracker
from torchspecs.errors import SetupError
from torchspecs.masks.rules import Rules
from torchspecs.networks.shaped.base import ShapedNet
from torchspecs.networks.shaped.places import ByPlace
from torchspecs.policy.actor import Actor
from torchspecs.policy.base import actors_of
from torchspecs.policy.critic import Critic
from torchspecs.policy.group_net import Nets
from torchspecs.policy.stochastic import MaskedPolicy
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.losses.ppo import GroupPPOLoss, ppo_loss
from torchspecs.training.options import Options

# As in other libraries, so that a `target_kl` carries over.
_KL_MARGIN = 1.5


class StateValue(Critic):
    """Holds a module that writes `"state_value"`."""

    def __init__(self, net: TensorDictModuleBase) -> None:
        super().__init__(net.in_keys)
        self.net = net

    @property
    def scores_rows(self) -> bool:
        return isinstance(self.net, ShapedCritic) and self.net.scores_rows

    def on_rows(self, inputs: list[Tensor]) -> Tensor:
        value = self.net.on_rows(inputs).squeeze(-1)
        return value * self.scale.divisor.to(value)

    def scaled_value(self, actor: Actor, td: TensorDictBase) -> Tensor:
        return self.net(td).get(actor.group.key("state_value")).squeeze(-1)


class PPO(Algorithm[MaskedPolicy]):
    """One loss and one return scale per group, under one optimiser."""

    @staticmethod
    def build_policy(spec: Spec, net: Nets, mask_hook: Rules, options: Options) -> MaskedPolicy:
        return MaskedPolicy(spec, net, mask_hook=mask_hook)

    @staticmethod
    def build_critic(actor: Actor, own: nn.Module | None, options: Options) -> StateValue:
        if own is None:
            return StateValue(default_critic(actor, options.hidden, central=options.central_critic))
        if options.central_critic and not isinstance(own, TensorDictModuleBase):
            raise SetupError(
                "`central_critic` picks the default critic, and `critic` replaces it. Name your"
                " critic's inputs, as in TensorDictModule(critic, ['state'], ['state_value'])."
            )
        if isinstance(own, ShapedNet):
            return StateValue(ShapedCritic(actor, own))
        return StateValue(OwnCritic(actor, own, normalize=bool(options.normalize)))

    def __init__(self, env: EnvBase, policy: MaskedPolicy, options: Options) -> None:
        super().__init__(env, policy, options)
        actors = actors_of(policy)
        critics = [cast(StateValue, actor.critic) for actor in actors]
        self.groups = [actor.group for actor in actors]
        self._recurrent = any(actor.memory_keys for actor in actors)
        self._pending = PendingMoves(actors)
        self.losses = nn.ModuleList(
            ppo_loss(
                policy,
                group.name,
                critic=critic.net,
                gamma=options.gamma,
                lmbda=options.lmbda,
                clip_epsilon=options.clip,
                entropy_coeff=options.scheduled("entropy", 0),
                critic_coeff=0.5,
                loss_critic_type="l2",
                normalize_advantage=True,
                log_explained_variance=False,
            )
            for group, critic in zip(self.groups, critics, strict=True)
        ).to(options.device)
        self._returns = [
            ReturnTracker(group, critic.scale, options.gamma)
            for group, critic in zip(self.groups, critics, strict=True)
        ]
        # A user's critic may share layers with the policy.
        trained = nn.ModuleList([policy, *critics])
        parameters = list(trained.parameters())
        # Where rows are interchangeable these get only noise, which Adam would pile up.
        self._by_place = [part.weight for part in trained.modules() if isinstance(part, ByPlace)]
        self.optimizer = torch.optim.Adam(parameters, 0.0, eps=1e-5, fused=True)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])

    def update(self, batch: TensorDictBase, progress: float) -> dict[str, float]:
        options = self.options
        self.optimizer.param_groups[0]["lr"] = options.scheduled("lr", progress)
        for loss in cast(Iterable[GroupPPOLoss], self.losses):
            loss.entropy_coeff.fill_(options.scheduled("entropy", progress))
        self._check(batch)
        batch = batch.copy()
        for group, returns in zip(self.groups, self._returns, strict=True):
            returns.update(batch)
            batch.set(("next", *group.prefix, "reward"), returns.scaled(batch.get("next")))
        joined = self._pending.joined(batch)
        frames = None if joined is batch else self._pending.due_frames(joined).flatten()
        learners = self._learners(joined)
        steady = [learner.steady_parameters for learner in learners]
        adam = ClippedAdam(self.optimizer, chain(*steady) if all(steady) else (), self._by_place)
        epochs = (self._minibatches(batch, frames) for _ in range(options.epochs))
        minibatches = chain.from_iterable(epochs)
        figures = {}
        with set_recurrent_mode(self._recurrent):
            for number, indices in enumerate(minibatches):
                adam.zero_grad()
                terms = [learner.backward(indices) for learner in learners]
                if options.target_kl is not None:
                    figures["kl"] = max(learner.kl(indices) for learner in learners)
                    # New statistics alone move the policy, which must not stop all learning.
                    if number and figures["kl"] > _KL_MARGIN * options.target_kl:
                        break
                adam.step()
        return {"entropy": statistics.fmean(float(each["entropy"]) for each in terms), **figures}

    def _learners(self, batch: TensorDictBase) -> list[PlainPPO]:
        """Each group's loss on this batch, with its advantages estimated."""
        learners = []
        for loss in cast(Iterable[GroupPPOLoss], self.losses):
            fused = not self._recurrent and FusedPPO.fits(loss)
            learners.append(
                FusedPPO(loss, batch) if fused else PlainPPO(loss, batch, self._recurrent)
            )
        return learners

    def _minibatches(self, batch: TensorDictBase, due: Tensor | None) -> tuple[Tensor, ...]:
        """`due` marks the frames to learn from, if earlier steps were put in front of `batch`."""
        # A recurrent net learns from whole sequences.
        rows = len(batch) if self._recurrent else batch.numel()
        count = min(max(1, round(batch.numel() / self.options.minibatch)), rows)
        if due is not None and not self._recurrent:
            frames = due.nonzero().flatten()
            return frames[torch.randperm(len(frames), device=due.device)].tensor_split(count)
        return torch.randperm(rows, device=batch.device).tensor_split(count)
