"""A SMARTS `hiway-v1` env, with a mask on its lane changes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from torchspecs.envs.adapter import Adapter, ByGroup
from torchspecs.envs.base import ResetOptions
from torchspecs.envs.tables import AgentGroup, group_by_role
from torchspecs.errors import SetupError
from torchspecs.simulators.smarts.controls import Controls
from torchspecs.simulators.smarts.internals import Session
from torchspecs.simulators.smarts.missions import SmartsBackend

if TYPE_CHECKING:
    from smarts.env.gymnasium.hiway_env_v1 import HiWayEnvV1

# An event, and the criterion under which it ends an agent's episode; None stands for "always".
_ENDINGS = {
    "reached_goal": None,
    "agents_alive_done": None,
    "interest_done": None,
    "collisions": "collision",
    "not_moving": "not_moving",
    "off_road": "off_road",
    "off_route": "off_route",
    "on_shoulder": "on_shoulder",
    "wrong_way": "wrong_way",
}


class Smarts(Adapter):
    """An agent is active while its vehicle is on the road. The env is done once all agents are.

    Running out of steps is a truncation, which SMARTS does not tell from a termination.
    """

    takes_copies = False
    batched = False
    mask_source = "the road map"
    group_map: dict[str, list[str]]

    def __init__(self, env: HiWayEnvV1) -> None:
        self.session = Session(env)
        if None in (env.observation_space, env.action_space):
            raise SetupError(
                "this SMARTS env has unformatted observations or actions, which have no tensor"
                " form. Leave observation_options and action_options at their defaults."
            )
        interfaces = self.session.interfaces
        groups = {}
        kinds = {
            agent: (env.observation_space[agent], env.action_space[agent], interface.action.name)
            for agent, interface in interfaces.items()
        }
        self.group_map = group_by_role(kinds)
        self._controls: dict[str, Controls] = {}
        self._seen: dict[str, Any] = {}
        for name, some in self.group_map.items():
            seen, actions, kind = kinds[some[0]]
            self._controls[name] = controls = Controls(kind, actions, self.session.step_seconds)
            self._seen[name] = seen = _numeric(seen)
            groups[name] = AgentGroup(
                (1, len(some)),
                seen,
                controls.space,
                mask=controls.has_mask,
                independent=True,
            )
        super().__init__([], groups)

    @property
    def simulators(self) -> list[HiWayEnvV1]:
        return [self.session.env]  # A copy makes its own on first use.

    def mission_backend(self, agents: Sequence[str]) -> SmartsBackend:
        return SmartsBackend(self.session, agents)

    def _seed(self, seed: int) -> None:
        self.session.seed(seed)

    def _reset(self, envs: list[int], seeds: list[int | None], options: ResetOptions) -> None:
        observations, infos = self.session.reset(options)
        self._read(observations, infos, {})

    def _step(self, envs: list[int], actions: ByGroup) -> None:
        chosen: dict[str, object] = {}
        for name, group in self.groups.items():
            each = map(self._controls[name].native, group.actions.each(actions[name]))
            chosen |= zip(self.group_map[name], each, strict=True)
        observations, rewards, *_, infos = self.session.step(chosen)
        if not isinstance(rewards, Mapping):  # One sum, in environment_return_mode "environment".
            rewards = {agent: info["reward"] for agent, info in infos.items()}
        self._read(observations, infos, rewards)

    def _read(self, observations: Any, infos: Any, rewards: Mapping[str, float]) -> None:
        for name, group in self.groups.items():
            for row, agent in enumerate(self.group_map[name]):
                if agent in infos:
                    group.observe([row], [_filled(self._seen[name], observations[agent])])
                    group.pay([row], [float(rewards.get(agent, 0))])
                    self._read_info(name, row, agent, infos[agent])
                    if self.infos and infos[agent]["done"]:
                        self.infos.ended(0, infos[agent], (name, row))
        ended, cut = (
            np.concatenate([group.arrays[flag] for group in self.groups.values()])
            for flag in ("terminated", "truncated")
        )
        self.root.finish(self.root.rows, ended.all(), (ended | cut).all() and cut.any())

    def _read_info(self, name: str, row: int, agent: str, info: Mapping[str, Any]) -> None:
        group = self.groups[name]
        controls = self._controls[name]
        raw = info["env_obs"]
        done = info["done"]
        criteria = self.session.interfaces[agent].done_criteria
        cut = raw.events.reached_max_episode_steps and not any(
            getattr(raw.events, event) and (criterion is None or getattr(criteria, criterion))
            for event, criterion in _ENDINGS.items()
        )
        group.arrays["active"][row] = not done
        group.finish([row], done and not cut, done and cut)
        if controls.has_mask:
            lane = raw.ego_vehicle_state.lane_id
            group.arrays["action_mask"][row] = controls.mask(self.session.road_map, lane)

    def close(self) -> None:
        self.session.close()


def _filled(space: object, value: Any) -> object:
    """An observation with 0 for what SMARTS lacks and gives as NaN, such as a lane position."""
    if isinstance(space, spaces.Dict):
        return {name: _filled(part, value[name]) for name, part in space.items()}
    if not isinstance(space, spaces.Box):
        return value
    missing = np.isnan(value)
    if not missing.any():
        return value
    return np.where(missing, 0, value) if missing.ndim else np.zeros(space.shape, space.dtype)


def _numeric(space: object) -> Any:
    """The space without ids, which are text, and without bounds, which SMARTS oversteps."""
    if isinstance(space, spaces.Dict):
        parts = {name: _numeric(part) for name, part in space.items() if name != "active"}
        return spaces.Dict({name: part for name, part in parts.items() if part is not None})
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return spaces.Box(-np.inf, np.inf, space.shape, space.dtype.type)
    return None if isinstance(space, spaces.Text | spaces.Tuple) else space
