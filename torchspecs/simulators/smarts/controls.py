"""SMARTS's action types: their masks, and where its spaces do not say what its controllers take."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

if TYPE_CHECKING:
    from smarts.core.road_map import RoadMap


class Controls:
    """One of SMARTS's action types.

    Args:
        kind: The name of its `ActionSpaceType`.
        space: The action space that SMARTS declares for it.
        step_seconds: The simulated time per step.

    Attributes:
        space: One in which every action is valid.
    """

    def __init__(self, kind: str, space: Any, step_seconds: float) -> None:
        self._kind = kind
        self.space = space
        self.has_mask = kind in ("Lane", "LaneWithContinuousSpeed")
        if kind == "Empty":
            self.space = spaces.Discrete(1)
        elif kind == "TrajectoryWithTime":
            # The times must rise, and span the next step. Any gaps within these bounds do.
            shape = (space[0].shape[0] - 1,)
            gaps = spaces.Box(step_seconds / 10, 10 * step_seconds, shape, np.float64)
            self.space = spaces.Tuple([gaps, *space[1:]])

    def native(self, action: Any) -> object:
        """An action of `space` as the controller takes it."""
        if self._kind == "TrajectoryWithTime":
            return np.stack([np.append(0, action[0].cumsum()), *action[1:]])
        if self._kind == "Direct":
            return action.tolist()
        return () if self._kind == "Empty" else action

    def mask(self, road_map: RoadMap, lane_id: str) -> np.ndarray:
        """The lane changes that the map allows from this lane."""
        lane = None if lane_id == "off_lane" else road_map.lane_by_id(lane_id)
        left, right = (_lanes_beside(lane, side) for side in ("lane_to_left", "lane_to_right"))
        if self._kind == "Lane":
            return np.array([True, True, left > 0, right > 0])  # Keep, slow down, left, right.
        changes = np.arange(int(self.space[1].low), int(self.space[1].high) + 1)
        return (changes >= -right) & (changes <= left)


def _lanes_beside(lane: RoadMap.Lane | None, side: str) -> int:
    """How many lanes in a row a car may drive in on this side."""
    other, same_way = (None, False) if lane is None else getattr(lane, side)
    return 1 + _lanes_beside(other, side) if other and same_way and other.is_drivable else 0
