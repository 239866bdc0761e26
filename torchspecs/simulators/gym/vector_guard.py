"""Guards the wrappers around each env of a Gymnasium vector env."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, SupportsIndex

from gymnasium import Env
from gymnasium.vector import SyncVectorEnv, VectorEnv

from torchspecs._compat.relay import Relay
from torchspecs._compat.torch_modules import swapped
from torchspecs.envs.wrapper_guard import GuardSettings, Members, WrapperGuard
from torchspecs.simulators.gym.trial import try_out_workers


def guarded_vector(vector: VectorEnv, members: Members, settings: GuardSettings) -> Any:
    """What to reset and step in place of `vector`. Envs in other processes get a trial."""
    core = vector.unwrapped
    if isinstance(core, SyncVectorEnv):
        guard = WrapperGuard(core.envs, members, settings)
        return _GuardedVector(vector, guard.guarded(core.envs)) if guard.has_work else vector
    if members:
        try_out_workers(vector, members[None], settings)
    return vector


class _GuardedVector(Relay):
    __slots__ = ("guarded_envs",)

    def __init__(self, vector: VectorEnv, envs: Sequence[Env]) -> None:
        super().__init__(vector)
        object.__setattr__(self, "guarded_envs", envs)

    def _with_guards(self) -> AbstractContextManager[None]:
        return swapped([(vars(self.relayed_env.unwrapped), "envs", self.guarded_envs)])

    def reset(self, **options: object) -> object:
        with self._with_guards():
            return self.relayed_env.reset(**options)

    def step(self, actions: object) -> object:
        with self._with_guards():
            return self.relayed_env.step(actions)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return _GuardedVector, (self.relayed_env, self.guarded_envs)
