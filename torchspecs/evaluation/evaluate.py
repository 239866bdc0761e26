"""`evaluate`: sets an env up for a policy, and plays it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torchrl.envs import EnvBase

from torchspecs._arguments import checked_seed, unfitting_signature, whole_number
from torchspecs._devices import device_of
from torchspecs.errors import SetupError
from torchspecs.evaluation.animation import save_gif
from torchspecs.evaluation.evaluator import Evaluator
from torchspecs.evaluation.policy_env import check_policy_fits, env_config_for, with_kept_rules
from torchspecs.evaluation.scores import Evaluation
from torchspecs.games.opponents.config import resolve_opponent
from torchspecs.networks.modes import eval_mode
from torchspecs.tasks.registry import as_task
from torchspecs.torchrl.policies.base import Policy, PolicyBase
from torchspecs.training.env_config import EnvConfig
from torchspecs.training.generators import generators_kept, seed_generators


def evaluate(
    policy: Policy,
    task_or_env: object,
    *,
    episodes: int = 100,
    seed: int | None = None,
    greedy: bool = True,
    opponent: object = None,
    simulations: int | None = None,
    gif: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Play a policy for some episodes; in a game, from each seat in turn against an opponent.

    For a policy from `train` or `load`, the env gets the mask options, missions, selected
    observations and memory that it was trained with; from `train`, its rule too.

    Args:
        policy: One of ours, or any function or module that writes actions into a tensordict.
        task_or_env: A task id, a factory, "module:function", or anything that `with_mask` takes.
            An env is reset and played, and stays open.
        episodes: How many to play.
        seed: Seeds the env and every random choice. Your own random state is left alone.
        greedy: False samples the actions, those of an opposing policy too.
        opponent: "random" (the default), "minimax", "mcts", "pool", "self", a run folder, a
            policy, or a function from an observation and a mask to an action.
        simulations: The policy guides a tree search of this size before each move.
        gif: A file in which to save one more episode as an animation.

    Returns:
        An object with `mean_return`, `standard_error`, `illegal_actions`, `win_rate`, `figures`,
        `outcomes`, `by_seat`, `by_group`, `by_mission`, `episodes`, `mask_source`, `cut_episodes`
        and `nonfinite_episodes`.

    Raises:
        SetupError: The env does not fit the policy, or lacks a mask or a rule that its own had.
    """
    episodes = whole_number("episodes", episodes, 1, 1_000_000)
    seed = None if seed is None else checked_seed(seed)
    _check_arguments(policy, greedy, gif)
    with _isolated(policy), ExitStack() as stack:
        seed_generators(seed)
        task_id, task = as_task(task_or_env)
        env_config = env_config_for(policy, task_id, task or task_or_env, str(device_of(policy)))
        env_config = with_kept_rules(policy, env_config)
        env = _opened(stack, env_config, min(episodes, env_config.options.num_envs), seed)
        if isinstance(policy, PolicyBase):
            check_policy_fits(policy, env)
        evaluator_in = partial(
            Evaluator,
            policy=policy,
            opponent=resolve_opponent(opponent, policy, env),
            simulations=simulations,
            greedy=greedy,
            trained_names=env_config.trained_names,
        )
        evaluator = evaluator_in(env, figures=task.figures if task else None)
        if gif is not None:  # First, so that an env that cannot render is found out at once.
            shown = _opened(stack, env_config, 1, seed, **task.render_kwargs) if task else env
            save_gif(evaluator_in(shown), gif)
        return evaluator.evaluate(episodes, seed)


def _check_arguments(policy: object, greedy: object, gif: object) -> None:
    if isinstance(policy, EnvBase) or not callable(policy):
        fix = "The policy comes first, and the env second."
        if isinstance(policy, str | os.PathLike):
            fix = f"For a run folder, pass ts.load(folder). {fix}"
        elif hasattr(policy, "policy"):
            fix = "For what `train` returned, pass `result.policy`."
        raise SetupError(
            f"the policy is a {type(policy).__name__}; expected a module or a function that writes"
            f" actions into a tensordict. {fix}"
        )
    if unfitting_signature(policy, 1) is not None:
        raise SetupError(
            "the policy is called with one argument, the env's tensordict, and writes the actions"
            ' into it, as in `lambda td: td.set("action", rule(td["observation"],'
            ' td["action_mask"]))`.'
        )
    if not isinstance(greedy, bool | np.bool_):
        raise SetupError(f"greedy is {greedy!r:.60}; expected True or False.")
    names_a_file = isinstance(gif, str | os.PathLike) and bool(os.path.basename(gif))
    if gif is not None and not names_a_file:
        raise SetupError(f'gif is {gif!r:.60}; expected a file name, such as "episode.gif".')


@contextmanager
def _isolated(policy: Policy) -> Iterator[None]:
    """One thread, and the policy in eval mode. Afterwards all is as it was, random states too."""
    with ExitStack() as stack:
        stack.enter_context(generators_kept())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        # The env outlives this call, and must not be left holding inference tensors.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(eval_mode(policy))
        yield


def _opened(
    stack: ExitStack, env_config: EnvConfig, num_envs: int, seed: int | None, **kwargs: object
) -> EnvBase:
    """An env from `env_config`, which `stack` closes unless it is the caller's."""
    env = env_config.with_own_numbers(num_envs, seed, **kwargs)
    if env_config.task:
        stack.callback(env.close, raise_if_closed=False)
    return env
