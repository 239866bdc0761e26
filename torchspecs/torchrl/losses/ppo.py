"""PPO's loss for one group, as a TorchRL `ClipPPOLoss`. The maths is in `algorithms/ppo.py`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn
from torchrl.objectives import ClipPPOLoss, ValueEstimators

from torchspecs._arguments import real_number
from torchspecs.algorithms.critics.base import ValueNet
from torchspecs.algorithms.critics.shaped import ShapedCritic
from torchspecs.algorithms.critics.state_value import default_critic
from torchspecs.algorithms.ppo import (
    entropy_loss,
    mean_weights,
    ppo_loss,
    standardised,
    with_checked_actions,
)
from torchspecs.algorithms.returns.advantage import AdvantageEstimator, active_agents, by_agent
from torchspecs.errors import SetupError, unknown_name
from torchspecs.masks.history import history_key
from torchspecs.networks.inputs import input_specs
from torchspecs.networks.mlp import DEFAULT_HIDDEN
from torchspecs.networks.shaped.base import ShapedNet
from torchspecs.spec.batch import Key
from torchspecs.spec.groups import Group
from torchspecs.spec.tensordicts import as_batch
from torchspecs.torchrl.internals.core import set_value_estimator
from torchspecs.torchrl.internals.ppo import (
    Scored,
    clip_sides,
    has_critic,
    scaled_advantage,
    scored,
)
from torchspecs.torchrl.losses.replayed import ReplayedLoss, Terms
from torchspecs.torchrl.policies.base import actor_of
from torchspecs.torchrl.policies.stochastic import MaskedPolicy

_REDUCTIONS = ("mean", "sum", "none")


def make_ppo_loss(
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
    value_key = actor.group.key("state_value")
    if critic is None:
        critic = CriticModule(default_critic(actor, hidden, central=central_critic), value_key)
    elif isinstance(critic, ShapedNet):
        critic = CriticModule(ShapedCritic(actor, critic), value_key)
    elif not isinstance(critic, TensorDictModuleBase):
        critic = TensorDictModule(critic, list(input_specs(actor.spec, actor.group)), [value_key])
    elif value_key not in critic.out_keys:
        raise SetupError(f"the critic writes {critic.out_keys}; expected {value_key!r}.")
    own = policy.for_group(actor.group.name)
    return GroupPPOLoss(own, critic, actor.group, gamma, lmbda, **options)


class CriticModule(TensorDictModuleBase):
    """One of our critics as a tensordict module, with the critic's own state dict."""

    def __init__(self, critic: ValueNet, value_key: NestedKey) -> None:
        super().__init__()
        for name, part in critic.named_children():
            self.add_module(name, part)
        self._critic = [critic]  # In a list it is no submodule, and adds no name to the keys.
        self.in_keys = list(critic.in_keys)
        self.out_keys = [value_key]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        value = self._critic[0](as_batch(tensordict))
        return tensordict.set(self.out_keys[0], value.unsqueeze(-1))


class DecisionGAE(TensorDictModuleBase):
    """An `AdvantageEstimator` as a value estimator, for a batch whose last dimension is time.

    It writes `"advantage"`, `"value_target"`, the `"state_value"` that `clip_value` measures from
    and, where agents can wait, `"credited"`: the moves whose outcome the batch holds.
    """

    def __init__(self, estimator: AdvantageEstimator, critic: TensorDictModuleBase) -> None:
        super().__init__()
        self.estimator = estimator
        self.critic = critic
        self.in_keys = [*critic.in_keys, "next"]
        names = ("advantage", "value_target", "state_value")
        self.out_keys = [estimator.group.key(name) for name in names]

    @property
    def gamma(self) -> float:
        return self.estimator.gamma

    @property
    def lmbda(self) -> float:
        return self.estimator.lmbda

    def set_keys(self, **keys: object) -> None:
        """TorchRL's losses pass their keys on; ours follow from the group."""

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase, **_: object) -> TensorDictBase:
        if not tensordict.ndim:
            raise SetupError("advantages need a batch whose last dimension is time; got one step.")
        value = self._value(tensordict)
        next_value = self._value(tensordict.get("next"))
        tensordict.set(self.estimator.group.key("state_value"), value.unsqueeze(-1))
        credited = write_advantages(self.estimator, tensordict, value, next_value)
        if credited is not None:
            tensordict.set(self.estimator.group.key("credited"), credited)
        return tensordict

    def _value(self, states: TensorDictBase) -> Tensor:
        group = self.estimator.group
        return by_agent(group, states, self.critic(states.copy()).get(group.key("state_value")))


def write_advantages(
    estimator: AdvantageEstimator, steps: TensorDictBase, value: Tensor, next_value: Tensor
) -> Tensor | None:
    """Write `"advantage"` and `"value_target"`, and return which moves are credited."""
    advantage, value_target, credited = estimator(as_batch(steps), value, next_value)
    steps.set(estimator.group.key("advantage"), advantage.unsqueeze(-1))
    steps.set(estimator.group.key("value_target"), value_target.unsqueeze(-1))
    return credited


class GroupPPOLoss(ClipPPOLoss, ReplayedLoss):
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
        if isinstance(options.get("entropy_coeff"), Mapping):
            raise SetupError(
                "entropy_coeff is a mapping; expected one number, since the policy has one entropy"
                " for all the parts of its action."
            )
        super().__init__(actor, critic, reduction="none", **{"functional": False, **options})
        self._group = group
        self._standardises = normalize_advantage
        self._reduction = reduction
        self._pays_the_dead = actor_of(actor).native.pays_the_dead
        self._discounts: dict[str, float] = {}
        self.set_keys(
            advantage=group.key("advantage"),
            value_target=group.key("value_target"),
            value=group.key("state_value"),
        )
        self.make_value_estimator(gamma=gamma, lmbda=lmbda)

    def make_value_estimator(
        self, value_type: ValueEstimators | None = None, **hyperparams: float
    ) -> None:
        """Set `gamma` and `lmbda` anew. The estimator is always GAE over an agent's own moves."""
        if getattr(value_type, "name", "GAE") != "GAE" or set(hyperparams) - {"gamma", "lmbda"}:
            raise SetupError(
                "this loss estimates with GAE, from `gamma` and `lmbda`. For another estimator, run"
                " it on the batch yourself."
            )
        given = {name: real_number(name, value, 0, 1) for name, value in hyperparams.items()}
        discounts = getattr(self, "_discounts", {}) | given  # TorchRL's `set_keys` may come first.
        self._discounts = discounts
        estimator = AdvantageEstimator(self._group, **discounts, pays_the_dead=self._pays_the_dead)
        set_value_estimator(self, DecisionGAE(estimator, self.critic_network))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """`loss_objective`, `loss_entropy` and `loss_critic`, beside TorchRL's diagnostics."""
        group = self._group
        td = tensordict.copy()
        if td.get(group.log_prob_key, None) is None:
            raise SetupError(
                f"the batch has no {group.log_prob_key!r}. PPO learns only from steps"
                " that its policy took: env.rollout(steps, policy)."
            )
        is_new = td.get(self.tensor_keys.advantage, None) is None
        if is_new:
            self.value_estimator(td)
        if td.get(group.mask_key, None) is not None and not torch.compiler.is_compiling():
            stored = as_batch(td)
            checked = with_checked_actions(group, stored, self._counted(td))
            if checked is not stored:
                td.set(group.mask_key, checked[group.mask_key])
        advantage = scaled_advantage(self, td, is_new=is_new)
        td.set(self.tensor_keys.advantage, advantage)
        return TensorDict(self._fast_terms(td), batch_size=[])

    def _counted(self, td: TensorDictBase) -> Tensor | None:
        """The moves that the loss averages over; None for all."""
        counted: Tensor | None = td.get(self._group.key("credited"), None)
        return active_agents(self._group, td) if counted is None else counted

    def _keys_read(self) -> list[Key]:
        group = self._group
        keys = self.tensor_keys
        return [
            *self.actor_network.in_keys,
            *self.actor_network.out_keys,
            *self.critic_network.in_keys,
            *group.limit_keys,
            *(group.active_key, group.key("credited"), history_key(group)),
            *(key for key in (keys.action, keys.sample_log_prob) if isinstance(key, str | tuple)),
            *(keys.advantage, keys.value_target, keys.value),
        ]

    def _networks_run(self) -> list[nn.Module] | None:
        if type(self) is not GroupPPOLoss or type(self.actor_network) is not MaskedPolicy:
            return None
        actor = actor_of(self.actor_network)
        if self.functional or self.actor_network.env_missions:
            return None
        if actor.has_dependent_branches or actor.memory_keys:
            return None
        return [actor.net, self.critic_network]

    def _terms(self, td: TensorDictBase) -> Terms:
        advantage = td.get(self.tensor_keys.advantage).squeeze(-1)
        everyone = torch.ones_like(advantage, dtype=torch.bool)
        counted = self._counted(td)
        counted = everyone if counted is None else counted
        if self._standardises:
            advantage = standardised(advantage, counted)

        moves = scored(self, td, advantage.shape)
        weight = self._weights(counted, advantage.dtype)
        clip = clip_sides(self)
        out = _diagnostics(moves, counted, clip)
        corrected = weight * torch.where(counted, moves.log_correction, 0).exp()
        advantage = torch.where(counted, advantage, 0)
        no_change = torch.zeros_like(moves.log_ratio)
        out["loss_objective"] = ppo_loss(
            moves.log_ratio, no_change, advantage, corrected, clip=clip
        )
        if self.entropy_bonus:
            entropy = moves.distribution.entropy()
            out["entropy"] = (mean_weights(counted, entropy.dtype) * entropy.detach()).sum()
            out["loss_entropy"] = self.entropy_coeff * entropy_loss(entropy, weight)
        if has_critic(self):
            # The advantages of the living bootstrap from the values of the dead.
            out |= self._critic_terms(td, everyone if self._pays_the_dead else counted)
        if self._reduction != "none":
            out |= {name: value.sum() for name, value in out.items() if name.startswith("loss_")}
        return out

    def _weights(self, counted: Tensor, dtype: torch.dtype) -> Tensor:
        return mean_weights(counted, dtype) if self._reduction == "mean" else counted.to(dtype)

    def _critic_terms(self, td: TensorDictBase, counted: Tensor) -> dict[str, Tensor]:
        """The error is TorchRL's, which has the options for its kind and for clipping it."""
        error, clip_fraction, explained_variance = self.loss_critic(td)
        error = torch.where(counted, error.reshape(counted.shape), 0)
        terms = {
            "loss_critic": self._weights(counted, error.dtype) * error,
            "value_clip_fraction": clip_fraction,
            "explained_variance": explained_variance,
        }
        return {name: value for name, value in terms.items() if value is not None}


@torch.no_grad()
def _diagnostics(moves: Scored, counted: Tensor, clip: tuple[float, float]) -> dict[str, Tensor]:
    """`ClipPPOLoss`'s figures about the ratios, over the moves that count."""
    weight = mean_weights(counted, moves.log_ratio.dtype)
    log_ratio = torch.where(counted, moves.log_ratio, 0)
    change = log_ratio.expm1()
    ratio = torch.where(counted, (log_ratio + moves.log_correction).exp(), 0)
    mean_ratio = (weight * ratio).sum()
    return {
        "clip_fraction": (weight * ((change < -clip[0]) | (change > clip[1]))).sum(),
        "kl_approx": -(weight * log_ratio).sum(),
        "ESS": mean_ratio.square() / (weight * ratio.square()).sum(),
        "max_ratio": ratio.max(),
        "mean_ratio": mean_ratio,
    }
