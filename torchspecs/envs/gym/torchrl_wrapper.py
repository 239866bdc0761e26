"""Restores the native mask that TorchRL's own Gym wrapper drops."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import gymnasium
import torch
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import GymWrapper
from torchrl.envs.gym_like import BaseInfoDictReader

from torchspecs._compat.torchrl_envs import reset_info, simulator_replaced, wrapped_simulator
from torchspecs.actions.groups import Group, groups_of, mask_spec, pick_group
from torchspecs.envs import native_masks
from torchspecs.envs.torchrl_envs import TorchRLEnv
from torchspecs.errors import SetupError


class _MaskReader(BaseInfoDictReader):
    """Copies the mask into each tensordict; with no source, watches for one that appears late."""

    def __init__(
        self, simulator: Any, source: native_masks.MaskSource | None, group: Group
    ) -> None:
        self._simulator, self._source, self._group = simulator, source, group

    def __call__(self, info_dict: dict[str, Any], tensordict: TensorDictBase) -> TensorDictBase:
        done = bool(tensordict.get("done", False))
        mask = native_masks.offered_mask(self._source, self._simulator, None, info_dict, done=done)
        if self._source:
            stacked = native_masks.stack_masks(
                [mask], self._source, self._group.parts, self._group.spec.mask_size
            )
            tensordict.set("action_mask", torch.from_numpy(stacked[0]))
        return tensordict

    @property
    def info_spec(self) -> Composite:
        return mask_spec([self._group] if self._source else [])


class TorchRLGym(TorchRLEnv):
    """TorchRL's `GymWrapper` or `GymEnv`."""

    def __init__(self, env: GymWrapper) -> None:
        super().__init__(env)
        self.gym_env = wrapped_simulator(env)

    def wrapping_gym_env(self, wrapper: Callable[[Any], Any]) -> AbstractContextManager[None]:
        if not isinstance(self.gym_env, gymnasium.Env):
            return super().wrapping_gym_env(wrapper)
        return simulator_replaced(self._env, wrapper(self.gym_env))

    @classmethod
    def adapt(cls, env: GymWrapper) -> GymWrapper:
        """Make `env` report its native mask. It keeps its own keys and encodings."""
        group = pick_group(groups_of(env), None)
        adapted = any(isinstance(reader, _MaskReader) for reader in env.info_dict_reader)
        if adapted or not group.branches or "action_mask" in env.observation_spec:
            return env
        simulator, info = wrapped_simulator(env), reset_info(env)
        if env.batch_size:
            call = getattr(simulator.unwrapped, "call", None)
            if native_masks.find_source(
                None, info, bool(call and call("has_wrapper_attr", "action_masks")[0])
            ):
                raise SetupError(
                    "TorchRL's wrapper of a vector env loses the native action mask. Pass the"
                    " Gymnasium vector env itself to ts.with_mask."
                )
            return env
        source = native_masks.find_source(None, info, native_masks.has_mask_method(simulator))
        if source is None:
            native_masks.refuse_hidden_mask(simulator.unwrapped.observation_space)
        env.set_info_dict_reader(_MaskReader(simulator, source, group))
        return env
