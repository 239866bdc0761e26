"""A Unity ML-Agents env, as a TorchRL env."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from torchrl.envs import EnvBase

from torchspecs._extras import require
from torchspecs.envs.adapter import Adapter, ByGroup
from torchspecs.envs.base import ResetOptions
from torchspecs.errors import SetupError, SimulatorError, UnknownNameError, unknown_name
from torchspecs.simulators.unity.slots import Slots
from torchspecs.torchrl.envs.adapter_env import AdapterEnv
from torchspecs.torchrl.envs.foreign import TorchRLEnv

if TYPE_CHECKING:
    from mlagents_envs.base_env import BaseEnv

_SPARE_SLOTS = 4


class UnityEnv(AdapterEnv):
    """An ML-Agents env with one group per behaviour. `with_mask` makes one from a raw env.

    A group has a fixed number of rows, its slots. An agent holds one from its first decision to
    the step on which its episode ends; `(group, "active")` marks those that must decide now. Unity
    restarts agents itself, so `(group, "done")` is set and the root `"done"` never is.

    Args:
        env: A `UnityEnvironment`, or any other `mlagents_envs` `BaseEnv`. It is reset here.
        slots: The rows of every group, or `{behaviour: rows}`. By default `2 * n + 4` for the `n`
            agents of the first reset: a restarting agent holds two rows for one step.

    Attributes:
        simulator: The env that was given.
    """

    def __init__(self, env: BaseEnv, *, slots: int | Mapping[str, int] | None = None) -> None:
        super().__init__(Unity(env, slots))

    def __del__(self) -> None:
        """The Unity env is the caller's, who may wrap it again; it closes itself at exit."""


class TorchRLUnity(TorchRLEnv):
    """TorchRL's `UnityMLAgentsWrapper`, which `UnityEnv` refuses."""

    @classmethod
    def adapt(cls, env: EnvBase) -> UnityEnv:
        return UnityEnv(env)


class Unity(Adapter):
    """Steps the Unity env of a `UnityEnv`. Unity takes its seed once, as it starts."""

    takes_copies = False
    batched = False
    _closed = False
    never_ends = True
    mask_source = "DecisionSteps.action_mask"

    def __init__(self, env: BaseEnv, slots: int | Mapping[str, int] | None) -> None:
        if isinstance(env, EnvBase):
            raise SetupError(
                f"got TorchRL's {type(env).__name__}, which keeps Unity's masks out of its data and"
                " refuses agents that join. Pass the ML-Agents env itself:"
                " ts.with_mask(UnityEnvironment(...))."
            )
        if not isinstance(env, require("mlagents_envs.base_env", "unity").BaseEnv):
            raise SetupError(f"got a {type(env).__name__}; expected an ML-Agents UnityEnvironment.")
        with _unity_errors():
            env.reset()  # Unity describes a behaviour only once an agent of it asks to decide.
        behaviours = dict(env.behavior_specs)
        if not behaviours:
            raise SetupError(
                "the Unity env has no behaviour after a reset. Give an Agent a Decision Requester,"
                " and set its Behavior Type to Default."
            )
        given = _slots_by_name(slots, list(behaviours))
        self._slots = {
            name: Slots(name, spec, given.get(name, 2 * len(env.get_steps(name)[0]) + _SPARE_SLOTS))
            for name, spec in behaviours.items()
        }
        super().__init__([env], self._slots, started=True)

    @classmethod
    def adapt(cls, env: BaseEnv) -> UnityEnv:
        return UnityEnv(env)

    def _read(self) -> None:
        if late := [name for name in self.simulator.behavior_specs if name not in self._slots]:
            raise SetupError(
                f"the behaviour {late[0]!r} appeared after the env's specs were fixed. Before you"
                " wrap the Unity env, call its step() until behavior_specs lists every behaviour."
            )
        for name, slots in self._slots.items():
            slots.update(*self.simulator.get_steps(name))

    def _reset(self, envs: list[int], seeds: list[int | None], options: ResetOptions) -> None:
        with _unity_errors():
            self.simulator.reset()
        for slots in self._slots.values():
            slots.row_of.clear()
        self._read()

    def _step(self, envs: list[int], actions: ByGroup) -> None:
        action_tuple = require("mlagents_envs.base_env", "unity").ActionTuple
        with _unity_errors():
            for name, slots in self._slots.items():
                if slots.deciding:
                    kinds = slots.actions.by_kind(actions[name])
                    chosen = action_tuple(*(kind[slots.deciding] for kind in kinds))
                    self.simulator.set_actions(name, chosen)
            self.simulator.step()
        self._read()

    def close(self) -> None:
        if not self._closed:  # Unity raises if it is closed twice.
            self._closed = True
            with _unity_errors():
                self.simulator.close()


@contextlib.contextmanager
def _unity_errors() -> Iterator[None]:
    try:
        yield
    except require("mlagents_envs.exception", "unity").UnityException as error:
        raise SimulatorError(
            f"Unity failed with {type(error).__name__}: {error} See the player's log for the cause."
        ) from error


def _slots_by_name(slots: int | Mapping[str, int] | None, names: list[str]) -> dict[str, int]:
    if slots is None:
        return {}
    given = slots if isinstance(slots, Mapping) else dict.fromkeys(names, slots)
    for name, count in given.items():
        if name not in names:
            raise UnknownNameError(unknown_name("behaviour", name, names))
        if not hasattr(count, "__index__") or count < 1:
            raise SetupError(f"slots is {count!r} for {name!r}; expected a whole number above 0.")
    return {name: operator.index(count) for name, count in given.items()}
