"""A SMARTS `hiway-v1` env as a TorchRL env, with a mask on its lane changes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Binary, Categorical
from torchrl.envs import EnvBase

from torchspecs._pickling import PickledWhole
from torchspecs.envs.codecs import ActionCodec, ObservationCodec
from torchspecs.envs.group_specs import FLAGS, set_group_specs
from torchspecs.envs.grouping import group_by_role
from torchspecs.envs.smarts.missions import SmartsBackend
from torchspecs.envs.smarts.session import Session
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


class _Fleet:
    """One group's entries, as `[n_agents, ...]` arrays."""

    def __init__(self, session: Session, agents: list[str]) -> None:
        env, first = session.env, agents[0]
        self.agents = agents
        self.observations = ObservationCodec(_numeric(env.observation_space[first]))
        self.actions = ActionCodec(env.action_space[first])
        self.spec = self.observations.spec()
        self.spec["active"] = Categorical(2, dtype=torch.bool)
        if session.interfaces[first].action.name == "Lane":
            self.spec["action_mask"] = Binary(4, dtype=torch.bool)
        self.clear()

    def clear(self) -> None:
        """Start an episode in which no vehicle is on the road yet."""
        zeros = self.spec.expand(len(self.agents)).zero()
        self.arrays = {key: value.numpy() for key, value in zeros.items(True, True)}
        self.arrays.update({name: np.zeros((len(self.agents), 1), bool) for name in FLAGS})
        if "action_mask" in self.arrays:
            self.arrays["action_mask"][:] = True


class Smarts(PickledWhole, EnvBase):
    """An agent is active while its vehicle is on the road. The env is done once all agents are.

    Running out of steps is a truncation, which SMARTS does not tell from a termination.
    """

    def __init__(self, simulator: Any) -> None:
        super().__init__(device="cpu", batch_size=())
        self._session = Session(simulator)
        if None in (simulator.observation_space, simulator.action_space):
            raise SetupError(
                "this SMARTS env has unformatted observations or actions, which have no tensor"
                " form. Leave observation_options and action_options at their defaults."
            )
        agents = list(self._session.interfaces)
        kinds = [(simulator.observation_space[a], simulator.action_space[a]) for a in agents]
        members = group_by_role(agents, kinds)
        self.group_map = {name: [agents[i] for i in some] for name, some in members.items()}
        self._fleets = {name: _Fleet(self._session, some) for name, some in self.group_map.items()}
        specs = {n: (len(f.agents), f.spec, f.actions.spec()) for n, f in self._fleets.items()}
        set_group_specs(self, specs)
        self.is_closed = False

    @property
    def simulator(self) -> Any:
        """The SMARTS env, for rules that read the world."""
        return self._session.env

    def mission_backend(self, agents: Sequence[str]) -> SmartsBackend:
        """What `with_missions` assigns missions through."""
        return SmartsBackend(self._session, agents)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self._session.seed(seed)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        self._set_seed(kwargs.get("seed"))
        observations, infos = self._session.reset(kwargs.get("options"))
        for fleet in self._fleets.values():
            fleet.clear()
        return self._tensordict(observations, infos)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions: dict[str, Any] = {}
        for name, fleet in self._fleets.items():
            chosen = fleet.actions.each(tensordict.get(name))
            actions.update(zip(fleet.agents, chosen, strict=True))
        observations, rewards, *_, infos = self._session.step(actions)
        if not isinstance(rewards, Mapping):  # One sum, in environment_return_mode "environment".
            rewards = {agent: info["reward"] for agent, info in infos.items()}
        td = self._tensordict(observations, infos)
        for name, fleet in self._fleets.items():
            paid = [[float(rewards[agent]) if agent in infos else 0.0] for agent in fleet.agents]
            td.set((name, "reward"), torch.tensor(paid, dtype=torch.float32))
        return td

    def _tensordict(self, observations: Any, infos: Mapping[str, Any]) -> TensorDictBase:
        out: dict[str, Any] = {}
        for name, fleet in self._fleets.items():
            for seat, agent in enumerate(fleet.agents):
                if agent in infos:
                    self._store(fleet, seat, observations[agent], infos[agent])
            tensors = {key: torch.from_numpy(array.copy()) for key, array in fleet.arrays.items()}
            out[name] = TensorDict(tensors, (len(fleet.agents),), device="cpu")
        done = all(fleet.arrays["done"].all() for fleet in self._fleets.values())
        cut = done and any(fleet.arrays["truncated"].any() for fleet in self._fleets.values())
        for flag, value in zip(FLAGS, (done, done and not cut, cut), strict=True):
            out[flag] = torch.tensor([bool(value)])
        return TensorDict(out, (), device="cpu").to(self.device)

    def _store(self, fleet: _Fleet, seat: int, observation: Any, info: Mapping[str, Any]) -> None:
        raw, done, arrays = info["env_obs"], info["done"], fleet.arrays
        for key, rows in fleet.observations.stack([observation]).items():
            arrays[key][seat] = rows[0]
        criteria = self._session.interfaces[fleet.agents[seat]].done_criteria
        cut = raw.events.reached_max_episode_steps and not any(
            getattr(raw.events, event) and (criterion is None or getattr(criteria, criterion))
            for event, criterion in _ENDINGS.items()
        )
        arrays["active"][seat] = not done
        for flag, value in zip(FLAGS, (done, done and not cut, done and cut), strict=True):
            arrays[flag][seat] = value
        if "action_mask" in arrays:
            sides = _lanes_beside(self._session.road_map, raw.ego_vehicle_state.lane_id)
            arrays["action_mask"][seat] = [True, True, *sides]  # Keep, slow down, left, right.

    def render(self) -> Any:
        """What SMARTS renders."""
        return self.simulator.render()

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._session.close()
        self.is_closed = True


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


def adapt(env: Any) -> Smarts:
    """A `hiway-v1` env, bare or in Gymnasium wrappers."""
    return Smarts(env)
