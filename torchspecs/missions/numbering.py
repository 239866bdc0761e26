"""The number behind each mission's name. Networks and rules see only the number."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchspecs.errors import UnknownNameError

# Each scenario's missions, both in the order of their numbers. Plain missions are the scenario "".
MissionNames = Mapping[str, Sequence[str]]


class Numbering(NamedTuple):
    """`names` may keep a number for a mission that is no longer among those `played`."""

    names: MissionNames
    played: MissionNames

    def name(self, mission: int, scenario: int = 0) -> str:
        """The name behind the entries "mission" and "scenario"; "scenario/mission" if several."""
        mission = int(mission)
        scenario = int(scenario)
        scenarios = list(self.names)
        known = self.names[scenarios[scenario]] if 0 <= scenario < len(scenarios) else ()
        if not 0 <= mission < len(known):
            raise UnknownNameError(
                f"there is no mission {mission} in scenario {scenario} of the queue. For a scenario"
                " that was passed to reset, read env.assignment().names."
            )
        return _full_name(self.names, scenarios[scenario], known[mission])


def _full_name(names: MissionNames, scenario: str, mission: str) -> str:
    return f"{scenario}/{mission}" if len(names) > 1 else mission


def numbers_by_name(names: MissionNames) -> dict[str, tuple[int, int]]:
    """The entries "mission" and "scenario" for each name that `Numbering.name` gives."""
    return {
        _full_name(names, scenario, mission): (number, place)
        for place, (scenario, missions) in enumerate(names.items())
        for number, mission in enumerate(missions)
    }


def entry_sizes(names: MissionNames) -> dict[str, int]:
    """How many values "mission" has, and "scenario" if there are several."""
    sizes = {"mission": max(map(len, names.values()))}
    # The last value stands for a scenario that was passed to reset.
    return sizes | ({"scenario": len(names) + 1} if len(names) > 1 else {})


def is_same(first: MissionNames, second: MissionNames) -> bool:
    """Whether every name has the same number in both."""
    return numbers_by_name(first) == numbers_by_name(second)


def known_missions(names: MissionNames, scenario: str) -> Sequence[str]:
    """Those of this scenario, or of the only one, whatever that is called."""
    return next(iter(names.values())) if len(names) == 1 else names.get(scenario, ())


def extended(before: MissionNames, own: MissionNames) -> MissionNames:
    """A numbering of `own` in which each name of `before` keeps its number."""
    names = {
        scenario: list(dict.fromkeys([*known_missions(before, scenario), *missions]))
        for scenario, missions in own.items()
    }
    return {**before, **names} if len(before) > 1 and len(own) > 1 else names


def numbers_of(names: Sequence[str], known: Sequence[str], room: int) -> list[int]:
    """Each name's place in `known`. Another gets its own place, or a free number below `room`."""
    trained = {name: number for number, name in enumerate(known)}
    numbers = {name: trained[name] for name in names if name in trained}
    taken = set(numbers.values())
    for place, name in enumerate(names[:room]):
        if name not in numbers and place not in taken:
            numbers[name] = place
            taken.add(place)
    free = (number for number in range(room) if number not in taken)
    for place, name in enumerate(names):
        if name not in numbers:
            numbers[name] = next(free, place)
    return [numbers[name] for name in names]
