"""`pettingzoo/<name>`: every env that PettingZoo has registered, with or without its version."""

from functools import partial
from typing import Any

from torchspecs._extras import require
from torchspecs.errors import MissingExtraError
from torchspecs.simulators.pettingzoo.adapter import PettingZooBatch
from torchspecs.tasks.self_play import CONNECT_FOUR, TIC_TAC_TOE
from torchspecs.tasks.task import Task

_PPO_DEFAULTS = {
    "connect_four": {**CONNECT_FOUR, "frames": 1_300_000},
    "tictactoe": {**TIC_TAC_TOE, "frames": 900_000, "entropy": 0.3},
}


def _registered() -> dict[str, tuple[str, Any]]:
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
    return list(_registered())


def task(name: str) -> Task:
    """The task for one of `names()`."""
    defaults = _PPO_DEFAULTS.get(_registered()[name][1].name, {})
    build = partial(_build, name)
    return Task(build, tuned={"ppo": defaults})


def _build(name: str, num_envs: int | None, **kwargs: object) -> PettingZooBatch:
    pettingzoo = require("pettingzoo", "pettingzoo")
    interface, spec = _registered()[name]
    try:
        envs = [pettingzoo.make(interface, spec, **kwargs) for _ in range(num_envs or 1)]
    except (pettingzoo.env_registry.exceptions.FailedToImport, ImportError) as error:
        raise MissingExtraError(
            f"pettingzoo/{name} needs another package: {error.__cause__ or error}. Install it"
            f' with: pip install "pettingzoo[{spec.namespace}]"'
        ) from error
    return PettingZooBatch.adapt(envs[0]) if num_envs is None else PettingZooBatch(envs)
