"""Missions in a serial or parallel env: the batch assigns them, and its workers apply them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torchrl.envs import EnvBase

from torchspecs.envs.mission_backend import EpisodeStart
from torchspecs.envs.registry import simulation_of
from torchspecs.missions.env import MissionEnv, has_mission_entry, mission_layer
from torchspecs.torchrl.envs.wrapped import layers, restacked
from torchspecs.torchrl.internals.envs import Workers


class WorkersBackend:
    """Sends each worker its share, already checked."""

    def __init__(self, count: int, load: Callable[[Any], Any]) -> None:
        self._count, self.load = count, load

    @contextmanager
    def applying(self, starts: Sequence[EpisodeStart], kwargs: dict[str, Any]) -> Iterator[None]:
        shares = [dict(own) for own in kwargs.get("list_of_kwargs", [{}] * self._count)]
        for start in starts:
            for env, choices in zip(start.envs, start.choices, strict=True):
                own = start._replace(envs=np.zeros(1, np.int64), choices=choices[None])
                shares[env]["mission_starts"] = [own]
        kwargs["list_of_kwargs"] = shares
        yield


def assigned_as_a_batch(env: EnvBase) -> EnvBase:
    """`env` as if it had been through `with_missions` whole, if its workers have the same missions.

    Otherwise each goes on drawing from its own.
    """
    *above, base = layers(env)
    if mission_layer(env) or not has_mission_entry(env) or base.ndim != 1:
        return env
    if simulation_of(env).workers is None or not (running := Workers(base).started()):
        return env
    first, *others = map(mission_layer, running)
    if first is None or not all(other and _is_alike(first, other) for other in others):
        return env
    backend = WorkersBackend(len(running), first._backend.load)
    return restacked(above, MissionEnv(base, first._assigner, backend, first._seed))


def _is_alike(first: MissionEnv, second: MissionEnv) -> bool:
    """Functions, and objects that have no `==`, are alike only if they are the very same."""
    ours, theirs = (
        [[*one._numbering.names.items()], one._assigner.settings, one._assigner.weights]
        + [vars(scenario) for scenario in one.scenarios]
        for one in (first, second)
    )
    try:
        np.testing.assert_equal(ours, theirs)
    except Exception:  # A mission may be anything, and so may be what its `==` raises.
        return False
    return True
