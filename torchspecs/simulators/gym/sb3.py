"""Stable-Baselines3's `DummyVecEnv`, whose envs are stepped directly."""

from functools import partial
from typing import Any

from gymnasium import Env
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from torchspecs.envs.adapter import Adapter
from torchspecs.envs.simulation import Simulation
from torchspecs.errors import SetupError
from torchspecs.masks.discovery.names import is_certain
from torchspecs.simulators.gym.adapter import GymBatch
from torchspecs.simulators.gym.batched import row_of
from torchspecs.simulators.gym.vector import GymVector

_STEPS = ("reset", "step", "step_async", "step_wait")


class Sb3Batch(Simulation):
    """A `DummyVecEnv`. What a subclass or a wrapper adds is used, or refused."""

    @classmethod
    def adapt(cls, env: Any) -> Adapter:
        layer = env
        while "venv" in vars(layer):
            _refuse_own_mask(layer, _mask_names(layer))
            layer = layer.venv
        if env is not layer:
            raise SetupError(
                f"Stable-Baselines3's {type(env).__name__} resets envs by itself, which hides their"
                " last masks. Pass the DummyVecEnv inside it, `env.unwrapped`, and wrap each of its"
                " envs with Gymnasium's wrappers."
            )
        own = _mask_names(env)
        _refuse_own_mask(env, [name for name in own if name != "action_masks"])
        for name in (name for name in _STEPS if _is_overridden(env, name)):
            raise SetupError(
                f"{type(env).__name__} has a {name}() of its own, which would be passed over, since"
                " its envs are stepped one by one. Move that code into a gymnasium.Wrapper around"
                " each env, and pass a plain DummyVecEnv of those."
            )
        return GymVector(_WithMasks(env)) if own else GymBatch(env.envs)


class _WithMasks(SyncVectorEnv):
    """Steps the envs of a `DummyVecEnv` that gives all their masks at once."""

    def __init__(self, dummy: Any) -> None:
        makers = [partial(_itself, env) for env in dummy.envs]
        super().__init__(makers, autoreset_mode=AutoresetMode.DISABLED)
        self._dummy = dummy

    def __del__(self) -> None:
        """The envs are the caller's."""

    def action_masks(self) -> object:
        return self._dummy.action_masks()

    def reset(self, **options: Any) -> Any:
        marked = (options.get("options") or {}).get("reset_mask", [True] * self.num_envs)
        observations, info = super().reset(**options)
        self._fill_buffers(observations, info, [env for env, due in enumerate(marked) if due])
        return observations, info

    def step(self, actions: object) -> Any:
        observations, *rest, info = super().step(actions)
        self._fill_buffers(observations, info, list(range(self.num_envs)))
        return observations, *rest, info

    def _fill_buffers(self, observations: Any, info: dict[str, Any], envs: list[int]) -> None:
        """The method may read the newest state from those."""
        for key, buffer in self._dummy.buf_obs.items():
            buffer[:] = observations if key is None else observations[key]
        for env in envs:
            self._dummy.buf_infos[env] = row_of(info, env)
            self._dummy.reset_infos[env] = self._dummy.buf_infos[env]


def _itself(env: Env) -> Env:
    return env


def _mask_names(layer: object) -> list[str]:
    return [name for name in dir(layer) if is_certain(name)]


def _refuse_own_mask(layer: object, names: list[str]) -> None:
    """Raise for a mask that a vector env gives for its whole batch, as MaskablePPO may ask it."""
    own = [f"{name}()" for name in names]
    if _is_overridden(layer, "env_method"):
        own.append("env_method(), which may answer for action_masks()")
    if own:
        raise SetupError(
            f"{type(layer).__name__} has its own {own[0]}, and its envs are stepped one by one,"
            " so that mask would be lost. Give each env the method, as with sb3-contrib's"
            " ActionMasker(env, mask_fn), and pass a plain DummyVecEnv of those."
        )


def _is_overridden(layer: object, method: str) -> bool:
    return not getattr(type(layer), method).__module__.startswith("stable_baselines3")
