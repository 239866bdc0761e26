"""Replays a stored run: for figures, an animation or a plot."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from torchspecs.diagnostics.mask_plot import plot_masks
from torchspecs.evaluation.animation import save_gif
from torchspecs.evaluation.play import Evaluation, evaluate
from torchspecs.games.contest import Contest
from torchspecs.games.opponents.choice import Rival
from torchspecs.missions.env import mission_names
from torchspecs.missions.numbering import is_same
from torchspecs.missions.renumbering import with_trained_numbers
from torchspecs.policy.base import PolicyBase
from torchspecs.storage.fit import check_fit, turns_off_task_rule
from torchspecs.storage.folder import RunFolder
from torchspecs.storage.loading import load, open_policy, recipe_of, require_code
from torchspecs.torchrl.policies.base import Policy


class Playback:
    """A run with its own task, or with `task`; `changes` replace options such as `missions`.

    Of `env_kwargs` they replace only those that they name. The keywords are those of `evaluate`.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        task: str | None,
        *,
        opponent: str | None = None,
        simulations: int | None = None,
        greedy: bool = True,
        **changes: Any,
    ) -> None:
        self._style = opponent, simulations, greedy
        content = RunFolder(run).read()
        require_code(content, net=None, mask_hook=None)
        self._run, self._content = run, content
        self._recipe = recipe_of(content, task, None, None, changes)

    @contextmanager
    def playing(
        self, num_envs: int, seed: int, **kwargs: Any
    ) -> Iterator[tuple[EnvBase, Policy, Contest]]:
        """An env, the run's policy as it has to be called there, and how it is to play."""
        env = self._recipe.with_own_numbers(num_envs, seed, **kwargs)
        try:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed)
                policy, player = self._policy(env)
                opponent, simulations, greedy = self._style
                rival = None if opponent is None else Rival.of(opponent, policy, env)
                yield env, player, Contest(policy, rival, simulations, greedy)
        finally:
            env.close(raise_if_closed=False)

    def _policy(self, env: EnvBase) -> tuple[PolicyBase, Policy]:
        is_off = turns_off_task_rule(self._content["options"], self._recipe.options)
        if is_same(mission_names(env), trained := self._recipe.trained_names):
            policy = open_policy(RunFolder(self._run), env, without_task_rule=is_off)
            return policy, policy
        check_fit(self._content, env, without_task_rule=is_off)
        policy = load(self._run)
        return policy, with_trained_numbers(policy, env, trained)

    def evaluate(self, episodes: int, seed: int) -> Evaluation:
        """The policy's figures."""
        task, count = self._recipe.task, min(episodes, self._recipe.options.num_envs)
        with self.playing(count, seed) as (env, player, contest):
            return contest.evaluate(env, player, episodes, task.figures if task else None)

    def save_mask_plot(self, path: Path, seed: int) -> Path:
        """Plot which actions were allowed and taken in one episode."""
        steps: list[TensorDictBase] = []
        with self.playing(1, seed) as (env, player, contest):
            options = {"on_step": lambda step: steps.append(step.clone()), **contest.options(env)}
            evaluate(env, contest.player(env, player), 1, **options)
            return plot_masks(env, torch.stack(steps, dim=len(env.batch_size)), path)

    def save_gif(self, path: Path, seed: int) -> Path:
        """Animate one episode, or its first 500 steps."""
        task = self._recipe.task
        with self.playing(1, seed, **(task.render_kwargs if task else {})) as (
            env,
            player,
            contest,
        ):
            return save_gif(env, contest.player(env, player), path, **contest.options(env))
