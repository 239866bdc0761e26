"""Stops a continuous action that lies outside the `Box` which its env has assigned since."""

from collections.abc import Hashable

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from torchspecs.actions.groups import Group
from torchspecs.actions.limits import Limits, device_of
from torchspecs.envs.registry import simulation_of
from torchspecs.envs.wrapped import OnArrays, each_transform
from torchspecs.errors import IllegalActionError, SetupError
from torchspecs.masking.legality import check_actions


class BoundsGuard:
    """For Gymnasium envs with a `Box`, one per row. It is used like a `Guard`."""

    def __init__(self, group: Group, simulators: list[gymnasium.Env[object, object]]) -> None:
        self._group = group
        self._simulators = simulators
        (part,) = group.parts
        self._bounds = _bounds(simulators[0].action_space)
        low, high = (np.ravel(end) for end in _ends(simulators[0].action_space))
        if (low > part.low).any() or (high < part.high).any():  # A reset has narrowed it already.
            self._bounds = None

    @classmethod
    def of(cls, env: EnvBase, group: Group) -> "BoundsGuard | None":
        """None unless the group's action is the `Box` of simulators in this process."""
        simulation = simulation_of(env)
        first = simulation.simulator
        if not isinstance(first, gymnasium.Env) or len(simulation.simulators) < simulation.num_envs:
            return None
        # A user's transform may rescale the action on its way down.
        if not all(isinstance(one, OnArrays) for one in each_transform(env)) or group.prefix:
            return None
        is_box = isinstance(first.action_space, Box) and not group.branches
        return cls(group, simulation.simulators) if is_box else None

    @property
    def has_work(self) -> bool:
        """Whether an env's bounds have changed."""
        return any(_bounds(one.action_space) != self._bounds for one in self._simulators)

    def check(self, actions: TensorDictBase, state: TensorDictBase, own: Limits) -> None:
        """Raise before a step with an action outside its env's present bounds."""
        ends = [np.stack(_ends(one.action_space), -1) for one in self._simulators]
        shape = (*self._group.leading_shape(state), -1, 2)
        bounds = torch.from_numpy(np.stack(ends)).reshape(shape).to(device_of(state))
        try:
            check_actions(self._group, actions, state, Limits(bounds=bounds), (), " ")
        except IllegalActionError as error:
            raise SetupError(
                f"The env's action_space has changed, and {str(error).strip()} Keep action_space"
                " fixed, and give each state's limits as a rule: ts.with_mask(env, ts.Bounds(fn))."
                " If the env takes every action all the same, pass mask=False."
            ) from None


def _ends(space: object) -> tuple[np.ndarray, np.ndarray]:
    assert isinstance(space, Box)
    return space.low, space.high


def _bounds(space: object) -> Hashable:
    low, high = _ends(space)
    return low.tobytes(), high.tobytes()
