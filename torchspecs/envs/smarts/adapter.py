"""A SMARTS `hiway-v1` env, with a mask on its lane changes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from torchspecs._compat.smarts import Session
from torchspecs.envs.adapter import Adapter, ByGroup
from torchspecs.envs.smarts.missions import SmartsBackend
from torchspecs.envs.tables import AgentGroup, group_by_role
from torchspecs.errors import SetupError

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

    takes_copies = batched = False
    mask_source = "the road map"
    group_map: dict[str, list[str]]

    def __init__(self, env: Any) -> None:
        self.session = Session(env)
        if None in (env.observation_space, env.action_space):
            raise SetupError(
                "this SMARTS env has unformatted observations or actions, which have no tensor"
                " form. Leave observation_options and action_options at their defaults."
            )
        interfaces, groups = self.session.interfaces, {}
        kinds = {a: (env.observation_space[a], env.action_space[a]) for a in interfaces}
        self.group_map = group_by_role(kinds)
        for name, some in self.group_map.items():
            (seen, actions), in_lanes = kinds[some[0]], interfaces[some[0]].action.name == "Lane"
            shape, seen = (1, len(some)), _numeric(seen)
            groups[name] = AgentGroup(shape, seen, actions, mask=in_lanes, independent=True)
        super().__init__([], groups)

    @property
    def simulators(self) -> list[Any]:
        return [self.session.env]  # A copy makes its own on first use.

    def mission_backend(self, agents: Sequence[str]) -> SmartsBackend:
        return SmartsBackend(self.session, agents)

    def _seed(self, seed: int) -> None:
        self.session.seed(seed)

    def _reset(self, envs: list[int], seeds: list[int | None], options: Any) -> None:
        observations, infos = self.session.reset(options)
        self._read(observations, infos, {})

    def _step(self, envs: list[int], actions: ByGroup) -> None:
        chosen: dict[str, Any] = {}
        for name, group in self.groups.items():
            chosen |= zip(self.group_map[name], group.actions.each(actions[name]), strict=True)
        observations, rewards, *_, infos = self.session.step(chosen)
        if not isinstance(rewards, Mapping):  # One sum, in environment_return_mode "environment".
            rewards = {agent: info["reward"] for agent, info in infos.items()}
        self._read(observations, infos, rewards)

    def _read(self, observations: Any, infos: Any, rewards: Mapping[str, float]) -> None:
        for name, group in self.groups.items():
            for row, agent in enumerate(self.group_map[name]):
                if agent in infos:
                    group.observe([row], [observations[agent]])
                    group.pay([row], [float(rewards.get(agent, 0))])
                    self._read_info(group, row, agent, infos[agent])
                    if self.infos and infos[agent]["done"]:
                        self.infos.ended(0, infos[agent], (name, row))
        ended, cut = (
            np.concatenate([group.arrays[flag] for group in self.groups.values()])
            for flag in ("terminated", "truncated")
        )
        self.root.finish(self.root.rows, ended.all(), (ended | cut).all() and cut.any())

    def _read_info(self, group: AgentGroup, row: int, agent: str, info: Mapping[str, Any]) -> None:
        raw, done = info["env_obs"], info["done"]
        criteria = self.session.interfaces[agent].done_criteria
        cut = raw.events.reached_max_episode_steps and not any(
            getattr(raw.events, event) and (criterion is None or getattr(criteria, criterion))
            for event, criterion in _ENDINGS.items()
        )
        group.arrays["active"][row] = not done
        group.finish([row], done and not cut, done and cut)
        if "action_mask" in group.arrays:
            sides = _lanes_beside(self.session.road_map, raw.ego_vehicle_state.lane_id)
            group.arrays["action_mask"][row] = [True, True, *sides]  # Keep, slow down, left, right.

    def close(self) -> None:
        self.session.close()


def _lanes_beside(road_map: Any, lane_id: str) -> list[bool]:
    """Whether a car may drive in the lane to the left, and in the one to the right."""
    lane = None if lane_id == "off_lane" else road_map.lane_by_id(lane_id)
    if lane is None:
        return [False, False]
    sides = (lane.lane_to_left, lane.lane_to_right)
    return [bool(other and same_way and other.is_drivable) for other, same_way in sides]


def _numeric(space: Any) -> Any:
    """The space without ids, which are text, and without bounds, which SMARTS oversteps."""
    if isinstance(space, spaces.Dict):
        parts = {name: _numeric(part) for name, part in space.items() if name != "active"}
        return spaces.Dict({name: part for name, part in parts.items() if part is not None})
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return spaces.Box(-np.inf, np.inf, space.shape, space.dtype.type)
    return None if isinstance(space, spaces.Text | spaces.Tuple) else space
