"""TorchRL's clipped PPO loss for one group's acting agents."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torchrl.objectives import ClipPPOLoss

from torchspecs._arguments import real_number
from torchspecs.algorithms.critics.shaped import ShapedCritic
from torchspecs.algorithms.critics.stand_ins import pays_the_dead
from torchspecs.algorithms.critics.state_value import default_critic
from torchspecs.algorithms.returns.advantage import DecisionGAE, active_agents
from torchspecs.errors import SetupError, unknown_name
from torchspecs.masks.legality import check_stored_actions
from torchspecs.networks.inputs import input_specs
from torchspecs.networks.mlp import DEFAULT_HIDDEN
from torchspecs.networks.shaped.base import ShapedNet
from torchspecs.policy.base import actor_of
from torchspecs.policy.stochastic import MaskedPolicy
from torchspecs.spec.groups import Group
from torchspecs.torchrl.internals.core import set_value_estimator

_REDUCTIONS = ("mean", "sum", "none")


def ppo_loss(
    policy: MaskedPolicy,
    group: NestedKey | None = None,
    *,
    critic: nn.Module | None = None,
    central_critic: bool | str = False,
    gamma: float = 0.99,
    lmbda: float = 0.95,
    hidden: Sequence[int] = DEFAULT_HIDDEN,
    **options: Any,
) -> "GroupPPOLoss":
    """The PPO loss of one group. `options` go to `ClipPPOLoss`."""
    if not isinstance(policy, MaskedPolicy):
        raise SetupError(f"PPO needs a ts.MaskedPolicy; got a {type(policy).__name__}.")
    actor = actor_of(policy, group)
    chosen, spec = actor.group, actor.spec
    if critic is None:
        critic = default_critic(actor, hidden, central=central_critic)
    elif isinstance(critic, ShapedNet):
        critic = ShapedCritic(actor, critic)
    elif not isinstance(critic, TensorDictModuleBase):
        inputs = list(input_specs(spec, chosen))
        critic = TensorDictModule(critic, inputs, [chosen.key("state_value")])
    elif chosen.key("state_value") not in critic.out_keys:
        raise SetupError(
            f"the critic writes {critic.out_keys}; expected {chosen.key('state_value')!r}."
        )
    return GroupPPOLoss(policy.for_group(chosen.name), critic, chosen, gamma, lmbda, **options)


class GroupPPOLoss(ClipPPOLoss):
    """Averages over the agents that acted. Call `value_estimator` on each batch first."""

    def __init__(
        self,
        actor: MaskedPolicy,
        critic: TensorDictModuleBase,
        group: Group,
        gamma: float,
        lmbda: float,
        *,
        normalize_advantage: bool = False,
        reduction: str = "mean",
        **options: Any,
    ) -> None:
        if reduction not in _REDUCTIONS:
            raise SetupError(unknown_name("reduction", reduction, _REDUCTIONS))
        super().__init__(actor, critic, reduction="none", **{"functional": False, **options})
        self._group, self._standardises, self._reduction = group, normalize_advantage, reduction
        self._pays_the_dead = pays_the_dead(actor_of(actor))
        self.set_keys(
            advantage=group.key("advantage"),
            value_target=group.key("value_target"),
            value=group.key("state_value"),
        )
        self.make_value_estimator(gamma=gamma, lmbda=lmbda)

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> None:
        """Set `gamma` and `lmbda` anew. The estimator is always GAE over an agent's own moves."""
        if getattr(value_type, "name", "GAE") != "GAE" or set(hyperparams) - {"gamma", "lmbda"}:
            raise SetupError(
                "this loss estimates with GAE, from `gamma` and `lmbda`. For another estimator, run"
                " it on the batch yourself."
            )
        given = {name: real_number(name, value, 0, 1) for name, value in hyperparams.items()}
        self._discounts: dict[str, float] = {**getattr(self, "_discounts", {}), **given}
        estimator = DecisionGAE(
            self._group, self.critic_network, **self._discounts, pays_the_dead=self._pays_the_dead
        )
        set_value_estimator(self, estimator)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """`loss_objective`, `loss_entropy` and `loss_critic`, beside TorchRL's diagnostics."""
        group, td = self._group, tensordict.copy()
        if td.get(group.log_prob_key, None) is None:
            raise SetupError(
                f"the batch has no {group.log_prob_key!r}. PPO learns only from steps"
                " that its policy took: env.rollout(steps, policy)."
            )
        if td.get(self.tensor_keys.advantage, None) is None:
            self.value_estimator(td)
        counted = td.get(group.key("credited"), active_agents(group, td))
        self._refuse_forbidden_actions(td, counted)
        advantage = td.get(self.tensor_keys.advantage)
        if self._standardises:
            td.set(self.tensor_keys.advantage, _standardised(advantage, counted))
        out = super().forward(td)
        for name in [key for key in out.keys() if key.startswith("loss_")]:
            # The advantages of the living bootstrap from the values of the dead.
            rows = None if name == "loss_critic" and self._pays_the_dead else counted
            out.set(name, self._reduced(out.get(name).reshape(advantage.shape[:-1]), rows))
        return out

    def _refuse_forbidden_actions(self, td: TensorDictBase, counted: Tensor | None) -> None:
        group = self._group
        mask = td.get(group.mask_key, None)
        if mask is None or torch.compiler.is_compiling():
            return
        choices = group.read_actions(td).discrete
        forbidden = check_stored_actions(group, mask.bool(), choices, counted)
        if forbidden is not None:
            # The loss ignores these rows, but a log-probability of -inf would make gradients NaN.
            td.set(group.mask_key, mask.bool() | forbidden)

    def _reduced(self, loss: Tensor, counted: Tensor | None) -> Tensor:
        kept = loss if counted is None else torch.where(counted, loss, 0)
        if self._reduction == "none":
            return kept
        if self._reduction == "sum":
            return kept.sum()
        return kept.mean() if counted is None else kept.sum() / counted.sum().clamp(min=1)


def _standardised(advantage: Tensor, counted: Tensor | None) -> Tensor:
    sample = advantage if counted is None else advantage[counted]
    if sample.numel() < 2:
        return advantage
    spread, mean = torch.std_mean(sample)
    return (advantage - mean) / (spread + 1e-8)
