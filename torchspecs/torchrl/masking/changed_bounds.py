"""Stops a continuous action that lies outside the `Box` which its env has assigned since."""

import numpy as np
import torch

from torchspecs.masks.constraints import Constraints, device_of
from torchspecs.masks.discovery.request import refusal
from torchspecs.masks.legality import illegal_action
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import Group
from torchspecs.torchrl.masking.lookouts import CHANGED_BOX, Lookout


class BoundsGuard:
    """It is used like a `Guard`."""

    def __init__(self, group: Group, lookout: Lookout) -> None:
        self._group = group
        self._lookout = lookout

    def look(self) -> bool:
        """Whether an env's bounds have changed."""
        return self._lookout.look()

    def check(self, actions: Batch, state: Batch, own: Constraints) -> None:
        """Raise before a step with an action outside its env's present bounds."""
        group = self._group
        leading = group.leading_shape(state)
        rows = self._lookout.sightings(leading)[CHANGED_BOX] or ()
        unlimited = np.tile([-np.inf, np.inf], (group.spec.continuous_size, 1))
        ends = np.array([unlimited if row is None else row for row in rows])
        bounds = torch.from_numpy(ends.astype(group.parts[0].dtype)).reshape(*leading, -1, 2)
        constraints = Constraints(bounds=bounds.to(device_of(state)))
        problem = illegal_action(group, actions, state, constraints)
        if problem:
            raise refusal(CHANGED_BOX, group.name, f"Nothing obeys it: {problem}")
