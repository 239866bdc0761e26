"""Where a run's batches come from: this process, worker processes, or Ray."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from tensordict import TensorDictBase
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, ExplorationType

from torchspecs._compat.torchrl import collector_options
from torchspecs.policies.base import PolicyBase
from torchspecs.training.recipe import EnvRecipe
from torchspecs.training.workers import in_workers


class Batches(Protocol):
    """A source of `[envs, time]` batches, each collected with the policy's current weights."""

    def collect(self) -> TensorDictBase: ...

    def restart(self) -> None:
        """Begin new episodes, after something else has used the env."""


class _InProcess:
    def __init__(self, env: EnvBase, policy: PolicyBase, steps: int) -> None:
        self._steps = steps
        self._collector = Collector(
            env,
            policy,
            frames_per_batch=steps * env.batch_size.numel(),
            exploration_type=ExplorationType.RANDOM,
            trust_policy=True,
            use_buffers=False,
            **collector_options(),
        )
        self._batches = iter(self._collector)

    def collect(self) -> TensorDictBase:
        return next(self._batches).reshape(-1, self._steps)

    def restart(self) -> None:
        self._collector.reset()


@contextmanager
def collecting(
    recipe: EnvRecipe, env: EnvBase, policy: PolicyBase, seed: int, ray: str | None
) -> Iterator[Batches]:
    """Start collecting. `env` is this process's own; workers build theirs from `recipe`."""
    if ray is None and not recipe.options.workers:
        yield _InProcess(env, policy, recipe.options.steps)
        return
    with in_workers(recipe, policy, seed, ray) as workers:
        yield workers
