"""Where a run's batches come from: this process, worker processes, or Ray."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tensordict import TensorDictBase
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, ExplorationType

from torchspecs._compat.torchrl import collector_options
from torchspecs.policies.base import PolicyBase
from torchspecs.training.recipe import EnvRecipe
from torchspecs.training.workers import in_workers


class Batches(NamedTuple):
    """`collect` gives an `[envs, time]` batch from the policy's current weights.

    `restart` begins new episodes, after something else has used the env.
    """

    collect: Callable[[], TensorDictBase]
    restart: Callable[[], None] = lambda: None


@contextmanager
def collecting(
    recipe: EnvRecipe, env: EnvBase, policy: PolicyBase, seed: int, ray: str | None
) -> Iterator[Batches]:
    """Start collecting. `env` is this process's own; workers build theirs from `recipe`."""
    steps = recipe.options.steps
    common = {"exploration_type": ExplorationType.RANDOM, "trust_policy": True}
    if ray is not None or recipe.options.workers:
        with in_workers(recipe, policy, seed, ray, common) as collect:
            yield Batches(lambda: collect().reshape(-1, steps))
        return
    common |= {"frames_per_batch": steps * env.batch_size.numel(), **collector_options()}
    collector = Collector(env, policy, use_buffers=False, **common)
    batches = iter(collector)
    yield Batches(lambda: next(batches).reshape(-1, steps), collector.reset)
