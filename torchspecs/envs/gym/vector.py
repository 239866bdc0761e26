"""Gymnasium vector envs, in any autoreset mode, as a TorchRL env."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from tensordict import TensorDictBase

from torchspecs.envs.gym.base import Arrays, GymAdapter, with_rows
from torchspecs.envs.gym.plain import GymBatch
from torchspecs.envs.native_masks import find_source, mask_in_info, stack_masks
from torchspecs.errors import SetupError


class GymVector(GymAdapter):
    """Drives a vector env that can reset some of its envs, through `options["reset_mask"]`."""

    def __init__(self, env: Any) -> None:
        observations, info = env.reset()
        has_method = env.unwrapped.call("has_wrapper_attr", "action_masks")[0]
        source = find_source(observations, info, has_method)
        mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        resets_in_step = AutoresetMode(mode) == AutoresetMode.SAME_STEP
        if source == "method" and resets_in_step:
            raise SetupError(
                "in SAME_STEP mode an env resets before action_masks() can give its last mask."
                " Create the vector env with autoreset_mode NEXT_STEP or DISABLED."
            )
        super().__init__(
            env.single_observation_space, env.single_action_space, (env.num_envs,), source
        )
        self.simulator = env
        self._resets_in_step = resets_in_step
        self._already_reset: set[int] = set()
        self._state = self._read(observations, info, self._chosen(None, "_reset"), {})

    def _mask(self, observation: Any, info: Mapping[str, Any], index: int, *, done: bool) -> Any:
        if self._mask_source == "observation":
            return observation["action_mask"]
        given = "action_mask" in info and info["_action_mask"][index]
        own = {"action_mask": _row(info["action_mask"], index)} if given else {}
        return mask_in_info(self._mask_source, own, done=done)

    def _read(
        self, observations: Any, info: Any, indices: list[int], state: Arrays, done: Any = None
    ) -> Arrays:
        """`state`, with the rows of the envs at `indices` read from the vector env's results."""
        rows = self._observations.read_batch(observations, self._count)
        rows = {key: array[indices] for key, array in rows.items()}
        if self._mask_source == "method":
            offered = self.simulator.unwrapped.call("action_masks")
            masks = [offered[index] for index in indices]
        elif self._mask_source == "observation":
            masks = [_row(observations["action_mask"], index) for index in indices]
        elif self._actions.action_spec.discrete_branches:
            masks = [self._mask(None, info, i, done=done is not None and done[i]) for i in indices]
        if self._mask_source:
            rows["action_mask"] = stack_masks(masks, self._mask_source, self._actions.parts)
        return with_rows(state, indices, rows) if state else rows

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        indices, options = self._chosen(tensordict, "_reset"), kwargs.get("options")
        seeds = dict(zip(indices, self._seeds_for(indices, kwargs.get("seed")), strict=True))
        due = [
            i for i in indices if i not in self._already_reset or seeds[i] is not None or options
        ]
        self._already_reset -= set(indices)
        if due:
            if len(due) < self._count:
                options = {**(options or {}), "reset_mask": np.isin(range(self._count), due)}
            all_seeds = [seeds.get(index) for index in range(self._count)]
            observations, info = self.simulator.reset(seed=all_seeds, options=options)
            self._state = self._read(observations, info, due, self._state)
        return self._tensordict({key: array.copy() for key, array in self._state.items()})

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        indices = self._chosen(tensordict, "_step")
        if len(indices) < self._count:
            raise SetupError(
                "a Gymnasium vector env cannot step only some of its envs, as"
                " break_when_all_done=True needs. Use ts.make(task, num_envs=n)."
            )
        observations, reward, ended, cut, info = self.simulator.step(
            self._actions.batch(tensordict)
        )
        done = np.logical_or(ended, cut)
        self._state = state = self._read(observations, info, indices, {}, done)
        finished = np.flatnonzero(done).tolist() if self._resets_in_step else []
        self._already_reset = set(finished)
        if finished:
            state = with_rows(state, finished, self._final_rows(info, finished))
        return self._tensordict(state, ended, cut, reward)

    def _final_rows(self, info: Mapping[str, Any], finished: list[int]) -> Arrays:
        """The terminal observations and masks of envs that have reset themselves."""
        last = {index: info["final_obs"][index] for index in finished}
        rows = self._observations.stack(list(last.values()))
        if self._mask_source:
            masks = [self._mask(last[i], info["final_info"], i, done=True) for i in finished]
            rows["action_mask"] = stack_masks(masks, self._mask_source, self._actions.parts)
        return rows

    def render(self) -> Any:
        """What the first env renders."""
        frames = self.simulator.render()
        return None if frames is None else frames[0]

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.simulator.close()
        self.is_closed = True


def _row(batch: Any, index: int) -> Any:
    """One env's share of a batched value. In an info dict, "_key" only says who has "key"."""
    if isinstance(batch, Mapping):
        names = (name for name in batch if not (name.startswith("_") and name[1:] in batch))
        return {name: _row(batch[name], index) for name in names}
    if isinstance(batch, tuple):
        return tuple(_row(item, index) for item in batch)
    return batch[index]


def adapt(env: VectorEnv[Any, Any, Any]) -> GymAdapter:
    """A vector env, by the quickest route that keeps terminal observations and masks."""
    if type(env) is SyncVectorEnv:
        return GymBatch(env.envs)
    if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        return GymVector(env)
    # A natively vectorised env, such as CartPole's, cannot reset only some of its envs.
    spec = env.spec
    if env is env.unwrapped and spec is not None and spec.entry_point is not None:
        vector_only = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers")
        kwargs = {name: value for name, value in spec.kwargs.items() if name not in vector_only}
        return GymBatch([gymnasium.make(spec.id, **kwargs) for _ in range(env.num_envs)])
    raise SetupError(
        f"{type(env.unwrapped).__name__} cannot reset only some of its envs. Create it with"
        ' gymnasium.make_vec(..., vectorization_mode="sync") or "async".'
    )
