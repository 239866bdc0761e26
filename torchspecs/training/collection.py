"""Where a run's batches come from: this process, worker processes, or Ray."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from tensordict import TensorDictBase
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from torchspecs.envs.collect import collect
from torchspecs.envs.registry import simulation_of
from torchspecs.errors import SetupError
from torchspecs.evaluation.figures import Mailbox, RunFigures
from torchspecs.games.opponents.sparring import Corner, Sparring
from torchspecs.missions.env import evaluating_with_present_weights, numbering_of
from torchspecs.policy.base import PolicyBase, actors_of
from torchspecs.spec.tensordicts import as_tensordict
from torchspecs.torchrl.envs.engine import env_of
from torchspecs.torchrl.policies.base import act_of
from torchspecs.training.curriculum import Curriculum, SetWeights, set_weights
from torchspecs.training.env_config import EnvConfig
from torchspecs.training.workers import in_workers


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
    recipe: EnvConfig,
    env: EnvBase,
    policy: PolicyBase,
    sparring: Sparring,
    seed: int,
    ray: str | None,
    curriculum: Curriculum,
    *,
    shares_env: bool,
) -> Iterator[Batches]:
    """Start collecting. `env` is this process's own; workers build theirs from `recipe`.

    With `shares_env`, the evaluations play in `env` too.
    """
    steps, groups = recipe.options.steps, [actor.group for actor in actors_of(policy)]
    if ray is not None or recipe.options.workers:
        with in_workers(recipe, policy, sparring, seed, ray, curriculum) as started:
            receive, take, weigh = started
            yield Batches(lambda: receive().reshape(-1, steps), RunFigures(groups, take), weigh)
        return
    mailbox, corner = Mailbox(), Corner(sparring.rival)
    with ExitStack() as stack:
        keeps_weights = stack.enter_context(evaluating_with_present_weights(env))

        def set_mission_weights(weights: Any) -> None:
            if shares_env and numbering_of(env) and not keeps_weights:
                raise SetupError(
                    "new mission weights would steer the evaluations too, since they play in the"
                    " same workers. Pass a second env as `eval_env`, or call ts.with_missions on"
                    " the whole batch."
                )
            curriculum.weights = set_weights(env, weights)

        if curriculum.weights is not None:
            set_mission_weights(curriculum.weights)
        stack.enter_context(simulation_of(env).reading_infos(mailbox.put))
        stepped = env_of(corner.around(env))
        state = stepped.reset()

        def next_batch() -> TensorDictBase:
            nonlocal state
            if sparring.pool:
                corner.load(sparring.pool.draw())
            with set_exploration_type(ExplorationType.RANDOM):
                batch, state = collect(stepped, act_of(policy), steps, state)
            return as_tensordict(batch)  # TRANSITION

        def restart() -> None:
            nonlocal state
            state = stepped.reset()

        yield Batches(next_batch, RunFigures(groups, mailbox.take), set_mission_weights, restart)
