"""Steps an env with a policy, and returns `[envs, time]` batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torchrl.envs import EnvBase

from torchspecs.envs.arrays import ArrayEnv
from torchspecs.envs.codecs import Arrays
from torchspecs.kernels.branch_arrays import any_true
from torchspecs.policy.arrays import policy_on_arrays
from torchspecs.spec.batch import as_path
from torchspecs.spec.groups import groups_of
from torchspecs.torchrl.envs.wrapped import on_arrays

Policy = Callable[[TensorDictBase], Any]


class Rollouts(ABC):
    """Each batch goes on where the last one ended. An env that is done is reset.

    Attributes:
        episodes: How often each env has been done, by flat index.
    """

    def __init__(self, env: EnvBase) -> None:
        self.episodes = np.zeros(env.batch_size.numel(), np.int64)

    @abstractmethod
    def reset(self) -> None:
        """Begin new episodes. Call this first."""

    @property
    @abstractmethod
    def state(self) -> TensorDictBase:
        """The state in which the policy acts next."""

    @abstractmethod
    def collect(self, policy: Policy, steps: int) -> TensorDictBase:
        """This many steps of every env, in the current exploration type."""


class TensorDictRollouts(Rollouts):
    """For any env. `on_step` gets each step before a reset, and so can see how an episode ends."""

    def __init__(self, env: EnvBase, on_step: Callable[[TensorDictBase], None] | None) -> None:
        super().__init__(env)
        self._env, self._on_step = env, on_step

    def reset(self) -> None:
        self._td = self._env.reset()

    @property
    def state(self) -> TensorDictBase:
        return self._td

    @torch.no_grad()
    def collect(self, policy: Policy, steps: int) -> TensorDictBase:
        env, taken = self._env, []
        for _ in range(steps):
            if self._on_step is None:
                step, self._td = env.step_and_maybe_reset(policy(self._td))
            else:
                self._on_step(step := env.step(policy(self._td)))
                self._td = env.maybe_reset(env.step_mdp(step))
            if (done := step.get(("next", "done"), None)) is not None:
                self.episodes += done.reshape(len(self.episodes), -1).any(-1).numpy(force=True)
            taken.append(step.clone())  # The env may refill its tensors.
        return TensorDict.maybe_dense_stack(taken, len(env.batch_size)).reshape(-1, steps)


class ArrayRollouts(Rollouts):
    """The same batches from an env's arrays, with one tensordict per batch."""

    def __init__(self, env: EnvBase, arrays: ArrayEnv) -> None:
        super().__init__(env)
        self._env, self._state = arrays, Arrays()
        self._reward_keys = [group.key("reward") for group in groups_of(env).values()]

    def reset(self) -> None:
        try:
            self._state = self._env.reset(None)
        finally:
            self._env.hand_back()

    @property
    def state(self) -> TensorDictBase:
        return self._env.layout.tensordict(self._state)

    @torch.no_grad()
    def collect(self, policy: Policy, steps: int) -> TensorDictBase:
        env, act = self._env, policy_on_arrays(policy, self._env.layout)
        taken, results, dropped = [], [], list[NestedKey]()
        try:
            for _ in range(steps):
                act(state := self._state)
                following = env.step(state)
                taken.append(state)
                results.append(following)
                dropped = dropped or [
                    *self._reward_keys,
                    *(k for k in state if as_path(k)[0] == "next"),
                ]
                # As in TorchRL, what the policy wrote stays in view, but for "next".
                self._state = state = {**state, **following}
                for key in dropped:
                    del state[key]
                if any_true(following["done"]):
                    self._restart(following["done"].ravel())
        finally:
            env.hand_back()
        following = {("next", *as_path(key)): _over_time(results, key) for key in list(results[0])}
        columns = {key: _over_time(taken, key) for key in list(taken[0])}
        return env.layout.batch({**columns, **following}, steps)

    def _restart(self, done: np.ndarray) -> None:
        self.episodes += done
        envs, state = np.flatnonzero(done).tolist(), self._state
        first = self._env.reset(envs)
        if len(envs) == len(done):
            state.update(first)
            return
        for key, old in state.items():
            # As in TorchRL, a partial reset clears what the policy wrote.
            state[key] = old.copy()
            state[key][envs] = first[key][envs] if key in first else 0


def _over_time(steps: list[Arrays], key: NestedKey) -> np.ndarray:
    """Take an entry out of every step, as `[envs, time, ...]`; `np.stack` is slow at this."""
    arrays = [step.pop(key) for step in steps]
    envs, *shape = arrays[0].shape
    if not shape:
        return np.concatenate(arrays).reshape(-1, envs).T.copy()
    return np.concatenate(arrays, 1).reshape(envs, len(arrays), *shape)


def rollouts_of(env: EnvBase, on_step: Callable[[TensorDictBase], None] | None = None) -> Rollouts:
    """The fastest `Rollouts` that `env` allows."""
    arrays = None if on_step else on_arrays(env)
    return TensorDictRollouts(env, on_step) if arrays is None else ArrayRollouts(env, arrays)
