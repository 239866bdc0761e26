"""Routes for SMARTS, handed to each reset in a scenario object: no folder is copied or changed."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from torchspecs._extras import require
from torchspecs.envs.mission_backend import EpisodeStart, describe_mission, read_field
from torchspecs.errors import SetupError, UnknownNameError, unknown_name
from torchspecs.simulators.smarts.internals import (
    Session,
    remembered_maps,
    resolved_mission,
    road_graph,
)

if TYPE_CHECKING:
    from smarts.core.road_map import RoadMap

    from torchspecs.missions.scenarios import Scenario

_FORM = '{"start": [road, lane, offset], "goal": [road, lane, offset]}'
_OFFSETS = ("base", "max", "random")


class SmartsBackend:
    """Takes a folder's next scenario, with its traffic, and replaces the agents' missions."""

    def __init__(self, session: Session, agents: Sequence[str]) -> None:
        self._session = session
        self._agents = agents
        self.load = partial(_checked, session.upcoming().root_filepath)

    @contextmanager
    def applying(self, starts: Sequence[EpisodeStart], kwargs: dict[str, Any]) -> Iterator[None]:
        if kwargs.get("seed") is not None:  # Now, since a "random" offset is drawn below.
            self._session.seed(kwargs.pop("seed"))
        for start in starts:
            scenario = start.scenario
            names = list(start.scenario.missions)
            road_map = self._session.upcoming(scenario.world).road_map
            plans = [_plan(scenario, names[index], road_map) for index in start.choices[0]]
            with self._session.own_random_stream():
                missions = [resolved_mission(plan, road_map) for plan in plans]
            chosen = dict(zip(self._agents, missions, strict=True))
            prepared = self._session.with_missions(scenario.world, chosen)
            kwargs["options"] = {**kwargs.get("options", {}), "scenario": prepared}
        yield


def _checked(own_folder: str, scenario: Scenario) -> None:
    """Check every mission against the map, so that a mistake is reported before training."""
    scenarios = require("smarts.core.scenario", "smarts").Scenario
    world = own_folder if scenario.world is None else scenario.world
    road_map = world.road_map if isinstance(world, scenarios) else None
    if isinstance(world, str | os.PathLike) and os.path.isdir(os.path.join(world, "build")):
        with suppress(FileNotFoundError), remembered_maps():
            road_map, _ = scenarios.build_map(os.fspath(world))
    if road_map is None:
        raise SetupError(
            f"the world of scenario {scenario.name!r} is {world!r:.200}; expected a SMARTS scenario"
            " folder, which holds a map such as map.net.xml, and a `build` folder."
        )
    for name in scenario.missions:
        _plan(scenario, name, road_map)


def _plan(scenario: Scenario, name: str, road_map: RoadMap) -> object:
    """One mission, as one of SMARTS's own types."""
    mission = scenario.missions[name]
    if type(mission).__module__.startswith("smarts."):
        return mission
    start, goal = (_place(scenario, name, field, road_map) for field in ("start", "goal"))
    first, last = (road_map.road_by_id(road) for road, _, _ in (start, goal))
    if not road_map.generate_routes(first, last, max_to_gen=1)[0].roads:
        raise SetupError(
            f"{describe_mission(scenario, name)} has no route from road {start[0]!r} to road"
            f" {goal[0]!r}. Roads are one-way: check the direction of each."
        )
    studio = require("smarts.sstudio.sstypes", "smarts")
    return studio.Mission(studio.Route(begin=start, end=goal))


def _place(
    scenario: Scenario, name: str, field: str, road_map: RoadMap
) -> tuple[str, int, float | str]:
    value = read_field(scenario, name, field, _FORM)
    subject = f"the {field} of {describe_mission(scenario, name)}"
    if not isinstance(value, list | tuple) or len(value) != 3:
        raise SetupError(f"{subject} is {value!r:.60}; expected [road, lane, offset].")
    road_id, lane, offset = (str(part).strip() for part in value)
    graph = road_graph(road_map)
    road = None if graph and not graph.hasEdge(road_id) else road_map.road_by_id(road_id)
    if road is None:
        known = [edge.getID() for edge in graph.getEdges(withInternal=False)] if graph else []
        raise UnknownNameError(f"in {subject}: {unknown_name('road', road_id, known)}")
    lanes = {str(own.index): own for own in road.lanes}
    found = lanes.get(lane.removesuffix(".0"))
    if found is None:
        raise SetupError(
            f"{subject} is in lane {lane}; road {road_id!r} has lanes {', '.join(lanes)}, counted"
            " from the right."
        )
    if offset.lower() in _OFFSETS:
        return road_id, found.index, offset.lower()
    with suppress(ValueError):
        if 0 <= float(offset) <= found.length:
            return road_id, found.index, float(offset)
    raise SetupError(
        f"{subject} has the offset {value[2]!r:.30}; expected 0 to {found.length:g} metres, or one"
        f" of {', '.join(map(repr, _OFFSETS))}."
    )
