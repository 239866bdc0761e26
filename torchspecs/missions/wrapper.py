"""`with_missions`: finds an env's back end, and puts the mission layer under its masks."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torchrl.envs import EnvBase

from torchspecs._arguments import checked_seed
from torchspecs.envs.mission_backend import Backend, FunctionBackend
from torchspecs.envs.registry import simulation_of, to_torchrl
from torchspecs.errors import SetupError
from torchspecs.missions.assigner import Assigner
from torchspecs.missions.env import (
    MissionEnv,
    NumberedEnv,
    agent_names,
    mission_layer,
    numbering_of,
)
from torchspecs.missions.file import read_mission_file
from torchspecs.missions.numbering import MissionNames
from torchspecs.missions.scenarios import Scenario, read_scenarios
from torchspecs.missions.strategies import Strategy
from torchspecs.missions.workers import WorkersBackend
from torchspecs.torchrl.envs.wrapped import WrappedEnv, layers, restacked, transforms_in
from torchspecs.torchrl.internals.envs import Workers
from torchspecs.torchrl.masking.transform import MaskTransform


def with_missions(
    env: Any,
    missions: Any = None,
    *,
    scenarios: Sequence[Scenario] | Mapping[str, Any] | None = None,
    strategy: Strategy | None = None,
    allow_repeats: bool | None = None,
    pinned: Mapping[str, str] | None = None,
    weights: Mapping[str, float] | None = None,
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
        weights: `{mission name: weight}`. A mission is drawn in proportion to its weight, which is
            1 if it is not named.
        apply: For any other env: `apply(simulator, assignment)`, called just before each reset of
            the raw env. `assignment` is `{agent: mission}`, with `.names`, `.scenario` and
            `.env_index`. A lone agent is called "agent". By default it is that of `env`'s task.
        seed: Seeds the assignment, as `env.set_seed` does later. By default it is the seed that
            `env` was last given through one of our wrappers, if any.

    Returns:
        A new TorchRL env over the same simulator, which also has `peek_scenario(env_index=0)`,
        `assignment(env_index=0)`, `mission_name(mission, scenario=0)`,
        `set_mission_weights(weights)` and `scenarios`.
    """
    given = {
        "missions": missions,
        "scenarios": scenarios,
        "strategy": strategy,
        "allow_repeats": allow_repeats,
        "pinned": pinned,
        "weights": weights,
    }
    is_file = isinstance(missions, str | os.PathLike)
    settings = read_mission_file(given.pop("missions")) if is_file else {}
    settings |= {name: value for name, value in given.items() if value is not None}
    env = to_torchrl(env)
    if numbering_of(env):
        raise SetupError("this env already has missions. Pass the env that they were added to.")
    return with_other_missions(env, settings, apply, seed)


def with_other_missions(
    env: Any,
    settings: Mapping[str, Any],
    apply: Any = None,
    seed: int | None = None,
    before: MissionNames | None = None,
) -> EnvBase:
    """`with_missions(env, **settings)`, in place of any missions that `env` has.

    Their numbers stay, since its rules may rely on those, and with no `apply` their way into the
    simulator. In an env without missions, the names in `before` keep theirs.
    """
    own = dict(settings)
    queue = read_scenarios(own.pop("missions", None), own.pop("scenarios", None))
    seed = own.pop("seed", seed)
    return _with_queue(env, queue, own, apply, seed, before or {})


def _with_queue(
    env: Any,
    queue: Sequence[Scenario],
    settings: dict[str, Any],
    apply: Any,
    seed: int | None,
    before: MissionNames,
) -> EnvBase:
    stack = [layer for layer in layers(to_torchrl(env)) if type(layer) is not NumberedEnv]
    seed = _outermost(stack, "last_seed") if seed is None else seed
    apply = _outermost(stack, "task_apply") if apply is None else apply
    old = mission_layer(stack[0])
    base, simulation = stack[-1], simulation_of(stack[-1])
    if workers := simulation.workers:
        add = partial(
            _with_queue, queue=queue, settings=settings, apply=apply, seed=None, before=before
        )
        base, backend, assigner = _workers_with_missions(base, workers, add, seed)
    else:
        agents = agent_names(base)
        if old is not None:
            settings, before = old._assigner.settings | settings, old._numbering.names
        backend = old._backend if old and apply is None else _backend(base, agents, apply)
        assigner = Assigner(queue, agents, backend.load, before=before, **settings)
    # Rules see the missions, and so does whatever saw the old ones.
    count = stack.index(old) if old is not None else sum(map(_has_mask_transform, stack))
    above, rest = stack[:count], stack[count + (old is not None) :]
    below = rest[0] if base is stack[-1] else restacked(rest[:-1], base)
    return restacked(above, MissionEnv(below, assigner, backend, seed))


def _has_mask_transform(env: EnvBase) -> bool:
    return bool(transforms_in(env, MaskTransform))


def _outermost(stack: Sequence[EnvBase], attribute: str) -> Any:
    values = (getattr(layer, attribute) for layer in stack if isinstance(layer, WrappedEnv))
    return next((value for value in values if value is not None), None)


def _backend(base: EnvBase, agents: Sequence[str], apply: Any) -> Backend:
    simulation = simulation_of(base)
    if apply is None:
        return simulation.mission_backend(agents)
    return FunctionBackend(simulation.simulators or [base], simulation.num_envs, agents, apply)


def _workers_with_missions(
    batch: EnvBase, workers: Workers, add: Callable[..., EnvBase], seed: int | None
) -> tuple[EnvBase, Backend, Assigner]:
    """A new batch whose workers can apply missions, its back end, and a worker's assigner."""
    if len(batch.batch_size) > 1:
        raise SetupError(
            f"each worker of this {type(batch).__name__} is a batch of its own. Call with_missions"
            " inside the function that creates a worker."
        )
    with workers.sample(add) as worker:
        inner = mission_layer(worker)
    assert inner is not None
    rebuilt = workers.rebuilt(add)
    if seed is not None:
        rebuilt.set_seed(checked_seed(seed))
    return rebuilt, WorkersBackend(workers.count, inner._backend.load), inner._assigner
