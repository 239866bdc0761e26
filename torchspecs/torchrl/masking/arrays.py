"""`MaskTransform` on arrays. Whatever is out of the ordinary goes to the tensordict code."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from tensordict import TensorDictBase

from torchspecs.envs.arrays import ArrayEnv, ArrayLayer, with_rows
from torchspecs.envs.codecs import Arrays
from torchspecs.kernels.branch_arrays import branch_arrays
from torchspecs.masks.constraints import Constraints, read_constraints, resolve_empty_rows
from torchspecs.masks.legality import check_actions
from torchspecs.spec.groups import Group

if TYPE_CHECKING:
    from torchspecs.torchrl.masking.transform import MaskTransform


class _GroupMask:
    """One group's limits in the newest state, as copies that no policy can widen."""

    def __init__(self, group: Group, transform: "MaskTransform", inner: ArrayEnv) -> None:
        self._group, self._transform, self._layout = group, transform, inner.layout
        self._keys = [key for key in group.limit_keys if key in transform.limit_keys]
        self._rules, self._dependent = transform.rules[group.name], transform.dependent(group)
        self._adopted = transform.adopted.get(group.name)
        self._mask_alone = self._keys == [group.mask_key]
        leading = (inner.layout.num_envs, *group.agent_shape)
        self._mask_shape = (*leading, group.spec.mask_size)
        if group.branches:
            self._branches = branch_arrays(group.branches, math.prod(leading))
        self._discrete_keys = [
            key
            for key, part in zip(group.action_keys, group.parts, strict=True)
            if not part.is_continuous
        ]
        self.constraints: Arrays = {}

    def _arrays(self, constraints: Constraints) -> Arrays:
        pairs = zip(self._group.limit_keys, constraints, strict=True)
        return {key: self._layout.array(value).copy() for key, value in pairs if value is not None}

    def write(self, state: Arrays, envs: list[int] | None) -> None:
        """Write the limits into `state`. With `envs`, the others keep those that they had."""
        group, transform, mask_key = self._group, self._transform, self._group.mask_key
        if self._adopted:
            state.update(
                self._arrays(self._adopted.constraints(group, self._layout.tensordict(state)))
            )
        if self._rules or not self._mask_alone or transform.idle or transform.has_deaths:
            state.update(self._arrays(transform.narrowed(group, self._layout.tensordict(state))))
        elif mask_key not in state:
            state[mask_key] = np.ones(self._mask_shape, bool)
        if envs is not None:
            state.update({k: with_rows(old, state[k], envs) for k, old in self.constraints.items()})
        if not (self._mask_alone and self._branches.none_is_empty(state[mask_key])):
            td = self._layout.tensordict(state)
            constraints = read_constraints(group, td, self._keys)
            constraints = resolve_empty_rows(group, td, constraints, validate=transform.checked)
            state.update(self._arrays(constraints))
        self.constraints = {key: state[key].copy() for key in self._keys}

    def check(self, actions: Arrays, state: Arrays) -> None:
        """Raise if an action lies outside the limits."""
        group, layout = self._group, self._layout
        if self._mask_alone and not self._dependent:
            mask, parts = (
                self.constraints[group.mask_key],
                [actions[k] for k in self._discrete_keys],
            )
            if len(parts) > 1:
                parts = [np.concatenate([p.reshape(*mask.shape[:-1], -1) for p in parts], -1)]
            if self._branches.all_are_allowed(mask, parts[0]):
                return
        seen = layout.tensordict({**state, **self.constraints})
        constraints = read_constraints(group, seen, self._keys)
        check_actions(group, layout.tensordict(actions), seen, constraints, self._dependent)


class MaskArrays(ArrayLayer):
    """Narrows the limits of the env below it, and checks actions against them."""

    def __init__(self, inner: ArrayEnv, transform: "MaskTransform") -> None:
        super().__init__(inner)
        self._transform, self._state = transform, Arrays()
        limited = (g for g in transform.groups.values() if transform.limit_keys & {*g.limit_keys})
        self._groups = [_GroupMask(group, transform, inner) for group in limited]
        self._continuous = {
            key: group
            for group in transform.groups.values()
            for key, part in zip(group.action_keys, group.parts, strict=True)
            if part.is_continuous
        }
        self._has_dependent = any(map(transform.dependent, transform.groups.values()))

    def _written(self, state: Arrays, envs: list[int] | None) -> Arrays:
        for group in self._groups:
            group.write(state, envs)
        self._state = state
        if self._has_dependent:  # A random opponent's draw shows those rules the env's own state.
            self._publish()
        return state.copy()

    def reset(self, envs: list[int] | None, **kwargs: Any) -> Arrays:
        state = self.inner.reset(envs, **kwargs)
        envs = None if envs is None or len(envs) == self.layout.num_envs else envs
        if envs is not None and any(self._transform.rules.values()):
            state = {key: with_rows(self._state[key], new, envs) for key, new in state.items()}
        return self._written(state, envs)

    def step(self, actions: Arrays) -> Arrays:
        if self._transform.checked:
            self._check(actions)
        return self._written(self.inner.step(actions), None)

    def _check(self, actions: Arrays) -> None:
        as_tensordict = self.layout.tensordict
        for group in self._groups:
            group.check(actions, self._state)
        for key, owner in self._continuous.items():
            if np.isnan(actions[key]).any():
                check_actions(owner, as_tensordict(actions), self._seen(), Constraints(), ())
        for name, guard in self._transform.guards.items():
            if guard.look():
                self._transform.check_doubt(name, as_tensordict(actions), self._seen())

    def _seen(self) -> TensorDictBase:
        constraints = {
            key: value for group in self._groups for key, value in group.constraints.items()
        }
        return self.layout.tensordict({**self._state, **constraints})

    def _publish(self) -> None:
        self._transform.current.advance(self._seen())

    def hand_back(self) -> None:
        if self._state:
            self._publish()
        super().hand_back()
