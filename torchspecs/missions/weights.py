"""How likely each mission is to be drawn."""

from collections.abc import Mapping

import numpy as np

from torchspecs._arguments import real_number
from torchspecs.errors import SetupError, UnknownNameError, unknown_name
from torchspecs.missions.numbering import MissionNames, numbers_by_name
from torchspecs.missions.scenarios import Scenario


def checked_weights(weights: object, names: MissionNames) -> dict[str, float]:
    """`weights` as plain data. A key is a mission's name, with or without its "scenario/"."""
    if weights is None:
        return {}
    bare = [name for missions in names.values() for name in missions]
    known = dict.fromkeys([*numbers_by_name(names), *bare])
    if not isinstance(weights, Mapping):
        raise SetupError(
            f"the weights are {weights!r:.60}; expected {{mission name: weight}}, such as"
            f" {{{next(iter(known))!r}: 2}}."
        )
    for name in map(str, weights):
        if name not in known:
            raise UnknownNameError(f"in the weights: {unknown_name('mission', name, known)}")
    return {
        str(name): real_number(f"the weight of mission {name!r}", weight, 0, 1e100)
        for name, weight in weights.items()
    }


def weights_in(scenario: Scenario, weights: Mapping[str, float]) -> np.ndarray | None:
    """One for each of the scenario's missions, by default 1. None if all are as likely."""
    if not weights:
        return None
    own = [weights.get(f"{scenario.name}/{n}", weights.get(n, 1.0)) for n in scenario.missions]
    return None if min(own) == max(own) > 0 else np.array(own)
