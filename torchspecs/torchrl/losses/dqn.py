"""Q-learning as a `LossModule`: DQN for one agent, independent Q-learning for a group."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensordict import NestedKey, TensorDictParams
from torch import Tensor

from torchspecs.algorithms.dqn import dqn_loss
from torchspecs.algorithms.gradient import Figures
from torchspecs.algorithms.steps import GroupSteps
from torchspecs.algorithms.td import TDSettings
from torchspecs.errors import SetupError
from torchspecs.policy.group_net import GroupNet
from torchspecs.torchrl.losses.off_policy import OffPolicyLoss
from torchspecs.torchrl.policies.q_policy import MaskedQPolicy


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
        self.double_dqn = double_dqn
        self.delay_value = delay_value
        self._add_network(self._actor.net, "value_network", delayed=delay_value)
        self.out_keys = ["loss"]

    def _figures(self, team: list[GroupSteps], settings: TDSettings) -> Figures:
        return self._q_loss(team, settings._replace(double=self.double_dqn))

    def _q_loss(self, team: list[GroupSteps], settings: TDSettings) -> Figures:
        return dqn_loss(team[0], settings)

    @contextmanager
    def _target_weights(self) -> Iterator[None]:
        online = self._running_statistics()
        with super()._target_weights():
            # TorchRL's updaters leave a target's buffers as they were at the start.
            for target, current in zip(self._running_statistics(), online, strict=True):
                target.data.copy_(current)
            yield

    def _running_statistics(self) -> list[Tensor]:
        return [buffer for actor, _ in self._team for buffer in actor.net.running_statistics()]
