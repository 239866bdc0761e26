"""The envs that a run holds in its own process."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from torchrl.envs import EnvBase

from torchspecs.errors import RunError, SetupError
from torchspecs.missions.env import mission_names, require_one_numbering
from torchspecs.spec.records import as_record
from torchspecs.storage.fit import check_specs
from torchspecs.storage.lost_limits import check_limits
from torchspecs.tasks.registry import as_task
from torchspecs.tasks.task import StepFigures
from torchspecs.torchrl.spec import spec_of
from torchspecs.training.env_config import EnvConfig
from torchspecs.training.options import Options


class RunEnvs(NamedTuple):
    """With workers, `training` is only for its specs. `figures` are those of the evaluated task.

    `own_batch` is the size of the batch that a factory builds, if that is not the one asked for.
    """

    training: EnvBase
    evaluation: EnvBase
    figures: StepFigures | None
    own_batch: int | None


def open_envs(
    stack: ExitStack,
    recipe: EnvConfig,
    eval_env: Any,
    seeds: list[int],
    envs_like: Callable[[EnvBase], int],
    *,
    in_workers: bool,
) -> RunEnvs:
    """Build the envs. `stack` closes those of a task; the caller's own stay open.

    `envs_like(env)` gives the number of training envs for a task with this env's specs.
    """
    options, count = recipe.options, _evaluation_envs(recipe.options)

    own_batch = None

    def build(how: EnvConfig, num_envs: int, seed: int) -> EnvBase:
        nonlocal own_batch
        env = how.build(num_envs, seed)
        if how.source is recipe.source and env.batch_size.numel() != num_envs:
            own_batch = env.batch_size.numel()
        if how.task:
            stack.callback(env.close, raise_if_closed=False)
        require_one_numbering(env)
        return env

    if eval_env is None:
        scored = recipe
        training = evaluation = build(recipe, count, seeds[0])
        if recipe.task and not in_workers:
            training = build(recipe.after(evaluation), envs_like(evaluation), seeds[1])
    else:
        source = as_task(eval_env)[1] or eval_env
        training = build(recipe, 1 if in_workers else options.num_envs, seeds[1])
        wanted = envs_like(training)
        if recipe.task and not in_workers and not own_batch and wanted != options.num_envs:
            training.close(raise_if_closed=False)
            training = build(recipe.after(training), wanted, seeds[1])
        scored = replace(recipe, source=source, options=options.replace(env_kwargs={}))
        scored = replace(scored, trained_names=mission_names(training), keeps_own_missions=True)
        evaluation = build(scored, count, seeds[0])
        try:
            content: dict[str, Any] = {
                "task": None,
                "needs": [],
                "networks": {},
                "specs": as_record(spec_of(training)),
            }
            check_specs(content, evaluation, rows_may_differ=False)
        except RunError as error:
            raise SetupError(
                f"cannot evaluate on `eval_env`: {error} A CandidateNet can be evaluated on more"
                " rows after training, with ts.load(run, env=env)."
            ) from error
        try:
            check_limits(content, evaluation, {})
        except RunError as error:
            raise SetupError(f"cannot evaluate on `eval_env`: {error}") from error
    return RunEnvs(training, evaluation, scored.task.figures if scored.task else None, own_batch)


def _evaluation_envs(options: Options) -> int:
    """Fewer where a target is checked often: a poor policy plays each episode to its limit."""
    wanted = options.num_envs if options.target_return is None else max(options.num_envs // 4, 16)
    return min(wanted, options.num_envs, options.most_eval_episodes)
