"""Where a run's batches come from: a worker in this process, or several elsewhere."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from torchrl.envs import EnvBase

from torchspecs.errors import SetupError
from torchspecs.games.opponents.config import OpponentConfig
from torchspecs.games.opponents.pool import Pool
from torchspecs.missions.env import evaluating_with_present_weights, numbering_of
from torchspecs.torchrl.policies.base import PolicyBase
from torchspecs.training.curriculum import Curriculum, MissionWeights
from torchspecs.training.env_config import EnvConfig
from torchspecs.training.remote import RemoteWorkers, remote_workers
from torchspecs.training.worker import Collected, Worker


@dataclass(frozen=True)
class Collection:
    """The learner's side of the workers.

    Attributes:
        weights_reach_evaluations: Whether new mission weights would steer the evaluations too.
    """

    workers: Worker | RemoteWorkers
    pool: Pool | None
    curriculum: Curriculum
    weights_reach_evaluations: bool

    def collect(self) -> Collected:
        """The next batch, from the policy's current weights."""
        return self.workers.collect(self.pool.draw() if self.pool else None)

    def restart(self) -> None:
        """Begin new episodes, after something else has used the env."""
        self.workers.restart()

    def set_mission_weights(self, weights: MissionWeights | None) -> None:
        """Steer the training envs' next episodes."""
        if self.weights_reach_evaluations:
            raise SetupError(
                "new mission weights would steer the evaluations too, since they play in the"
                " same workers. Pass a second env as `eval_env`, or call ts.with_missions on"
                " the whole batch."
            )
        self.curriculum.weights = self.workers.set_mission_weights(weights)


@contextmanager
def collecting(
    env_config: EnvConfig,
    env: EnvBase,
    policy: PolicyBase,
    *,
    opponent: OpponentConfig | None = None,
    curriculum: Curriculum | None = None,
    seed: int = 0,
    ray: str | None = None,
    shares_env: bool = False,
) -> Iterator[Collection]:
    """Start collecting. `env` is this process's own; workers build theirs from `env_config`.

    With `shares_env`, the evaluations play in `env` too.
    """
    options = env_config.options
    curriculum = curriculum or Curriculum()
    with ExitStack() as stack:
        workers: Worker | RemoteWorkers
        if options.workers or ray is not None:
            workers = stack.enter_context(remote_workers(env_config, policy, opponent, seed, ray))
            reach_evaluations = False
        else:
            keeps_weights = stack.enter_context(evaluating_with_present_weights(env))
            reach_evaluations = shares_env and not keeps_weights and numbering_of(env) is not None
            workers = stack.enter_context(closing(Worker(env, policy, opponent, options.steps)))
        pool = opponent.pool if opponent else None
        collection = Collection(workers, pool, curriculum, reach_evaluations)
        if curriculum.weights is not None:
            collection.set_mission_weights(curriculum.weights)
        collection.restart()
        yield collection
