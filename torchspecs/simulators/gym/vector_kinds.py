"""Chooses the adapter of a Gymnasium vector env."""

from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from torchspecs.envs.adapter import Adapter, ByGroup
from torchspecs.envs.base import ResetOptions
from torchspecs.envs.simulation import Simulation
from torchspecs.masks.discovery.names import is_certain
from torchspecs.masks.discovery.places import member_names, wrappers_of
from torchspecs.simulators.gym.adapter import GymBatch
from torchspecs.simulators.gym.internals import PlainCopies
from torchspecs.simulators.gym.layers import class_names
from torchspecs.simulators.gym.self_resetting import SelfResetting
from torchspecs.simulators.gym.vector import GymVector, autoreset_mode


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

    def _reset(self, envs: list[int], seeds: list[int | None], options: ResetOptions) -> None:
        self._copies.follow_settings()
        super()._reset(envs, seeds, options)

    def _step(self, envs: list[int], actions: ByGroup) -> None:
        self._copies.follow_settings()
        super()._step(envs, actions)
