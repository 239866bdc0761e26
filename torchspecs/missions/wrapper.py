"""`with_missions`: finds an env's back end, and slides the mission layer under its masks."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from torchrl.envs import EnvBase, TransformedEnv
from torchrl.envs.batched_envs import BatchedEnvBase

from torchspecs.envs.mission_backend import Backend, FunctionBackend, Lot, simulator_of
from torchspecs.envs.registry import rebuilt, to_torchrl
from torchspecs.envs.vmas.missions import NavigationBackend, is_navigation
from torchspecs.envs.wrapped import WrappedEnv, layers, transforms_in
from torchspecs.errors import SetupError
from torchspecs.masking.transform import MaskTransform
from torchspecs.missions.assigner import Dealer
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
    return _with_queue(to_torchrl(env), queue, settings, apply, seed)


def _with_queue(
    env: EnvBase, queue: Sequence[Scenario], settings: dict[str, Any], apply: Any, seed: int | None
) -> EnvBase:
    stack = list(layers(env))
    if any(isinstance(layer, MissionEnv) for layer in stack):
        raise SetupError("this env already has missions. Pass the env that they were added to.")
    if seed is None:
        seeds = (vars(layer).get("last_seed") for layer in stack)
        seed = next((last for last in seeds if last is not None), None)
    base, backend = stack[-1], None
    if isinstance(base, BatchedEnvBase):
        equip = partial(_with_queue, queue=queue, settings=settings, apply=apply, seed=None)
        base, backend, agents = _equipped_workers(base, equip, seed)
    else:
        agents = agent_names(base)
        backend = _backend_of(base, agents, apply)
    dealer = Dealer(queue, agents, backend.load, **settings)
    masked = [layer for layer in stack if _has_masks(layer)]
    below = stack[len(masked)] if base is stack[-1] else _restacked(stack[len(masked) : -1], base)
    return _restacked(masked, MissionEnv(below, dealer, backend, seed))


def _has_masks(env: EnvBase) -> bool:
    return any(isinstance(transform, MaskTransform) for transform in transforms_in(env))


def _restacked(outermost_first: Sequence[EnvBase], env: EnvBase) -> EnvBase:
    """Copies of these layers, over `env`."""
    for layer in reversed(outermost_first):
        kind = WrappedEnv if isinstance(layer, WrappedEnv) else TransformedEnv
        env = kind(env, layer.transform.clone(), auto_unwrap=False)
    return env


def _backend_of(base: EnvBase, agents: Sequence[str], apply: Any) -> Backend:
    if apply is not None:
        return FunctionBackend(base, agents, apply)
    if hasattr(type(base), "mission_backend"):
        return base.mission_backend(agents)
    if is_navigation(simulator_of(base)):
        return NavigationBackend(simulator_of(base), agents)
    raise SetupError(
        "missions are built in for VMAS navigation and SMARTS, and this env is neither. Pass"
        " with_missions(..., apply=fn), where fn(simulator, assignment) hands {agent: mission} to"
        " the simulator before it resets."
    )


class _WorkersBackend:
    """Sends each worker of a serial or parallel env its share, already checked."""

    def __init__(self, count: int, load: Callable[[Any], Any]) -> None:
        self._count, self.load = count, load

    @contextmanager
    def applying(self, lots: Sequence[Lot], kwargs: dict[str, Any]) -> Iterator[None]:
        shares = [dict(own) for own in kwargs.get("list_of_kwargs", [{}] * self._count)]
        for lot in lots:
            for env, choices in zip(lot.envs, lot.choices, strict=True):
                own = lot._replace(envs=np.zeros(1, np.int64), choices=choices[None])
                shares[env]["mission_lots"] = [own]
        kwargs["list_of_kwargs"] = shares
        yield


def _equipped(equip: Callable[..., EnvBase], env: EnvBase) -> EnvBase:
    return equip(to_torchrl(env))


def _equipped_workers(
    batch: BatchedEnvBase, equip: Callable[..., EnvBase], seed: int | None
) -> tuple[EnvBase, Backend, list[str]]:
    """A like batch whose workers can apply missions, its back end, and the agents' names."""
    if len(batch.batch_size) > 1:
        raise SetupError(
            f"each worker of this {type(batch).__name__} is a batch of its own. Call with_missions"
            " inside the function that creates a worker."
        )
    equipped = partial(_equipped, equip)
    probe = equipped(batch.create_env_fn[0](**batch.create_env_kwargs[0]))
    inner = next(layer for layer in layers(probe) if isinstance(layer, MissionEnv))
    backend, agents = _WorkersBackend(batch.num_workers, inner._backend.load), inner._dealer.agents
    probe.close(raise_if_closed=False)
    workers = rebuilt(batch, equipped)
    if seed is not None:
        workers.set_seed(seed)
    return workers, backend, agents
