"""`with_missions`: finds an env's back end, and puts the mission layer under its masks."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from torchrl.envs import EnvBase

from torchspecs._arguments import checked_seed
from torchspecs._compat.torchrl_envs import Workers
from torchspecs.envs.mission_backend import Backend, EpisodeStart, FunctionBackend
from torchspecs.envs.registry import simulation_of, to_torchrl
from torchspecs.envs.wrapped import WrappedEnv, layers, restacked, transforms_in
from torchspecs.errors import SetupError
from torchspecs.masking.transform import MaskTransform
from torchspecs.missions.assigner import Assigner
from torchspecs.missions.env import MissionEnv, agent_names
from torchspecs.missions.file import read_mission_file
from torchspecs.missions.scenarios import Scenario, read_scenarios
from torchspecs.missions.strategies import Strategy


def with_missions(
    env: Any,
    missions: Any = None,
    *,
    scenarios: Sequence[Scenario] | Mapping[str, Any] | None = None,
    strategy: Strategy | None = None,
    allow_repeats: bool | None = None,
    pinned: Mapping[str, str] | None = None,
    apply: Callable[[Any, Any], object] | None = None,
    seed: int | None = None,
) -> EnvBase:
    """Give each agent a mission at every reset, in each env of a batch on its own.

    `(group, "mission")` holds each agent's index into `missions`. Rules see it, whether
    `with_mask` comes before or after. `reset(options={"missions": {agent: name}})` sets some or all
    for one episode, and `options["scenario"]`, a name or a `Scenario`, replaces the next scenario.

    Args:
        env: Anything that `with_mask` takes or returns.
        missions: `{name: mission}`; a function that makes those from a NumPy generator, afresh for
            each episode; or the path of a YAML or JSON file. On VMAS navigation a mission is
            `{"start": [x, y], "goal": [x, y]}`; on SMARTS each is `[road, lane, offset]`.
        scenarios: In place of `missions`: several `Scenario`s, which each env plays in turn.
        strategy: "shuffle", the default, is uniform over assignments. "fixed" gives the first
            agent the first mission, and so on. "cycle" goes through every assignment.
        allow_repeats: Let agents share a mission. By default they do not.
        pinned: `{agent: mission name}`, for every episode.
        apply: For any other env: `apply(simulator, assignment)`, called just before each reset of
            the raw env. `assignment` is `{agent: mission}`, with `.names`, `.scenario` and
            `.env_index`. A lone agent is called "agent".
        seed: Seeds the assignment, as `env.set_seed` does later. By default it is the seed that
            `env` was last given through one of our wrappers, if any.

    Returns:
        A new TorchRL env over the same simulator, which also has `peek_scenario(env_index=0)`,
        `assignment(env_index=0)`, `mission_name(mission, scenario=0)` and `scenarios`.
    """
    given = {
        "missions": missions,
        "scenarios": scenarios,
        "strategy": strategy,
        "allow_repeats": allow_repeats,
        "pinned": pinned,
    }
    settings: dict[str, Any] = {"strategy": "shuffle", "allow_repeats": False, "pinned": None}
    if isinstance(missions, str | os.PathLike):
        settings |= read_mission_file(given.pop("missions"))
    settings |= {name: value for name, value in given.items() if value is not None}
    queue = read_scenarios(settings.pop("missions", None), settings.pop("scenarios", None))
    return _with_queue(env, queue, settings, apply, seed)


def _with_queue(
    env: Any, queue: Sequence[Scenario], settings: dict[str, Any], apply: Any, seed: int | None
) -> EnvBase:
    stack = list(layers(to_torchrl(env)))
    if any(isinstance(layer, MissionEnv) for layer in stack):
        raise SetupError("this env already has missions. Pass the env that they were added to.")
    if seed is None:
        seeds = (layer.last_seed for layer in stack if isinstance(layer, WrappedEnv))
        seed = next((last for last in seeds if last is not None), None)
    base = stack[-1]
    simulation = simulation_of(base)
    if workers := simulation.workers:
        add = partial(_with_queue, queue=queue, settings=settings, apply=apply, seed=None)
        base, backend, agents = _workers_with_missions(base, workers, add, seed)
    elif apply is None:
        agents = agent_names(base)
        backend = simulation.mission_backend(agents)
    else:
        agents, simulators = agent_names(base), simulation.simulators or [base]
        backend = FunctionBackend(simulators, simulation.num_envs, agents, apply)
    assigner = Assigner(queue, agents, backend.load, **settings)
    masked = [layer for layer in stack if transforms_in(layer, MaskTransform)]
    below = stack[len(masked)] if base is stack[-1] else restacked(stack[len(masked) : -1], base)
    return restacked(masked, MissionEnv(below, assigner, backend, seed))


class _WorkersBackend:
    """Sends each worker of a serial or parallel env its share, already checked."""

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


def _workers_with_missions(
    batch: EnvBase, workers: Workers, add: Callable[..., EnvBase], seed: int | None
) -> tuple[EnvBase, Backend, list[str]]:
    """A new batch whose workers can apply missions, its back end, and the agents' names."""
    if len(batch.batch_size) > 1:
        raise SetupError(
            f"each worker of this {type(batch).__name__} is a batch of its own. Call with_missions"
            " inside the function that creates a worker."
        )
    with workers.sample(add) as worker:
        inner = next(layer for layer in layers(worker) if isinstance(layer, MissionEnv))
    rebuilt = workers.rebuilt(add)
    if seed is not None:
        rebuilt.set_seed(checked_seed(seed))
    return rebuilt, _WorkersBackend(workers.count, inner._backend.load), inner._assigner.agents
