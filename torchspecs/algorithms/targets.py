"""The target networks of some losses."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torchrl.objectives import LossModule, SoftUpdate

from torchspecs._compat.torch import lerp_all


class Targets:
    """Moves each target's weights towards the online ones, by `tau` of the distance.

    Buffers are copied. A normaliser's statistics are not learned, and a blend of two sets of them
    is the statistics of nothing.
    """

    def __init__(self, losses: Iterable[LossModule], tau: float) -> None:
        self._tau = tau
        self._weights: list[tuple[Tensor, Tensor]] = []
        self._buffers: list[tuple[Tensor, Tensor]] = []
        for loss in losses:
            SoftUpdate(loss, tau=tau)  # A loss warns unless it has had an updater.
            for name, targets in loss.named_children():
                if name.startswith("target_"):
                    online = getattr(loss, name.removeprefix("target_"))
                    for key, target in targets.items(True, True):
                        source = online.get(key)
                        pairs = self._weights if isinstance(source, nn.Parameter) else self._buffers
                        pairs.append((target.data, source))

    @torch.no_grad()
    def copy_buffers(self) -> None:
        for target, source in self._buffers:
            target.copy_(source)

    @torch.no_grad()
    def step(self) -> None:
        if self._weights:
            lerp_all(
                [pair[0] for pair in self._weights], [pair[1] for pair in self._weights], self._tau
            )

    def state_dict(self) -> list[Tensor]:
        return [target for target, _ in self._weights]

    def load_state_dict(self, state: list[Tensor]) -> None:
        for (target, _), stored in zip(self._weights, state, strict=True):
            target.copy_(stored)
