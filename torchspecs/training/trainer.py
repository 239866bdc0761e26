"""`train`: sets up a run from its arguments, and starts the loop."""

import os
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchspecs.actions.rules import Rules
from torchspecs.envs.masks.request import MaskPlace
from torchspecs.errors import RunError, SetupError
from torchspecs.masking.action_spec import mask_info
from torchspecs.policies.base import PolicyBase
from torchspecs.policies.group_net import Nets
from torchspecs.tasks.registry import find_task
from torchspecs.training.algorithms.registry import ALGORITHMS
from torchspecs.training.collection import collecting
from torchspecs.training.loop import Training
from torchspecs.training.options import Options
from torchspecs.training.progress import reporting
from torchspecs.training.recipe import EnvRecipe, build_policy
from torchspecs.training.runs.folder import RunFolder
from torchspecs.training.runs.loading import check_fit, has_one_agent, require_code
from torchspecs.training.runs.spec_records import record_specs


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns.

    Attributes:
        policy: The trained policy.
        frames: Env steps trained on, those before a resume included.
        seconds: Time spent collecting and learning, not starting up or evaluating.
        mean_return: The greedy policy's return, averaged over agents and episodes.
        illegal_actions: Actions, in training and evaluation, that their mask forbade.
        figures: The task's own figures from that evaluation, such as a win rate.
        out: The run folder.
        episodes: The number of episodes in that evaluation.
        mask_source: Where the mask came from. With None nothing masked, so no action could count
            as illegal.
    """

    policy: PolicyBase
    frames: int
    seconds: float
    mean_return: float
    illegal_actions: int
    figures: dict[str, float]
    out: Path
    episodes: int = 0
    mask_source: str | None = None


def train(
    task_or_env: Any,
    *,
    seed: int | None = None,
    frames: int | None = None,
    target_return: float | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    net: Nets = None,
    mask_hook: Rules = None,
    rule: Rules = None,
    mask: MaskPlace = None,
    mask_form: str | None = None,
    idle_branches: bool | None = None,
    ray: str | None = None,
    threads: int | None = None,
    progress: bool = False,
    tensorboard: bool = False,
    **options: Any,
) -> TrainResult:
    """Train a `MaskedPolicy` with PPO. The agents of a group share their parameters.

    An option that is left out takes the resumed run's value, then the task's, then the default.

    Args:
        task_or_env: A task id, or anything that `with_mask` takes. An env is used as it is, for
            evaluation too.
        seed: Seeds the envs, the weights and the sampling. Default 0.
        frames: Stop after this many env steps, rounded up to whole batches.
        target_return: Stop once the greedy policy averages this over `eval_episodes` episodes.
        out: The run folder. By default a new one under `runs/`.
        resume: Continue the run in `out`.
        overwrite: Replace the run in `out`.
        net: As for `MaskedPolicy`.
        mask_hook: As for `MaskedPolicy`.
        rule: Narrows the env's mask.
        mask: As for `with_mask`.
        mask_form: As for `with_mask`.
        idle_branches: As for `with_mask`.
        ray: The address of a Ray cluster for the `workers` to run on.
        threads: torch's thread count during the run. Default 1: more pay only for large nets, and
            are several times slower when other programs use the cores.
        progress: Show a progress bar.
        tensorboard: Log to `out/tensorboard` too.
        **options: `num_envs`, `steps`, `minibatch`, `epochs`, `lr`, `anneal`, `gamma`, `lmbda`,
            `entropy`, `clip`, `hidden`, `central_critic`, `recurrent`, `eval_episodes`,
            `task_rule`, `env_kwargs`, `missions`, `mlp_keys`, `cnn_keys`, `frame_stack`,
            `grayscale`, `screen_size`, `workers`, `device` and `algorithm`: see the manual.
    """
    function = mask if callable(mask) else None
    code = {"net": net, "mask_hook": mask_hook, "rule": rule, "mask": function}
    task_id, task = find_task(task_or_env) if isinstance(task_or_env, str) else (None, None)
    stored = _stored_run(out, code, resume=resume, overwrite=overwrite)
    given = {"seed": seed, "frames": frames, "target_return": target_return, **options}
    given |= {"threads": threads, "mask": None if function else mask}
    given |= {"mask_form": mask_form, "idle_branches": idle_branches}
    chosen = Options.of(task.train_defaults if task else {}, stored.get("options", {}), given)
    if stored:
        _refuse_change("task", stored["task"], task_id)
        _refuse_change("algorithm", stored["options"]["algorithm"], chosen.algorithm)
    if task is None:
        _refuse_task_options({**options, "ray": ray})
    flags = mask_hook is not None, bool(stored) and has_one_agent(stored)
    recipe = EnvRecipe(task or task_or_env, chosen, rule, function, *flags)
    # A resumed run must not replay the episodes that it began with.
    entropy = [chosen.seed, stored["progress"]["frames"] if stored else 0]
    seeds = (np.random.SeedSequence(entropy).generate_state(4) // 2).tolist()
    title = task_id or "env"

    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(chosen.threads)
        stack.enter_context(torch.inference_mode(False))  # Which also turns gradients on.
        on_gpu = torch.device(chosen.device).type == "cuda"
        stack.enter_context(torch.random.fork_rng(devices=[chosen.device] if on_gpu else []))
        torch.manual_seed(seeds[0])
        env = eval_env = recipe.build(_evaluation_envs(chosen), seeds[1])
        recipe = replace(recipe, quiet=True)
        if task:
            stack.callback(eval_env.close, raise_if_closed=False)
        if task and not chosen.workers and ray is None:
            env = recipe.build(chosen.num_envs, seeds[2])
            stack.callback(env.close, raise_if_closed=False)
        policy = build_policy(env, chosen, net, mask_hook)
        folder = RunFolder.unused(title) if out is None else RunFolder(out)
        stack.enter_context(folder.created())
        needs = [name for name, value in code.items() if value is not None]
        needs += ["dependent"] if any(mask_info(env).dependent.values()) else []
        header = {"task": task_id, "needs": needs, "options": asdict(chosen)}
        header = {**header, "specs": record_specs(env)}
        learner = ALGORITHMS[chosen.algorithm](env, policy, chosen)
        training = Training(recipe, eval_env, learner, folder, header)
        if stored:
            check_fit(stored, env)
            training.restore(stored)
        batches = stack.enter_context(collecting(recipe, env, policy, seeds[3], ray))
        logs = folder.path if tensorboard else None
        with reporting(title, chosen.frames, bar=progress, tensorboard=logs) as report:
            evaluation = training.run(batches, report, title)

    done = training.progress
    scores = evaluation.mean_return, done.illegal_actions, evaluation.figures
    rest = folder.path, evaluation.episodes, evaluation.mask_source
    return TrainResult(policy, done.frames, done.seconds, *scores, *rest)


def _evaluation_envs(options: Options) -> int:
    """Fewer where a target is checked often: a poor policy plays each episode to its limit."""
    wanted = options.num_envs if options.target_return is None else max(options.num_envs // 4, 16)
    return min(wanted, options.num_envs, options.most_eval_episodes)


def _stored_run(out: Any, code: dict[str, Any], *, resume: bool, overwrite: bool) -> dict[str, Any]:
    """The checkpoint to resume from, or nothing for a run that starts from scratch."""
    if resume and (overwrite or out is None):
        raise SetupError("to resume, name the run's folder with `out`, and leave `overwrite` out.")
    if not resume:
        if out is not None and not overwrite:
            RunFolder(out).refuse_to_overwrite()
        return {}
    stored = RunFolder(out).read()
    require_code(stored, **code)
    return stored


def _refuse_change(name: str, stored: str | None, asked: str | None) -> None:
    if None not in (stored, asked) and stored != asked:
        raise RunError(
            f"this run has the {name} {stored}, so it does not fit {asked}. Resume it with its own"
            f" {name}, or choose another folder."
        )


def _refuse_task_options(options: dict[str, Any]) -> None:
    for name in ("num_envs", "env_kwargs", "task_rule", "workers", "ray"):
        if options.get(name) is not None:
            raise SetupError(
                f"`{name}` is for building envs, and `train` was given a built one. Register a"
                " factory with ts.register, and pass its id."
            )
