"""Uses of SMARTS's internals: its scenario queue, random stream, SUMO and maps."""

from __future__ import annotations

import copy
import multiprocessing
import os
import random
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from torchspecs._extras import require
from torchspecs.errors import SetupError

if TYPE_CHECKING:
    from smarts.core.road_map import RoadMap
    from smarts.core.scenario import Scenario
    from smarts.env.gymnasium.hiway_env_v1 import HiWayEnvV1
    from smarts.sstudio.sstypes import MapSpec


class Session:
    """Drives a `hiway-v1` env. A copy makes its own simulator on first use, from the env's spec."""

    def __init__(self, env: HiWayEnvV1) -> None:
        if not hasattr(getattr(env, "unwrapped", None), "_scenarios_iterator"):
            raise SetupError(
                f"got SMARTS's {type(env).__name__}; expected its Gymnasium env, from"
                ' gymnasium.make("smarts.env:hiway-v1", ...).'
            )
        self.interfaces = dict(env.unwrapped.agent_interfaces)
        self._spec = env.spec
        self._random_state = random.getstate(), np.random.get_state()
        self._attach(env)

    def _attach(self, env: HiWayEnvV1) -> None:
        self._env = env
        self._queues: dict[str | None, Iterator[Scenario]] = {}
        self._upcoming: dict[str | None, Scenario] = {}
        self._driving: set[str] = set()
        self._all_providers: list[Any] = []
        if env is not None:
            self._switch_sumo_off()

    @property
    def env(self) -> HiWayEnvV1:
        if self._env is None:
            with self.own_random_stream(), remembered_maps():
                state = random.getstate(), np.random.get_state()
                self._attach(gymnasium.make(self._spec))  # It seeds the global generators.
                _restore(state)
        return self._env

    @property
    def road_map(self) -> RoadMap:
        return self.env.unwrapped.smarts.road_map

    @property
    def step_seconds(self) -> float:
        return self.env.unwrapped.smarts.fixed_timestep_sec or 0.1  # SMARTS's own default.

    def __getstate__(self) -> dict[str, object]:
        if self._spec is None:
            raise SetupError(
                "a running SMARTS simulator cannot be copied, and this one has no recipe to make"
                ' another from. Create it with gymnasium.make("smarts.env:hiway-v1", ...).'
            )
        return {name: vars(self)[name] for name in ("interfaces", "_spec", "_random_state")}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._attach(None)

    @contextmanager
    def own_random_stream(self) -> Iterator[None]:
        """SMARTS draws from the global generators of Python and NumPy; lend it private ones."""
        others = random.getstate(), np.random.get_state()
        _restore(self._random_state)
        try:
            yield
        finally:
            self._random_state = random.getstate(), np.random.get_state()
            _restore(others)

    def seed(self, seed: int) -> None:
        with self.own_random_stream():
            require("smarts.core", "smarts").seed(seed % 2**32)

    def upcoming(self, world: Scenario | str | None = None) -> Scenario:
        """The next SMARTS scenario of a folder, by default of the env's own; it is not used up."""
        scenarios = require("smarts.core.scenario", "smarts").Scenario
        if isinstance(world, scenarios):
            return world
        folder = None if world is None else os.fspath(world)
        if folder not in self._queues:
            # Naming no agents spares SMARTS listing the permutations of the folder's missions.
            own = self.env.unwrapped._scenarios_iterator
            with remembered_maps():
                listed = scenarios.scenario_variations([folder], [], False) if folder else None
            self._queues[folder] = listed or own
        if folder not in self._upcoming:
            state = self._random_state
            with self.own_random_stream(), remembered_maps():
                self._upcoming[folder] = next(self._queues[folder])
            self._random_state = state  # What a seed gives must not depend on who looked ahead.
        return self._upcoming[folder]

    def with_missions(
        self, world: Scenario | str | None, missions: Mapping[str, object]
    ) -> Scenario:
        """Use up that scenario, and return it with these agents' missions replaced."""
        scenario = copy.copy(self.upcoming(world))
        if world is None or isinstance(world, str | os.PathLike):
            del self._upcoming[None if world is None else os.fspath(world)]
        scenario.set_ego_missions({**scenario.missions, **missions})
        return scenario

    def reset(self, options: Mapping[str, object] | None) -> Any:
        env = self.env
        options = dict(options or {})
        if options.get("scenario") is None:
            options["scenario"] = self.with_missions(None, {})
        if self._all_providers and _needs_sumo(options["scenario"]):
            self._switch_sumo_on()
        with self.own_random_stream(), remembered_maps():
            observations, infos = env.reset(options=options)
        self._driving = set(infos)
        return observations, infos

    def step(self, actions: Mapping[str, object]) -> Any:
        """Step with the actions of the agents that are on the road."""
        formatter = self.env.unwrapped._action_formatter
        if formatter.action_options.name != "full":
            actions = {agent: action for agent, action in actions.items() if agent in self._driving}
        with self.own_random_stream(), remembered_maps(), _taking_lists(actions):
            result = self.env.step(actions)
        self._driving = {agent for agent, info in result[-1].items() if not info["done"]}
        return result

    def _switch_sumo_off(self) -> None:
        """SMARTS starts SUMO for any SUMO map, and SUMO listens on every network interface.

        So it stays off until a scenario has work for it.
        """
        simulation = self._env.unwrapped.smarts
        for provider in list(simulation.traffic_sims):
            if type(provider).__name__ == "SumoTrafficSimulation":
                watched = not provider.headless or provider._num_clients > 1
                if not (watched or provider.connected):
                    self._all_providers = list(simulation.providers)
                    simulation.remove_provider(provider)

    def _switch_sumo_on(self) -> None:
        """Put the providers back in the order in which SMARTS steps them."""
        simulation = self._env.unwrapped.smarts
        for provider in list(simulation.providers):
            simulation.remove_provider(provider)
        for provider in self._all_providers:
            simulation.add_provider(provider, provider.recovery_flags)
        self._all_providers = []

    def close(self) -> None:
        if self._env is not None:
            self._env.close()


def _taking_lists(actions: Mapping[str, object]) -> AbstractContextManager[object]:
    """The Direct controller takes only a list, and SMARTS's check of the action warns of one."""
    has_list = any(isinstance(action, list) for action in actions.values())
    return (
        warnings.catch_warnings(action="ignore", category=UserWarning)
        if has_list
        else nullcontext()
    )


def _needs_sumo(scenario: Scenario) -> bool:
    """SUMO drives the vehicles of route files, and switches traffic lights."""
    routes = any(str(spec).endswith(".rou.xml") for spec in scenario.traffic_specs)
    return routes or bool(scenario.road_map.dynamic_features)


def _restore(state: tuple[Any, Any]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])


def resolved_mission(plan: object, road_map: RoadMap) -> object:
    """A mission of the scenario studio, as the one that the simulator drives."""
    if isinstance(plan, require("smarts.core.plan", "smarts").NavigationMission):
        return plan
    return require("smarts.core.scenario", "smarts").Scenario._extract_mission(plan, road_map)


def road_graph(road_map: RoadMap) -> Any:
    """SUMO's network of a map; None for other maps, which cannot list their roads."""
    return getattr(road_map, "_graph", None)


@contextmanager
def remembered_maps() -> Iterator[None]:
    """Within the block, SMARTS takes its SUMO maps from our cache.

    SMARTS remembers one map, and asks in turns for two forms of it at every reset. Each load
    collects all garbage and checks the file in a new process, which under the "spawn" start method
    runs the user's script anew.
    """
    builder: Any = require("smarts.core.default_map_builder", "smarts")
    network = require("smarts.core.sumo_road_network", "smarts").SumoRoadNetwork
    clear = builder._clear_cache
    load = vars(network)["from_spec"]
    if isinstance(load, staticmethod):  # Ours already: the blocks are nested.
        yield
        return

    def from_spec(spec: MapSpec) -> RoadMap:
        changed = os.stat(network._map_path(spec)).st_mtime_ns
        return _loaded(load, network, spec, os.path.abspath(spec.source), changed)

    builder._clear_cache = lambda: None
    network.from_spec = staticmethod(from_spec)
    try:
        yield
    finally:
        builder._clear_cache = clear
        network.from_spec = load


@lru_cache(maxsize=16)
def _loaded(load: Any, network: object, spec: MapSpec, *file_identity: object) -> RoadMap:
    # A daemon may start no process, and SMARTS then makes its check in this one.
    process = multiprocessing.current_process()
    was_daemon = process.daemon
    process.daemon = True
    try:
        return load.__func__(network, spec)
    finally:
        process.daemon = was_daemon
