"""A VMAS simulator, under the same keys as in TorchRL's own wrapper."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from torchspecs._arguments import short_seed
from torchspecs._devices import moved
from torchspecs.envs.adapter import Adapter, ByGroup
from torchspecs.envs.base import ResetOptions
from torchspecs.envs.codecs import Arrays
from torchspecs.envs.mission_backend import Backend
from torchspecs.envs.simulation import Simulation
from torchspecs.envs.tables import AgentGroup, Table, group_by_role, teams_of
from torchspecs.errors import SetupError
from torchspecs.simulators.vmas.deaths import dead_agents, marks_deaths
from torchspecs.simulators.vmas.internals import (
    RandomStream,
    held_still,
    is_navigation,
    is_scenario_class,
)
from torchspecs.simulators.vmas.missions import NavigationBackend
from torchspecs.simulators.vmas.scenario_masks import ScenarioView
from torchspecs.spec.actions import ActionSpec
from torchspecs.spec.batch import Key, as_key
from torchspecs.torchrl.envs.adapter_env import AdapterEnv
from torchspecs.torchrl.envs.foreign import TorchRLEnv
from torchspecs.torchrl.internals.envs import wrapped_simulator

if TYPE_CHECKING:
    from vmas.simulator.environment import Environment


class _VmasSimulation(Simulation):
    """What holds for VMAS in our adapter and in TorchRL's wrapper."""

    def _find_teams(self, scenario: object) -> None:
        self.cooperative: bool | None = getattr(scenario, "cooperative", None)
        self.teams = teams_of(self.group_map or {}, self.cooperative)

    def usable_seed(self, seed: int) -> int:
        return short_seed(seed)

    def mask_holder(self) -> ScenarioView:
        return ScenarioView(self.simulator.scenario, self.simulator.agents)

    def render_problem(self) -> str | None:
        try:
            self.frames([0])
        except Exception as error:  # pyglet's errors have no common base.
            return (
                f"VMAS could not draw ({str(error).strip():.80}). It needs OpenGL and a display; on"
                " a server, start Python with xvfb-run."
            )
        return None

    def frames(self, envs: Sequence[int]) -> list[np.ndarray]:
        return [self.simulator.render(mode="rgb_array", env_index=env) for env in envs]

    def mission_backend(self, agents: Sequence[str]) -> Backend:
        if is_navigation(self.simulator):
            return NavigationBackend(self.simulator, agents)
        return super().mission_backend(agents)


class TorchRLVmas(_VmasSimulation, TorchRLEnv):
    """TorchRL's `VmasWrapper` or `VmasEnv`."""

    is_opaque = False

    def __init__(self, env: EnvBase) -> None:
        super().__init__(env)
        self._find_teams(self.simulator.scenario)

    @classmethod
    def adapt(cls, env: EnvBase) -> EnvBase:
        """Our own adapter on the same simulator if agents die, which TorchRL's cannot tell."""
        simulator = wrapped_simulator(env)
        if not marks_deaths(simulator.scenario):
            return env
        if not (simulator.continuous_actions or env.categorical_actions):
            raise SetupError(
                "this scenario marks agents as dead, which needs integer actions, and the env takes"
                " one-hot ones. Create it with categorical_actions=True."
            )
        return _VmasEnv(Vmas(simulator, env.group_map), allow_done_after_reset=True)


class Vmas(_VmasSimulation, Adapter):
    """Works on tensors, on the simulator's device. It differs from TorchRL's wrapper in three ways.

    Running out of steps is a truncation, so that learners bootstrap from it. Each simulator has
    its own random stream. Agents whose spaces differ are never put in one group.

    Death ends an agent's episode. After that step it has no force, and no reward.
    """

    takes_copies = False
    group_map: dict[str, list[str]]

    def __init__(
        self, simulator: Environment, group_map: dict[str, list[str]] | None = None
    ) -> None:
        self.has_deaths = marks_deaths(simulator.scenario)
        self.scenario = simulator.scenario
        self.max_steps = simulator.max_steps
        self.device = simulator.device
        self._stream = RandomStream(simulator)
        self._names = [agent.name for agent in simulator.agents]
        with self._stream:
            entries = self._entries(*_sense(simulator))
        kinds = {
            agent.name: (
                _action_spec(simulator.get_agent_action_space(agent)),
                {key: value.shape for key, value in entries[agent.name].items()},
            )
            for agent in simulator.agents
        }
        self.group_map = group_map or group_by_role(kinds)
        groups = {}
        self._find_teams(simulator.scenario)
        for name, some in self.group_map.items():
            seen = {k: Unbounded(v.shape[1:], dtype=v.dtype) for k, v in entries[some[0]].items()}
            seen |= {"active": Categorical(2, dtype=torch.bool)} if self.has_deaths else {}
            shape = (simulator.num_envs, len(some))
            groups[name] = AgentGroup(shape, Composite(seen), kinds[some[0]][0], mask=False)
            groups[name].has_flags = self.has_deaths
        super().__init__([simulator], groups, started=True)
        with self._stream:
            self._dead = self._dead_now()

    @classmethod
    def adapt(cls, env: object) -> EnvBase:
        if is_scenario_class(type(env)):
            raise SetupError(
                f"got a VMAS scenario, {type(env).__name__}, and not an env. Pass its class to"
                " ts.register or ts.train, or build the env with vmas.make_env(scenario, ...)."
            )
        return _VmasEnv(cls(env), allow_done_after_reset=True)

    def _dead_now(self) -> dict[str, Tensor]:
        return dead_agents(self.simulator) if self.has_deaths else {}

    def _seed(self, seed: int) -> None:
        with self._stream:
            self.simulator.seed(short_seed(seed))

    def _entries(self, observations: object, infos: object) -> dict[str, Arrays]:
        """Each agent's tensors, `[num_envs, ...]`, by their key inside its group."""
        return {
            agent: dict(_leaves(seen, ("observation",)))
            | {key: value.float() for key, value in _leaves(info, ("info",))}
            for agent, seen, info in zip(
                self._names, _listed(observations), _listed(infos), strict=True
            )
        }

    def _write(self, entries: dict[str, Arrays], ended: Tensor, *, stepped: bool) -> None:
        limit = self.simulator.max_steps
        cut = torch.zeros_like(ended) if limit is None else self.simulator.steps >= limit
        self.root.arrays.update(terminated=ended.unsqueeze(-1), truncated=cut.unsqueeze(-1))
        for agent, dead in self._dead.items():
            entries[agent]["active"] = ~dead
            entries[agent]["terminated"] = ((ended | dead) & stepped).unsqueeze(-1)
            entries[agent]["truncated"] = (cut & ~dead & stepped).unsqueeze(-1)
        for name, some in self.group_map.items():
            for key in entries[some[0]]:
                stacked = torch.stack([entries[agent][key] for agent in some], 1)
                self.groups[name].arrays[key] = stacked.flatten(0, 1)

    def _reset(self, envs: list[int], seeds: list[int | None], options: ResetOptions) -> None:
        with self._stream:
            if len(envs) == self.num_envs:
                self.simulator.reset(return_observations=False)
            else:
                for env in envs:
                    self.simulator.reset_at(env, return_observations=False)
            entries = self._entries(*_sense(self.simulator))
            self._dead = self._dead_now()
        ended = torch.zeros_like(self.simulator.steps, dtype=torch.bool)
        before = {table: dict(table.arrays) for table in self.tables.values()}
        self._write(entries, ended, stepped=False)
        if len(envs) < self.num_envs:  # VMAS has sensed all envs again, perhaps with noise.
            for table, old in before.items():
                _keep_other_rows(table, old, envs)

    def _step(self, envs: list[int], actions: ByGroup) -> None:
        # As in TorchRL's wrapper, the envs that are left out move too.
        chosen: dict[str, Tensor] = {}
        for name, some in self.group_map.items():
            chosen |= zip(some, actions[name]["action"].unbind(1), strict=True)
        dead_before = self._dead
        chosen = _zeroed(chosen, dead_before)
        with self._stream, held_still(self.scenario, self._dead) if self._dead else nullcontext():
            seen, rewards, *flags, infos = self.simulator.step([chosen[a] for a in self._names])
            self._dead = self._dead_now()
        entries = self._entries(seen, infos)
        paid = dict(zip(self._names, _listed(rewards), strict=True))
        for agent, reward in _zeroed(paid, dead_before).items():
            entries[agent]["reward"] = reward.reshape(-1, 1).float()
        # A single flag mixes the scenario's own end with the step limit.
        mixed = len(flags) == 1 and self.simulator.max_steps is not None
        self._write(entries, self.scenario.done().clone() if mixed else flags[0], stepped=True)

    def render(self, mode: str = "rgb_array", **kwargs: object) -> object:
        """VMAS's picture of one env; by default the first, as an array."""
        return self.simulator.render(mode=mode, **kwargs)


class _VmasEnv(AdapterEnv):
    def to(self, device: torch.device | str) -> EnvBase:
        self.adapter.simulator.to(device)
        self.adapter.device = device
        return super().to(device)


def _keep_other_rows(table: Table, old: Arrays, envs: list[int]) -> None:
    rows = torch.tensor(table.rows_of(envs))
    for key, kept in old.items():
        new = table.arrays[key]
        if isinstance(kept, Tensor) and new is not kept:
            rows = moved(rows, new.device)
            table.arrays[key] = kept.to(new).index_copy(0, rows, new[rows])


def _zeroed(values: dict[str, Tensor], dead: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each agent's `[num_envs, ...]` values, with zeros where it is dead."""
    for agent, rows in dead.items():
        own = values[agent]
        values[agent] = own.masked_fill(rows.to(own.device).reshape(-1, *[1] * (own.ndim - 1)), 0)
    return values


def _sense(simulator: Environment) -> Any:
    return simulator.get_from_scenario(
        get_observations=True, get_rewards=False, get_infos=True, get_dones=False
    )


def _listed(values: Any) -> list[Any]:
    return list(values.values() if isinstance(values, Mapping) else values)


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[Key, Tensor]]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _leaves(inner, (*path, name))
    else:
        yield as_key(path), value.unsqueeze(-1) if value.ndim == 1 else value


def _action_spec(space: Any) -> ActionSpec:
    """Read a space of the old `gym` package, which VMAS uses."""
    if hasattr(space, "nvec"):
        return ActionSpec.of(spaces.MultiDiscrete(space.nvec))
    if hasattr(space, "n"):
        return ActionSpec.of(spaces.Discrete(int(space.n)))
    return ActionSpec.of(spaces.Box(np.float32(space.low), np.float32(space.high)))
