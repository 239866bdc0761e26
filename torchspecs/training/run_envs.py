"""The envs that a run holds in its own process."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from torchrl.envs import EnvBase

from torchspecs.errors import RunError, SetupError
from torchspecs.missions.env import mission_names, require_one_numbering
from torchspecs.storage.fit import Trained, require_limits, require_tensors
from torchspecs.tasks.registry import as_task
from torchspecs.tasks.task import StepFigures
from torchspecs.torchrl.spec import spec_of
from torchspecs.training.env_config import EnvConfig
from torchspecs.training.options import Options


class RunEnvs(NamedTuple):
    """The two may be one env.

    Attributes:
        training: With workers, it is only for its specs.
        figures: Those of the evaluated task.
        own_batch: The size of the batch that a factory builds, if it is not the one asked for.
    """

    training: EnvBase
    evaluation: EnvBase
    figures: StepFigures | None
    own_batch: int | None


def open_envs(
    stack: ExitStack,
    config: EnvConfig,
    eval_env: object,
    seeds: list[int],
    envs_like: Callable[[EnvBase], int],
    *,
    in_workers: bool,
) -> RunEnvs:
    """Build the envs. `stack` closes those of a task; the caller's own stay open.

    `seeds` are those of the evaluation env and the training one. `envs_like(env)` gives the number
    of training envs for a task with this env's specs.
    """
    options = config.options
    evaluation_seed, training_seed = seeds
    builds_here = config.task is not None and not in_workers
    own_batch = None

    def build(how: EnvConfig, num_envs: int, seed: int) -> EnvBase:
        nonlocal own_batch
        env = how.build(num_envs, seed)
        if how.source is config.source and env.batch_size.numel() != num_envs:
            own_batch = env.batch_size.numel()
        if how.task:
            stack.callback(env.close, raise_if_closed=False)
        require_one_numbering(env)
        return env

    if eval_env is None:
        evaluated = config
        evaluation = build(config, _evaluation_envs(options), evaluation_seed)
        training = evaluation
        if builds_here:
            training = build(config.after(evaluation), envs_like(evaluation), training_seed)
    else:
        source = as_task(eval_env)[1] or eval_env
        training = build(config, 1 if in_workers else options.num_envs, training_seed)
        wanted = envs_like(training)
        if builds_here and not own_batch and wanted != options.num_envs:
            training.close(raise_if_closed=False)
            training = build(config.after(training), wanted, training_seed)
        evaluated = replace(
            config,
            source=source,
            options=options.replace(env_kwargs={}),
            trained_names=mission_names(training),
            keeps_own_missions=True,
        )
        evaluation = build(evaluated, _evaluation_envs(options), evaluation_seed)
        _require_alike(training, evaluation)
    figures = evaluated.task.figures if evaluated.task else None
    return RunEnvs(training, evaluation, figures, own_batch)


def _require_alike(training: EnvBase, evaluation: EnvBase) -> None:
    """Raise unless a policy for the one can play in the other, under the same limits."""
    trained = Trained(spec_of(training))
    spec = spec_of(evaluation)
    try:
        require_tensors(trained, spec)
    except RunError as error:
        raise SetupError(
            f"cannot evaluate on `eval_env`: {error} A CandidateNet can be evaluated on more"
            " rows after training, with ts.load(run, env=env)."
        ) from error
    try:
        require_limits(trained, spec)
    except RunError as error:
        raise SetupError(f"cannot evaluate on `eval_env`: {error}") from error


def _evaluation_envs(options: Options) -> int:
    """Fewer where a target is checked often: a poor policy plays each episode to its limit."""
    wanted = options.num_envs if options.target_return is None else max(options.num_envs // 4, 16)
    return min(wanted, options.num_envs, options.most_eval_episodes)
