"""Replays a stored run: for figures, an animation or a plot."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchrl.envs import EnvBase

from torchspecs.diagnostics.mask_plot import plot_masks
from torchspecs.evaluation.animation import record_episode, save_gif
from torchspecs.evaluation.evaluator import Evaluator
from torchspecs.evaluation.scores import Evaluation
from torchspecs.games.opponents.config import resolve_opponent
from torchspecs.missions.env import mission_names
from torchspecs.missions.numbering import is_same
from torchspecs.storage.fit import check_fit, turns_off_task_rule
from torchspecs.storage.folder import RunFolder
from torchspecs.storage.loading import load, open_policy, recipe_of, require_code
from torchspecs.torchrl.policies.base import PolicyBase
from torchspecs.training.generators import generators_kept, seed_generators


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
        **changes: object,
    ) -> None:
        self._opponent = opponent
        self._simulations = simulations
        self._greedy = greedy
        content = RunFolder(run).read()
        require_code(content, net=None, mask_hook=None)
        self._run = run
        self._content = content
        self._env_config = recipe_of(content, task, None, None, changes)

    @contextmanager
    def playing(self, num_envs: int, seed: int, **kwargs: object) -> Iterator[Evaluator]:
        """The run's policy in a new env, to whose simulator the keywords go."""
        config = self._env_config
        with generators_kept():
            seed_generators(seed)
            env = config.with_own_numbers(num_envs, seed, **kwargs)
            try:
                policy = self._policy(env)
                yield Evaluator(
                    env,
                    policy,
                    opponent=resolve_opponent(self._opponent, policy, env),
                    simulations=self._simulations,
                    greedy=self._greedy,
                    trained_names=config.trained_names,
                    figures=config.task.figures if config.task else None,
                )
            finally:
                env.close(raise_if_closed=False)

    def _policy(self, env: EnvBase) -> PolicyBase:
        is_off = turns_off_task_rule(self._content["options"], self._env_config.options)
        if is_same(mission_names(env), self._env_config.trained_names):
            return open_policy(RunFolder(self._run), env, without_task_rule=is_off)
        check_fit(self._content, env, without_task_rule=is_off)
        return load(self._run)

    def evaluate(self, episodes: int, seed: int) -> Evaluation:
        """The policy's figures."""
        with self.playing(min(episodes, self._env_config.options.num_envs), seed) as evaluator:
            return evaluator.evaluate(episodes, seed)

    def save_mask_plot(self, path: Path, seed: int) -> Path:
        """Plot which actions were allowed and taken in one episode."""
        with self.playing(1, seed) as evaluator:
            return plot_masks(evaluator.env, record_episode(evaluator), path)

    def save_gif(self, path: Path, seed: int) -> Path:
        """Animate one episode, or its first 500 steps."""
        task = self._env_config.task
        with self.playing(1, seed, **(task.render_kwargs if task else {})) as evaluator:
            return save_gif(evaluator, path)
