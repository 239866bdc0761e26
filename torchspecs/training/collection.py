"""Where a run's batches come from: this process, worker processes, or Ray."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from tensordict import TensorDictBase
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from torchspecs._compat.torchrl import collector_options
from torchspecs.envs.registry import simulation_of
from torchspecs.envs.wrapped import on_arrays
from torchspecs.policies.base import PolicyBase, actors_of
from torchspecs.training.curriculum import SetWeights, set_weights
from torchspecs.training.figures import Mailbox, RunFigures
from torchspecs.training.opponents.sparring import Corner, Sparring
from torchspecs.training.recipe import EnvRecipe
from torchspecs.training.rollouts import ArrayRollouts
from torchspecs.training.workers import COLLECTOR_SETTINGS, in_workers


class Batches(NamedTuple):
    """`collect` gives an `[envs, time]` batch from the policy's current weights.

    `restart` begins new episodes, after something else has used the env. `figures(batch, row)`,
    called once per batch, gives the env's own figures as columns to add to that row of metrics.
    """

    collect: Callable[[], TensorDictBase]
    figures: RunFigures
    set_mission_weights: SetWeights
    restart: Callable[[], None] = lambda: None


@contextmanager
def collecting(
    recipe: EnvRecipe,
    env: EnvBase,
    policy: PolicyBase,
    sparring: Sparring,
    seed: int,
    ray: str | None,
) -> Iterator[Batches]:
    """Start collecting. `env` is this process's own; workers build theirs from `recipe`."""
    steps, groups = recipe.options.steps, [actor.group for actor in actors_of(policy)]
    if ray is not None or recipe.options.workers:
        with in_workers(recipe, policy, sparring, seed, ray) as (collect, take, weigh):
            yield Batches(lambda: collect().reshape(-1, steps), RunFigures(groups, take), weigh)
        return
    mailbox, corner = Mailbox(), Corner(sparring.rival)
    with (
        simulation_of(env).reading_infos(mailbox.put),
        _here(corner.around(env), policy, steps) as (collect, reset),
    ):

        def next_batch() -> TensorDictBase:
            if sparring.pool:
                corner.load(sparring.pool.draw())
            return collect()

        def set_mission_weights(weights: Any) -> None:
            set_weights(env, weights)

        yield Batches(next_batch, RunFigures(groups, mailbox.take), set_mission_weights, reset)


@contextmanager
def _here(
    env: EnvBase, policy: PolicyBase, steps: int
) -> Iterator[tuple[Callable[[], TensorDictBase], Callable[[], None]]]:
    """Yield a function for the next batch, and one that resets. `env` stays open."""
    if arrays := on_arrays(env):
        rollouts = ArrayRollouts(env, arrays)
        rollouts.reset()
        sampling = set_exploration_type(ExplorationType.RANDOM)
        yield partial(sampling(rollouts.collect), policy, steps), rollouts.reset
        return
    common = {
        **COLLECTOR_SETTINGS,
        "frames_per_batch": steps * env.batch_size.numel(),
        **collector_options(),
    }
    collector = Collector(env, policy, use_buffers=False, **common)
    batches = iter(collector)
    try:
        yield lambda: next(batches).reshape(-1, steps), collector.reset
    finally:
        collector.shutdown(close_env=False)  # Left to itself, it closes the env when it is deleted.
