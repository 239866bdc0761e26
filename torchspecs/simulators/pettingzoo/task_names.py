"""The names of PettingZoo's tasks, found without importing torch."""

from typing import Any

from torchspecs._extras import require


def registered() -> dict[str, tuple[str, Any]]:
    """Each name's interface and PettingZoo spec. A bare name stands for the newest version."""
    pettingzoo = require("pettingzoo", "pettingzoo")
    parallel = [("parallel", spec) for spec in pettingzoo.parallel_registry.values()]
    turn_based = [("aec", spec) for spec in pettingzoo.aec_registry.values()]
    classic = [entry for entry in turn_based if entry[1].namespace == "classic"]
    # Later entries win: classic games are played in turns, and others in parallel if they can be.
    entries = sorted(turn_based + parallel + classic, key=lambda entry: entry[1].version or 0)
    found = {}
    for interface, spec in entries:
        found[spec.name] = interface, spec
        if spec.version is not None:
            found[f"{spec.name}_v{spec.version}"] = interface, spec
    return found


def names() -> list[str]:
    """The ids, without the prefix."""
    return list(registered())
