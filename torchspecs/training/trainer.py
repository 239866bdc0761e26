"""`train`: sets up a run from its arguments, and starts the loop."""

import inspect
import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from rich.filesize import decimal
from torchrl.envs import EnvBase

from torchspecs._compat.python import warn_caller
from torchspecs._memory import require_memory
from torchspecs.algorithms.registry import ALGORITHMS
from torchspecs.algorithms.replay.buffer import stored_sizes
from torchspecs.envs.global_state import global_state_kept
from torchspecs.envs.preprocessing import refuse_running_statistics
from torchspecs.errors import RunError, SetupError
from torchspecs.evaluation.policy_env import keep_rules, remember_env_options, remembered
from torchspecs.games.opponents.names import is_text
from torchspecs.games.opponents.sparring import Sparring, refuse_own_folder
from torchspecs.masks.discovery.request import MaskPlace
from torchspecs.masks.rules import Rules, rules_by_group
from torchspecs.policy.base import PolicyBase, actors_of
from torchspecs.policy.group_net import Nets
from torchspecs.spec.groups import groups_of
from torchspecs.spec.records import as_record
from torchspecs.storage.code_records import factory_arguments, record_code
from torchspecs.storage.finished import why_finished
from torchspecs.storage.fit import check_fit, require_normalizing_layers, turns_off_task_rule
from torchspecs.storage.folder import RunFolder
from torchspecs.storage.loading import has_one_agent, require_code
from torchspecs.storage.lost_limits import record_hooks
from torchspecs.storage.saving import Saver
from torchspecs.storage.stored_code import taken_from_run, trust_given_options
from torchspecs.tasks.registry import as_task
from torchspecs.torchrl.masking.action_spec import mask_info
from torchspecs.training import advice
from torchspecs.training.choosing import (
    Choice,
    naming_other_layers,
    refuse_change,
    refuse_task_options,
    resumed_with,
)
from torchspecs.training.collection import collecting
from torchspecs.training.designs import (
    choose_designs,
    common_kind,
    describe,
    design_records,
    stored_designs,
)
from torchspecs.training.env_config import EnvConfig
from torchspecs.training.generators import generators_kept, seed_generators
from torchspecs.training.loop import Now, Training
from torchspecs.training.models import (
    add_critics,
    build_policy,
    joint_mask_overhead,
    nets_in_eval_mode,
    refuse_unfitted_batch_norm,
)
from torchspecs.training.options import Options
from torchspecs.training.progress import reporting
from torchspecs.training.result import OF_THE_EVALUATION, TrainResult as TrainResult
from torchspecs.training.run_envs import open_envs
from torchspecs.training.schedule import Evaluations
from torchspecs.training.stored_inputs import inputs_for_run, state_use
from torchspecs.training.warm_start import WarmStart

# Its steps one by one, and the tensors that they are stacked into.
_COPIES_OF_A_BATCH = 2


def train(
    task_or_env: Any,
    *,
    algorithm: str | None = None,
    network: str | None = None,
    seed: int | None = None,
    frames: int | None = None,
    target_return: float | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    init: Any = None,
    opponent: Any = None,
    net: Nets = None,
    critic: Nets = None,
    normalize: bool | None = None,
    callback: Callable[[Now], Any] | None = None,
    eval_env: Any = None,
    eval_every: int | None = None,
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
    """Train a masked policy, and save it in a run folder.

    An option that is left out takes the resumed run's value, then the task's, then the default.

    Args:
        task_or_env: A task id, a factory, "module:function", or anything that `with_mask` takes.
            An env is used as it is, for evaluation too, and stays open.
        algorithm: "ppo" (the default), "dqn", "iql", "vdn", "qmix" or "sac".
        network: "mlp", "grid" (a `GridNet`), "candidates" (a `CandidateNet`), or "auto" (the
            default), which chooses from the env's specs.
        seed: Seeds the envs, the weights and the sampling. Default 0.
        frames: Stop after this many env steps, rounded up to whole batches.
        target_return: Stop once the greedy policy averages this over `eval_episodes` episodes.
        out: The run folder. By default a new one under `runs/`.
        resume: Continue the run in `out`.
        overwrite: Replace the run in `out`.
        init: A run folder or a policy whose weights to start from. A resumed run ignores it.
        opponent: In a game, who plays the other seats: "self" (the default), "pool", "random",
            "minimax", "mcts", a run folder, a policy, or a function from an observation and a mask
            to an action.
        net: As for `MaskedPolicy`.
        critic: Your own critic, or `{group: critic}`. It gets the inputs that a `net` would.
        normalize: Standardise the observations. By default on for our networks and off for yours.
        callback: Called after each batch with `now`, which has `frames`, `figures`, `policy`,
            `stop()` and `set_mission_weights(weights)`.
        eval_env: A task, factory or env to evaluate on, in place of the training one.
        eval_every: Frames between evaluations. By default they take a small share of the run.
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
        **options: The algorithm's settings, such as `lr` and `hidden`, and the env's, such as
            `num_envs` and `env_kwargs`: see the manual.
    """
    if resume and (overwrite or out is None):
        raise SetupError("to resume, name the run's folder with `out`, and leave `overwrite` out.")
    if not isinstance(out, str | os.PathLike | None):
        raise SetupError(f'out is {out!r:.60}; expected the name of a folder, such as "runs/mine".')
    _check_callback(callback)
    if net is not None and str(network or "auto").strip().lower() != "auto":
        raise SetupError("`network` picks one of our networks, and `net` replaces it. Give one.")
    function = mask if callable(mask) else None
    given = {"algorithm": algorithm, "seed": seed, "frames": frames, **options}
    given |= {"target_return": target_return, "normalize": normalize, "eval_every": eval_every}
    given |= {"network": network, "threads": threads, "mask": None if function else mask}
    given |= {"mask_form": mask_form, "idle_branches": idle_branches}
    own_opponent = None if is_text(opponent) else opponent
    given |= {"opponent": opponent if own_opponent is None else "self"}
    task_id, task = as_task(task_or_env)
    title = task_id or "env"

    with ExitStack() as stack:
        # A resumed run still needs the net inside a policy.
        unused = init is None or (resume and not isinstance(init, PolicyBase))
        start = None if unused else WarmStart.of(init, net, mask_hook)
        net = start.net if start else net
        code = {"net": net, "critic": critic, "mask_hook": mask_hook, "rule": rule}
        code |= {"mask": function}
        own_env = None if task_id else task_or_env
        code_record = record_code({**code, "env": own_env, "opponent": own_opponent})
        folder = RunFolder.unused(title) if out is None else RunFolder(RunFolder(out).path)
        stack.enter_context(folder.claimed())
        stored = folder.read() if resume else {}
        if not (resume or overwrite):
            folder.refuse_to_overwrite()
        earlier = stored.get("options") or (start.options if start else {})
        choice = Choice(resumed_with(given, earlier) if stored else given, earlier, task)
        chosen = choice.options
        if stored:
            require_code(stored, **code, opponent=opponent)
            refuse_change("task", stored["task"], task_id)
            refuse_change("algorithm", stored["options"]["algorithm"], chosen.algorithm)
            eval_env = _same_eval_env(stored, eval_env)
        elif start:
            start.require_algorithm(chosen.algorithm)
        refuse_own_folder(chosen.opponent, folder)
        if task is None:
            refuse_task_options({**options, "ray": ray})
        advice.warn_of_unread_options(chosen.algorithm, given)
        seeds = _isolate(stack, chosen, stored["progress"]["frames"] if stored else 0)

        initial = start.content if start else {}
        trained = (stored or initial).get("specs", {}).get("missions", {})
        recipe = EnvConfig(
            task or task_or_env,
            chosen,
            rule,
            function,
            quiet=mask_hook is not None,
            one_agent=bool(stored) and has_one_agent(stored),
            trained_names=trained,
            from_run=taken_from_run(earlier, given) if stored else frozenset(),
            reads_state=state_use(chosen, stored, initial, own_critic=critic is not None),
        )
        stack.enter_context(global_state_kept(task_or_env))
        stack.enter_context(global_state_kept(eval_env))
        in_workers = bool(chosen.workers) or ray is not None
        other = None if eval_env is task_or_env or eval_env == (task_id or ()) else eval_env
        before = stored_designs(stored) if stored else start.designs if start else None
        designs_for = partial(choose_designs, options=chosen, net=net, earlier=before)

        def envs_like(env: EnvBase) -> int:
            return choice.for_network(common_kind(designs_for(env))).num_envs

        envs = open_envs(stack, recipe, other, seeds[1:3], envs_like, in_workers=in_workers)
        env = envs.training
        refuse_running_statistics(env)
        refuse_running_statistics(envs.evaluation)
        designs = designs_for(env)
        count = envs_like(env) if task else env.batch_size.numel()
        if task and envs.own_batch is not None:
            count = _count_of_own_batches(envs.own_batch, chosen, given.get("num_envs"))
        chosen = choice.for_envs(common_kind(designs), count)
        if task:
            chosen = chosen.replace(num_envs=count)
        recipe = replace(recipe.after(env), options=chosen)

        inputs = inputs_for_run(env, chosen, stored, initial)
        policy = build_policy(inputs, chosen, net, mask_hook, designs)
        add_critics(inputs, policy, chosen, critic)
        _require_room_for_a_batch(policy, chosen, count)
        if start and not stored:
            with naming_other_layers(earlier, chosen):
                start.load_into(policy, env, mask_hook, chosen)
        advice.warn_of_an_unread_state(env, chosen)
        learner = ALGORITHMS[chosen.algorithm](env, policy, chosen)
        said = describe(designs) if net is None else ""
        for line in filter(None, (*said.splitlines(), learner.summary)):
            _say(line, progress)

        sparring = Sparring.of(chosen.opponent, own_opponent, policy, env)
        if sparring.rival:
            learner.play_one_seat()
        code |= {"opponent": own_opponent}
        needs = [name for name, value in code.items() if value is not None]
        needs += ["dependent"] if any(mask_info(env).dependent.values()) else []
        remember_env_options(policy, chosen, task_id, mask_info(env).source_text, needs)
        remembered(policy)["from_run"] = sorted(recipe.from_run)
        trust_given_options(chosen, recipe.from_run)
        # The stored options have passed, and a worker on another machine has another list.
        recipe = replace(recipe, from_run=frozenset())
        keep_rules(policy, rule, function)
        header: dict[str, Any] = {"task": task_id, "needs": needs, "options": chosen.record()}
        header |= {"specs": as_record(inputs), "networks": design_records(designs)}
        header |= {"eval_env": other if isinstance(other, str) else other is not None}
        header |= {"init": stored.get("init") if stored else start and start.origin}
        header["hooks"] = record_hooks(rules_by_group(mask_hook, groups_of(env)))
        header["code"] = code_record
        header["factory_arguments"] = factory_arguments(task_or_env)
        saver = Saver(folder, header, learner, sparring.pool)
        if stored:
            is_off = turns_off_task_rule(earlier, chosen)
            check_fit(stored, env, mask_hook, without_task_rule=is_off)
            require_normalizing_layers(stored, env)
            with naming_other_layers(earlier, chosen):
                saver.restore(stored)
        refuse_unfitted_batch_norm(policy)  # A resumed run's statistics came with its weights.
        stack.enter_context(nets_in_eval_mode(policy))
        done = saver.progress
        judge = sparring.judge(envs.evaluation)
        evaluations = Evaluations(envs.evaluation, policy, chosen, done, envs.figures, judge)
        if stored and (reason := why_finished(stored, header, done.history)):
            is_as_stored = (
                Options.of(earlier, {"device": chosen.device}).record() == chosen.record()
            )
            if is_as_stored and done.frames >= chosen.frames:
                _say(reason, progress)
            else:
                warn_caller(reason)
            saver.catch_up(stored)
            evaluation = evaluations.last()
        else:
            shares_env = envs.evaluation is env and not task
            sources = recipe, env, policy, sparring, seeds[3], ray, saver.curriculum
            batches = stack.enter_context(collecting(*sources, shares_env=shares_env))
            logs = folder.path if tensorboard else None
            with reporting(title, chosen.frames, bar=progress, tensorboard=logs) as report:
                parts = env, learner, batches, evaluations, saver, report, callback
                evaluation = Training(*parts, shares_env=shares_env).run(title)
            if evaluations.meets_the_target(evaluation):
                saver.met_target = True
                saver.save()

    totals = {name: getattr(done, name) for name in ("frames", "seconds", "illegal_actions")}
    scores = {name: getattr(evaluation, name) for name in OF_THE_EVALUATION}
    return TrainResult(policy, out=folder.path, network=said, **totals, **scores)


def _check_callback(callback: object) -> None:
    if callback is None:
        return
    expected = "one function of one argument, which has `frames`, `figures`, `policy` and `stop()`"
    if not callable(callback):
        raise SetupError(f"callback is a {type(callback).__name__}; expected {expected}.")
    try:
        signature = inspect.signature(callback)
    except (TypeError, ValueError):  # A compiled function may have none.
        return
    try:
        signature.bind(None)
    except TypeError:
        raise SetupError(
            f"callback takes {signature}; expected {expected}. Write `def callback(now): ...`."
        ) from None


def _say(line: str, progress: bool) -> None:
    logging.getLogger("torchspecs").info(line)
    if progress:
        print(line, file=sys.stderr)


def _count_of_own_batches(size: int, options: Options, asked: int | None) -> int:
    """The number of training envs, where the factory builds `size` whatever it is asked for."""
    count = size * (options.workers or 1)
    if asked not in (None, count):
        raise SetupError(
            f"the factory builds a batch of {size} envs, which makes {count} and not {asked}. Leave"
            " `num_envs` out, or give the factory a `num_envs` parameter."
        )
    return count


def _require_room_for_a_batch(policy: PolicyBase, options: Options, count: int) -> None:
    each = sum(stored_sizes(actors_of(policy)).values()) + joint_mask_overhead(policy)
    what = f"a batch of {count:,} envs x {options.steps:,} steps, at {decimal(each)} a frame,"
    size = _COPIES_OF_A_BATCH * count * options.steps * each
    require_memory(size, f"collecting {what}", "Lower `steps` or `num_envs`.", options.device)


def _isolate(stack: ExitStack, options: Options, frames: int) -> list[int]:
    """Give the run its own threads, mode and random state until `stack` closes; return seeds."""
    # A resumed run must not replay the episodes that it began with.
    seeds = (np.random.SeedSequence([options.seed, frames]).generate_state(4) // 2).tolist()
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(options.threads)
    stack.enter_context(torch.inference_mode(False))  # Which also turns gradients on.
    on_gpu = torch.device(options.device).type == "cuda"
    stack.enter_context(generators_kept())
    stack.enter_context(torch.random.fork_rng(devices=[options.device] if on_gpu else []))
    seed_generators(seeds[0])
    torch.manual_seed(seeds[0])  # On every kind of device.
    return seeds


def _same_eval_env(stored: dict[str, Any], given: Any) -> Any:
    """The `eval_env` of a resumed run. A run folder never chooses code to import."""
    had = stored.get("eval_env")
    if given is not None or not had:
        return given
    if isinstance(had, str) and ":" not in had:
        return had
    raise RunError(
        "this run was evaluated on an `eval_env` of your own, which a run folder cannot hold. Pass"
        " it again, as `eval_env=` or --eval-env. To evaluate on the training env from here on,"
        " pass that as `eval_env` too."
    )
