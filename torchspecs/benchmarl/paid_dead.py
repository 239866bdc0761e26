"""Targets for a group whose dead share its later rewards, as in SMAC.

The dead observe zeros, so a value learned for them is one average over all their steps. That
overrates an early death, and teaches suicide.
"""

from collections.abc import Callable
from functools import partial

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import LossModule, PPOLoss
from torchrl.objectives.multiagent import QMixerLoss

from torchspecs.algorithms.critics.stand_ins import StandIns
from torchspecs.algorithms.returns.advantage import AdvantageEstimator, agent_rewards
from torchspecs.benchmarl.turns import estimate_advantages
from torchspecs.kernels.scan import scan_backward
from torchspecs.spec.groups import Group
from torchspecs.spec.tensordicts import as_batch


class PaidDead:
    """Has the living stand in for the dead, and where none can, sums the rewards that follow."""

    def __init__(self, group: Group, loss: LossModule) -> None:
        self._group = group
        self._loss = loss
        self._stand_ins = StandIns(group)
        estimator = loss.value_estimator
        self._gamma = float(estimator.gamma)
        if isinstance(loss, PPOLoss):
            self._advantages = AdvantageEstimator(
                group, self._gamma, float(estimator.lmbda), pays_the_dead=True
            )
        elif not isinstance(loss, QMixerLoss):
            estimator.value_estimate = partial(self._target, estimator.value_estimate)

    def valued(self, td: TensorDictBase) -> Tensor:
        """Those whose own value is learned: the living, and the dead that have no stand-in."""
        alive = td.get(self._group.active_key)
        return alive | ~self._stand_ins.covered(alive)

    def credit(self, batch: TensorDictBase) -> TensorDictBase:
        """Correct a processed `[envs, time]` batch."""
        batch = batch.clone(recurse=False)
        following = batch.get("next")
        alive = following.get(self._group.active_key)
        self._stand_ins.compare(agent_rewards(self._group, as_batch(following)))
        if isinstance(self._loss, PPOLoss):
            estimate_advantages(self._advantages, batch)
        elif isinstance(self._loss, QMixerLoss):
            self._sum_to_the_end(following, alive.any(-1, keepdim=True))
        else:
            covered = self._stand_ins.covered(alive).unsqueeze(-1)
            self._sum_to_the_end(following.get(self._group.name), covered)
        return batch

    def _target(
        self, estimate: Callable[..., Tensor], td: TensorDictBase, **options: object
    ) -> Tensor:
        """A one-step target. Stand-ins get the same reward, so theirs serves the dead as it is."""
        target = estimate(td, **options).squeeze(-1)
        alive = td.get("next").get(self._group.active_key)
        return self._stand_ins.values(target, alive).unsqueeze(-1)

    def _sum_to_the_end(self, following: TensorDictBase, has_value: Tensor) -> None:
        """Give a step after which there is no value its whole return, if the batch holds that."""
        passes = ~has_value & ~following.get("done")
        if not passes.any():
            return
        reward = following.get("reward")
        total = _scan(reward, self._gamma * passes.to(reward.dtype))
        terminated = _scan(following.get("terminated"), passes)
        following.set("reward", torch.where(terminated, total, reward))
        following.set("terminated", terminated)


def _scan(terms: Tensor, carry: Tensor) -> Tensor:
    return scan_backward(terms.movedim(1, 0), carry.movedim(1, 0)).movedim(0, 1)
