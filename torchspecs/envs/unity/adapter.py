"""A Unity ML-Agents env, as a TorchRL env."""

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import EnvBase

from torchspecs._extras import require
from torchspecs.actions.groups import groups_of
from torchspecs.envs.group_specs import done_flags, set_group_specs
from torchspecs.envs.unity.slots import Roster
from torchspecs.errors import SetupError, SimulatorError, UnknownNameError, unknown_name

_SPARE_SLOTS = 4


class UnityEnv(EnvBase):
    """An ML-Agents env with one group a behaviour. `with_mask` makes one from a raw env.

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

    def __init__(self, env: Any, *, slots: int | Mapping[str, int] | None = None) -> None:
        if isinstance(env, EnvBase):
            raise SetupError(
                f"got TorchRL's {type(env).__name__}, which keeps Unity's masks out of its data and"
                " refuses agents that join. Pass the ML-Agents env itself:"
                " ts.with_mask(UnityEnvironment(...))."
            )
        if not isinstance(env, require("mlagents_envs.base_env", "unity").BaseEnv):
            raise SetupError(f"got a {type(env).__name__}; expected an ML-Agents UnityEnvironment.")
        super().__init__(device="cpu", batch_size=())
        self.simulator = env
        with _unity_errors():
            env.reset()  # Unity describes a behaviour only once an agent of it asks to decide.
        behaviours = dict(env.behavior_specs)
        if not behaviours:
            raise SetupError(
                "the Unity env has no behaviour after a reset. Give an Agent a Decision Requester,"
                " and set its Behavior Type to Default."
            )
        given = _slots_by_name(slots, list(behaviours))
        self._rosters = {
            name: Roster(
                name, spec, given.get(name, 2 * len(env.get_steps(name)[0]) + _SPARE_SLOTS)
            )
            for name, spec in behaviours.items()
        }
        set_group_specs(self, {name: roster.specs() for name, roster in self._rosters.items()})
        self._groups = groups_of(self)
        self.is_closed = False

    def _read(self) -> TensorDictBase:
        if late := [name for name in self.simulator.behavior_specs if name not in self._rosters]:
            raise SetupError(
                f"the behaviour {late[0]!r} appeared after the env's specs were fixed. Before you"
                " wrap the Unity env, call its step() until behavior_specs lists every behaviour."
            )
        groups = {
            name: roster.read(*self.simulator.get_steps(name))
            for name, roster in self._rosters.items()
        }
        never = torch.zeros(1, dtype=torch.bool)
        return TensorDict(groups | done_flags(never), [], device=self.device)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        with _unity_errors():
            self.simulator.reset()
        for roster in self._rosters.values():
            roster.clear()
        return self._read().exclude(*self.reward_keys)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        action_tuple = require("mlagents_envs.base_env", "unity").ActionTuple
        with _unity_errors():
            for name, roster in self._rosters.items():
                if roster.deciding:
                    continuous, discrete = (
                        kind.detach()[roster.deciding]
                        for kind in self._groups[name].read_actions(tensordict)
                    )
                    actions = action_tuple(continuous.float().numpy(), discrete.int().numpy())
                    self.simulator.set_actions(name, actions)
            self.simulator.step()
        return self._read()

    def _set_seed(self, seed: int | None) -> None:
        """Unity takes its seed once, as it starts."""

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Close the Unity env. Closing twice does nothing."""
        if not self.is_closed:
            self.is_closed = True
            with _unity_errors():
                self.simulator.close()

    def __del__(self) -> None:
        """The Unity env is the caller's, who may wrap it again; it closes itself at exit."""


@contextlib.contextmanager
def _unity_errors() -> Iterator[None]:
    try:
        yield
    except require("mlagents_envs.exception", "unity").UnityException as error:
        raise SimulatorError(
            f"Unity failed with {type(error).__name__}: {error} See the player's log for the cause."
        ) from error


def _slots_by_name(slots: Any, names: list[str]) -> dict[str, int]:
    if slots is None:
        return {}
    given = slots if isinstance(slots, Mapping) else dict.fromkeys(names, slots)
    for name, count in given.items():
        if name not in names:
            raise UnknownNameError(unknown_name("behaviour", name, names))
        if not hasattr(count, "__index__") or count < 1:
            raise SetupError(f"slots is {count!r} for {name!r}; expected a whole number above 0.")
    return {name: operator.index(count) for name, count in given.items()}


def adapt(env: Any) -> UnityEnv:
    """An ML-Agents env, with the default room for agents."""
    return UnityEnv(env)
