"""A small game with hybrid and dependent actions: a unit, a target in its reach, then a power."""

from collections.abc import Sequence
from typing import Any, TypeVar

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor

UNITS = 3
TARGETS = 4
REACH = 0.25

Arrays = dict[str, np.ndarray]
Positions = TypeVar("Positions", np.ndarray, Tensor)


class Skirmish(gymnasium.Env[Any, Any]):
    """One shot per episode, on a line from 0 to 1. At least one target is always within reach.

    It observes positions, each target's worth, and the best worth in each unit's reach.

    The best shot pays 1: it hits the most valuable target within reach, with a power equal to that
    target's worth. A lesser target costs the difference in worth, and a wrong power its square.
    """

    def __init__(self) -> None:
        sizes = {"units": UNITS, "targets": TARGETS, "worth": TARGETS, "prospects": UNITS}
        boxes = [(name, spaces.Box(0, 1, (size,))) for name, size in sizes.items()]
        self.observation_space = spaces.Dict(boxes)
        self.action_space = spaces.Dict(
            [
                ("unit", spaces.Discrete(UNITS)),
                ("target", spaces.Discrete(TARGETS)),
                ("power", spaces.Box(0, 1, (1,))),
            ]
        )

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[Arrays, dict[str, object]]:
        super().reset(seed=seed)
        within = np.zeros(1, bool)
        while not within.any():
            self._state = {
                name: self.np_random.random(size, dtype=np.float32)
                for name, size in (("units", UNITS), ("targets", TARGETS), ("worth", TARGETS))
            }
            within = _within_reach(self._state["units"], self._state["targets"])
        self._state["prospects"] = (within * self._state["worth"]).max(-1)
        self._best = self._state["prospects"].max()
        return self._state, {}

    def step(self, action: Arrays) -> tuple[Arrays, float, bool, bool, dict[str, object]]:
        worth = self._state["worth"][action["target"]]
        miss = action["power"][0] - worth
        return self._state, float(1 - (self._best - worth) - miss**2), True, False, {}


def _within_reach(units: Positions, targets: Positions) -> Positions:
    """`[..., units, targets]`, for arrays and tensors alike."""
    return abs(units[..., :, None] - targets[..., None, :]) <= REACH


def in_reach(td: TensorDictBase, chosen: Sequence[Tensor]) -> Tensor:
    """First the units that can reach some target, then the targets that the chosen one can."""
    within = _within_reach(td.get("units"), td.get("targets"))
    if not chosen:
        return within.any(-1)
    is_chosen = torch.arange(UNITS, device=within.device) == chosen[0].unsqueeze(-1)
    return (within & is_chosen.unsqueeze(-1)).any(-2)
