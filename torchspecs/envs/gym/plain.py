"""Plain Gymnasium envs, one or many, as one TorchRL env."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from tensordict import TensorDictBase

from torchspecs.envs.gym.base import Arrays, GymAdapter, refuse_shared_simulators, with_rows
from torchspecs.envs.native_masks import (
    find_source,
    has_mask_method,
    offered_mask,
    refuse_hidden_mask,
    stack_masks,
)


class GymBatch(GymAdapter):
    """Steps plain envs in a loop, into arrays: one tensordict a step, not one an env.

    It never resets by itself, so a finished env's "next" holds its terminal observation and mask.
    """

    def __init__(self, envs: Sequence[gymnasium.Env[Any, Any]], *, batched: bool = True) -> None:
        first = envs[0]
        observation, info = first.reset()
        source = find_source(observation, info, has_mask_method(first))
        refuse_shared_simulators(envs)
        if source is None:
            refuse_hidden_mask(first.unwrapped.observation_space)
        batch_size = (len(envs),) if batched else ()
        super().__init__(first.observation_space, first.action_space, batch_size, source)
        self.simulators = list(envs)
        self._state: Arrays = {}

    def _read(self, indices: list[int], results: list[tuple[Any, Any]]) -> Arrays:
        """The state of all envs, given the new observation and mask of some."""
        rows = self._observations.stack([observation for observation, _ in results])
        if self._mask_source:
            masks = [mask for _, mask in results]
            rows["action_mask"] = stack_masks(masks, self._mask_source, self._actions.parts)
        if len(indices) < self._count:
            blank = {k: np.zeros((self._count, *a.shape[1:]), a.dtype) for k, a in rows.items()}
            rows = with_rows(self._state or blank, indices, rows)
        self._state = rows
        return rows

    def _mask(self, env: Any, observation: Any, info: Any, *, done: bool) -> Any:
        if not self._actions.action_spec.discrete_branches:
            return None
        mask = offered_mask(self._mask_source, env, observation, info, done=done)
        # Envs of one class may refill one shared array.
        return mask.copy() if isinstance(mask, np.ndarray) else mask

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        indices = self._chosen(tensordict, "_reset")
        if not indices:
            return self._tensordict(dict(self._state))
        results = []
        for index, seed in zip(indices, self._seeds_for(indices, kwargs.get("seed")), strict=True):
            env = self.simulators[index]
            observation, info = env.reset(seed=seed, options=kwargs.get("options"))
            results.append((observation, self._mask(env, observation, info, done=False)))
        return self._tensordict(self._read(indices, results))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions, indices = self._actions.each(tensordict), self._chosen(tensordict, "_step")
        rewards, ended, cut = [0.0] * self._count, [False] * self._count, [False] * self._count
        if len(indices) < self._count:
            ended = tensordict.get("terminated").flatten().tolist()
            cut = tensordict.get("truncated").flatten().tolist()
        results = []
        for index in indices:
            env = self.simulators[index]
            observation, reward, ended[index], cut[index], info = env.step(actions[index])
            rewards[index] = float(reward)
            done = ended[index] or cut[index]
            results.append((observation, self._mask(env, observation, info, done=done)))
        return self._tensordict(self._read(indices, results), ended, cut, rewards)

    def render(self) -> Any:
        """What the first env renders."""
        return self.simulators[0].render()

    def close(self, *, raise_if_closed: bool = True) -> None:
        for env in self.simulators:
            env.close()
        self.is_closed = True


def adapt(env: gymnasium.Env[Any, Any]) -> GymBatch:
    """One plain env, with no batch dimension."""
    return GymBatch([env], batched=False)
