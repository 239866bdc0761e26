"""What `train` is asked to do, checked as far as it can be before any env is built."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torchspecs._arguments import unfitting_signature
from torchspecs._compat.python import warn_caller
from torchspecs.errors import RunError, SetupError
from torchspecs.games.opponents.config import refuse_own_folder
from torchspecs.masks.rules import Rules
from torchspecs.policy.group_net import Nets
from torchspecs.storage.folder import RunFolder
from torchspecs.storage.loading import require_code
from torchspecs.tasks.task import Task
from torchspecs.training.config import refuse_change, resolve_config
from torchspecs.training.options import Options, unread_by
from torchspecs.training.warm_start import WarmStart


@dataclass(frozen=True)
class UserCode:
    """The arguments of `train` that are code. A run folder holds only which of them it needs.

    `mask` and `opponent` are None where they were given by name, which makes them options.
    """

    net: Nets
    critic: Nets
    mask_hook: Rules
    rule: Rules
    mask: Callable[[Any], object] | None
    opponent: object


@dataclass(frozen=True)
class Request:
    """The arguments of `train`, with the runs that they refer to.

    Attributes:
        source: The task's id, the factory or the env, as it was given.
        task_id: None for a factory or an env.
        task: What builds the envs; None for an env that is already built.
        given: The options as they were given, not yet checked.
        stored: The checkpoint to resume; empty for a new run.
        start: What `init` holds.
        eval_env: As it was given.
    """

    source: object
    task_id: str | None
    task: Task | None
    given: Mapping[str, Any]
    code: UserCode
    folder: RunFolder
    stored: dict[str, Any]
    start: WarmStart | None
    eval_env: object
    ray: str | None

    @property
    def earlier(self) -> Mapping[str, Any]:
        """The options of the resumed run, or those that `init` implies."""
        if self.stored:
            return self.stored["options"]
        return self.start.options if self.start else {}

    @property
    def initial(self) -> dict[str, Any]:
        """The weights in `init`, as a checkpoint holds them; empty if there are none."""
        return self.start.content if self.start else {}

    @cached_property
    def options(self) -> Options:
        """Before the network and the number of envs are known, which change some defaults."""
        return resolve_config(self.given, self.earlier, self.task)

    def options_for(self, network: str, num_envs: int | None = None) -> Options:
        """With the defaults that suit this kind of network, and this many envs."""
        return resolve_config(
            self.given, self.earlier, self.task, network=network, num_envs=num_envs
        )

    @cached_property
    def other_eval_env(self) -> object:
        """The task or env to evaluate on, or None if that is the training one."""
        eval_env = self.eval_env
        if eval_env is None and self.stored:
            eval_env = _stored_eval_env(self.stored)
        is_same_task = isinstance(eval_env, str) and eval_env == self.task_id
        return None if eval_env is self.source or is_same_task else eval_env

    def check(self) -> None:
        """Raise if the options are wrong, or do not fit the task or the earlier run."""
        options = self.options
        if self.stored:
            # An opponent's name will do in place of the function that the run had.
            require_code(self.stored, **vars(self.code) | {"opponent": self.given["opponent"]})
            refuse_change("task", self.stored["task"], self.task_id)
            refuse_change("algorithm", self.stored["options"]["algorithm"], options.algorithm)
        elif self.start:
            self.start.require_algorithm(options.algorithm)
        refuse_own_folder(options.opponent, self.folder)
        if self.task is None:
            _refuse_options_for_building({**self.given, "ray": self.ray})
        _warn_of_unread_options(options.algorithm, self.given)


def check_folder_arguments(out: object, *, resume: bool, overwrite: bool) -> None:
    """Raise unless they say where the run goes."""
    if resume and (overwrite or out is None):
        raise SetupError("to resume, name the run's folder with `out`, and leave `overwrite` out.")
    if not isinstance(out, str | os.PathLike | None):
        raise SetupError(f'out is {out!r:.60}; expected the name of a folder, such as "runs/mine".')


def check_callback(callback: object) -> None:
    """Raise now what its first call would raise only after a batch."""
    if callback is None:
        return
    expected = "one function of one argument, which has `frames`, `figures`, `policy` and `stop()`"
    if not callable(callback):
        raise SetupError(f"callback is a {type(callback).__name__}; expected {expected}.")
    signature = unfitting_signature(callback, 1)
    if signature is not None:
        raise SetupError(
            f"callback takes {signature}; expected {expected}. Write `def callback(now): ...`."
        )


def _stored_eval_env(stored: Mapping[str, Any]) -> str | None:
    """The `eval_env` of a resumed run. A run folder never chooses code to import."""
    had = stored.get("eval_env")
    if not had:
        return None
    if isinstance(had, str) and ":" not in had:
        return had
    raise RunError(
        "this run was evaluated on an `eval_env` of your own, which a run folder cannot hold. Pass"
        " it again, as `eval_env=` or --eval-env. To evaluate on the training env from here on,"
        " pass that as `eval_env` too."
    )


def _refuse_options_for_building(given: Mapping[str, object]) -> None:
    for name in ("num_envs", "env_kwargs", "task_rule", "workers", "ray"):
        if given.get(name) is not None:
            raise SetupError(
                f"`{name}` is for building envs, and `train` was given a built one. Pass a factory"
                " in its place: the env's class, or a function that returns a new env."
            )


def _warn_of_unread_options(algorithm: str, given: Mapping[str, object]) -> None:
    unread = sorted(name for name in unread_by(algorithm) if given.get(name) is not None)
    if unread:
        warn_caller(f"{algorithm} does not read {', '.join(unread)}, which other algorithms do.")
