"""Q-learning: DQN for one agent, independent Q-learning for a group."""

from contextlib import AbstractContextManager

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, TensorDictParams
from torch import Tensor

from torchspecs._compat.torch_modules import using_weights
from torchspecs.algorithms.steps import GroupSteps
from torchspecs.errors import SetupError
from torchspecs.policy.group_net import GroupNet
from torchspecs.policy.q_policy import MaskedQPolicy, best_choices, value_of
from torchspecs.torchrl.losses.off_policy import OffPolicyLoss


class MaskedDQNLoss(OffPolicyLoss):
    """Bootstraps from the best action that the policy would be allowed in the next state."""

    value_network: GroupNet
    value_network_params: TensorDictParams
    target_value_network_params: TensorDictParams

    def __init__(
        self,
        policy: MaskedQPolicy,
        group: NestedKey | None = None,
        *,
        gamma: float = 0.99,
        double_dqn: bool = False,
        delay_value: bool = True,
        loss_function: str = "l2",
    ) -> None:
        if not isinstance(policy, MaskedQPolicy):
            raise SetupError(f"Q-learning needs a ts.MaskedQPolicy; got a {type(policy).__name__}.")
        if double_dqn and not delay_value:
            raise SetupError("double_dqn needs a target network. Leave delay_value at True.")
        super().__init__(policy, group, gamma, loss_function)
        self.double_dqn, self.delay_value = double_dqn, delay_value
        self.convert_to_functional(
            self._actor.net, "value_network", create_target_params=delay_value
        )
        self.out_keys = ["loss"]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The `"loss"` of a batch of steps."""
        return TensorDict(loss=self._independent_loss(self._steps, tensordict))

    def _independent_loss(self, steps: GroupSteps, batch: TensorDictBase) -> Tensor:
        """The loss of a group in which each agent learns from its own rewards."""
        now, following = steps.states(batch)
        value, next_value, stops = self._agent_values(steps, now, following, steps.acting(batch))
        target, counted = self._target(steps, batch, next_value, stops)
        return self._value_loss(batch, [value], target, counted)

    def _weights(self, steps: GroupSteps, *, target: bool) -> AbstractContextManager[object]:
        """A context in which a group's net has its online weights, or its target ones."""
        params = self.target_value_network_params if target else self.value_network_params
        return using_weights(self.value_network, params)

    def _agent_values(
        self,
        steps: GroupSteps,
        now: TensorDictBase,
        following: TensorDictBase,
        acting: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The value of each agent's stored action, and of its best next one by the target net.

        With them comes whether a sum of rewards must stop at each `[*batch]` step: always, or with
        `sums_greedy_steps` where an agent's next stored action is not its best.
        """
        actor = steps.actor
        net = actor.net
        branches = actor.group.branches
        choices, stored = steps.stored(now, acting)
        shown = actor.mask_before_draw(now, stored) if net.takes_tensordict else stored.mask
        given = actor.constraints_from_env(following)
        online_next_q = None
        with self._weights(steps, target=False):
            value = value_of(net(now, shown)[0], choices, branches)
            statistics = net.running_statistics()
            # A net's own mask is the one that it writes now, not the one its target copy would.
            if self.double_dqn or net.takes_tensordict:
                with torch.no_grad(), net.in_eval_mode():
                    online_next_q, constraints = actor.scores_and_constraints(following, given)
        with torch.no_grad():
            if online_next_q is None:
                constraints = actor.apply_hooks(following, given)
            constraints = actor.resolve(following, constraints)
            with self._weights(steps, target=True), net.in_eval_mode():
                # TorchRL's updaters leave a target's buffers as they were at the start.
                for own, online in zip(net.running_statistics(), statistics, strict=True):
                    own.data.copy_(online)
                next_q = net(following, constraints.mask)[0]
            ranked = online_next_q if self.double_dqn and online_next_q is not None else next_q
            best = best_choices(
                ranked, branches, constraints, actor.branch_masks(following, constraints)
            )
        stops = torch.ones(now.batch_size, dtype=torch.bool, device=value.device)
        if self.sums_greedy_steps:
            differs = best.choices != choices.roll(-1, now.ndim - 1)
            stops = differs.flatten(now.ndim).any(-1)
        return value, value_of(next_q, best.choices, branches), stops
