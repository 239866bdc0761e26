"""Chooses the adapter of a Gymnasium or Stable-Baselines3 vector env."""

from typing import Any

from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from torchspecs._compat.gymnasium import PlainCopies
from torchspecs.envs.adapter import Adapter, ByGroup
from torchspecs.envs.gym.adapter import GymBatch
from torchspecs.envs.gym.layers import class_names
from torchspecs.envs.gym.self_resetting import SelfResetting
from torchspecs.envs.gym.vector import GymVector, autoreset_mode
from torchspecs.envs.masks.names import is_certain
from torchspecs.envs.masks.places import member_names, wrappers_of
from torchspecs.envs.simulation import Simulation
from torchspecs.errors import SetupError

_SB3_STEPS = ("reset", "step", "step_async", "step_wait")


class AnyVector(Simulation):
    """Any `gymnasium.vector.VectorEnv`."""

    @classmethod
    def adapt(cls, env: VectorEnv) -> Adapter:
        """The quickest route that keeps terminal observations and masks."""
        has_own_mask = any(map(is_certain, member_names(env)))
        if type(env) is SyncVectorEnv and not has_own_mask:
            return GymBatch(env.envs)
        if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            # This wrapper raises on a reset of some envs.
            whole = any("NormalizeObservation" in class_names(one) for one in wrappers_of(env))
            return SelfResetting(env) if whole else GymVector(env)
        has_single_env = env.spec is not None and env.spec.entry_point is not None
        if env is env.unwrapped and has_single_env and not has_own_mask:
            return CopiesOfVector(env)
        is_manual = autoreset_mode(env) == AutoresetMode.DISABLED
        return GymVector(env) if is_manual else SelfResetting(env)


class CopiesOfVector(GymBatch):
    """Plain envs, which can be reset one by one, in place of a natively vectorised env."""

    def __init__(self, vector: VectorEnv) -> None:
        self._copies = PlainCopies(vector)
        super().__init__(self._copies.envs)

    def _reset(self, envs: list[int], seeds: list[int | None], options: Any) -> None:
        self._copies.follow_settings()
        super()._reset(envs, seeds, options)

    def _step(self, envs: list[int], actions: ByGroup) -> None:
        self._copies.follow_settings()
        super()._step(envs, actions)


class Sb3Batch(Simulation):
    """Stable-Baselines3's `DummyVecEnv`, whose envs are stepped directly."""

    @classmethod
    def adapt(cls, env: Any) -> GymBatch:
        layers = [env]
        while "venv" in vars(layers[-1]):
            layers.append(layers[-1].venv)
        for layer in layers:
            _refuse_own_mask(layer)
        if env is not env.unwrapped:
            raise SetupError(
                f"Stable-Baselines3's {type(env).__name__} resets envs by itself, which hides their"
                " last masks. Pass the DummyVecEnv inside it, `env.unwrapped`, and wrap each of its"
                " envs with Gymnasium's wrappers."
            )
        for name in (name for name in _SB3_STEPS if _is_overridden(env, name)):
            raise SetupError(
                f"{type(env).__name__} has a {name}() of its own, which would be passed over, since"
                " its envs are stepped one by one. Move that code into a gymnasium.Wrapper around"
                " each env, and pass a plain DummyVecEnv of those."
            )
        return GymBatch(env.envs)


def _refuse_own_mask(layer: object) -> None:
    """Raise for a mask that a vector env gives for its whole batch, as MaskablePPO may ask it."""
    own = [f"{name}()" for name in dir(layer) if is_certain(name)]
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
