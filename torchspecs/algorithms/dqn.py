"""Deep Q-learning."""

from functools import reduce
from itertools import chain
from typing import cast

import numpy as np
from numpy import ndarray
from torch import nn

from torchspecs._compat.torch_modules import Fingerprint
from torchspecs.algorithms.adam import ClippedAdam
from torchspecs.algorithms.dqn_gradient import FusedDQN
from torchspecs.algorithms.q_learning import QLearning
from torchspecs.algorithms.replay.buffer import Replay
from torchspecs.policy.actor import Actor
from torchspecs.torchrl.losses.dqn import MaskedDQNLoss


class DQN(QLearning):
    """Each agent learns from its own rewards. The plain case has its gradient written by hand."""

    _fingerprint: Fingerprint | None = None

    def _loss(self, actor: Actor) -> MaskedDQNLoss:
        gamma = self.options.gamma
        return MaskedDQNLoss(self.policy, actor.group.name, gamma=gamma, double_dqn=True)

    def _fuse(self, replay: Replay) -> None:
        """Look at the nets again, if a callback or a collector has changed or moved them."""
        if self._fingerprint and self._fingerprint.holds():
            return
        self._fingerprint = Fingerprint(nn.ModuleList(actor.net for actor in self.actors))
        pairs = zip(self.actors, cast(list[MaskedDQNLoss], self.losses), strict=True)
        found = [FusedDQN.of(actor, loss, replay.columns) for actor, loss in pairs]
        self._fused = cast(list[FusedDQN], found) if all(found) else []
        trained = chain(*(fused.parameters for fused in self._fused))
        self._adam = ClippedAdam(self.optimizer, trained)

    def _is_greedy_on_arrays(self, rows: ndarray) -> ndarray:
        return reduce(np.logical_and, [fused.is_greedy(rows) for fused in self._fused])

    def _learn(self, replay: Replay, frames: int) -> dict[str, float]:
        self._fuse(replay)
        if self._needs_sequences or not self._fused:
            return super()._learn(replay, frames)
        losses: list[float] = []
        for rows, _ in self._minibatches(replay, frames):
            self._adam.zero_grad()
            paths = replay.paths(rows, self.options.gamma, self._is_greedy_on_arrays)
            pairs = zip(self._fused, self.scales.divisors, strict=True)
            losses = [fused.backward(paths, divisor) for fused, divisor in pairs]
            self._adam.step()
            self.targets.step()
        return {"loss": sum(losses) / len(losses)} if losses else {}
