"""`pettingzoo/<name>`: every env that PettingZoo has registered, with or without its version."""

from functools import partial

from torchspecs._extras import require
from torchspecs.errors import MissingExtraError
from torchspecs.simulators.pettingzoo.adapter import PettingZooBatch
from torchspecs.simulators.pettingzoo.task_names import registered
from torchspecs.tasks.self_play import CONNECT_FOUR, TIC_TAC_TOE
from torchspecs.tasks.task import Task

_PPO_DEFAULTS = {
    "connect_four": {**CONNECT_FOUR, "frames": 1_300_000},
    "tictactoe": {**TIC_TAC_TOE, "frames": 900_000, "entropy": 0.3},
}


def task(name: str) -> Task:
    """The task for one of `task_names.names()`."""
    defaults = _PPO_DEFAULTS.get(registered()[name][1].name, {})
    build = partial(_build, name)
    return Task(build, tuned={"ppo": defaults})


def _build(name: str, num_envs: int | None, **kwargs: object) -> PettingZooBatch:
    pettingzoo = require("pettingzoo", "pettingzoo")
    interface, spec = registered()[name]
    try:
        envs = [pettingzoo.make(interface, spec, **kwargs) for _ in range(num_envs or 1)]
    except (pettingzoo.env_registry.exceptions.FailedToImport, ImportError) as error:
        raise MissingExtraError(
            f"pettingzoo/{name} needs another package: {error.__cause__ or error}. Install it"
            f' with: pip install "pettingzoo[{spec.namespace}]"'
        ) from error
    return PettingZooBatch.adapt(envs[0]) if num_envs is None else PettingZooBatch(envs)
