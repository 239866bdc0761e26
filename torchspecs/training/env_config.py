"""How a run's envs are built from its options."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torchrl.envs import EnvBase

from torchspecs.envs.global_state import use_global_state
from torchspecs.masks.discovery.request import MASK_OPTIONS, MaskRequest
from torchspecs.masks.rules import Rules
from torchspecs.missions.env import mission_names
from torchspecs.missions.numbering import MissionNames
from torchspecs.missions.renumbering import renumbered
from torchspecs.missions.wrapper import with_other_missions
from torchspecs.observations.wrapper import needs_renderer, select_observations
from torchspecs.storage.stored_code import refusing_stored_code
from torchspecs.storage.trust import is_trusted
from torchspecs.tasks.building import build_with_arguments
from torchspecs.tasks.factories import on_own_device
from torchspecs.tasks.registry import as_task
from torchspecs.tasks.task import Task
from torchspecs.torchrl.envs.wrapped import transforms_in
from torchspecs.torchrl.masking.transform import MaskTransform
from torchspecs.torchrl.masking.wrapper import masked
from torchspecs.training.options import SELECTION, ObservationOptions, Options


@dataclass(frozen=True)
class EnvConfig:
    """A task, or an existing env, with the wrappers that the options ask for.

    With a task it builds any number of envs, in any process. With `quiet` it gives no
    `MaskWarning`: a hook masks, or an earlier env of the run has given it.

    Attributes:
        trained_names: The numbers that the policy knows its missions by, if it has been trained.
        keeps_own_missions: The missions of the options are only for an env that has none.
        from_run: The options that a run folder has chosen, as `taken_from_run` names them.
        reads_state: Whether to read a PettingZoo env's `state()`; None leaves the env as it is.
    """

    source: Any
    options: Options
    rule: Rules = None
    mask_function: Callable[[Any], Any] | None = None
    quiet: bool = False
    one_agent: bool = False
    trained_names: MissionNames = field(default_factory=dict)
    keeps_own_missions: bool = False
    from_run: frozenset[str] = frozenset()
    reads_state: bool | None = None

    @classmethod
    def of(cls, task_or_env: Any, options: Options, *code: Any) -> "EnvConfig":
        return cls(as_task(task_or_env)[1] or task_or_env, options, *code)

    @property
    def task(self) -> Task | None:
        return self.source if isinstance(self.source, Task) else None

    def after(self, env: EnvBase) -> "EnvConfig":
        """For more envs like `env`, which it has built."""
        return replace(self, quiet=True, trained_names=mission_names(env))

    def build(self, num_envs: int | None, seed: int | None, **overrides: Any) -> EnvBase:
        """The env that the policy acts in. `overrides` go to the simulator."""
        return renumbered(self.with_own_numbers(num_envs, seed, **overrides), self.trained_names)

    def with_own_numbers(self, num_envs: int | None, seed: int | None, **overrides: Any) -> EnvBase:
        """`build`, for any missions. The policy must then go through `with_trained_numbers`."""
        # An env that is already built gets no arguments.
        arguments = self.from_run - {"missions"} if self.task else frozenset()
        with refusing_stored_code(self.options, arguments):
            return self._wrapped(num_envs, seed, overrides)

    def _wrapped(
        self, num_envs: int | None, seed: int | None, overrides: dict[str, Any]
    ) -> EnvBase:
        options = self.options
        selection = self._selection()
        env = self._masked(num_envs, overrides)
        if selection and self.task and needs_renderer(env, **selection):
            env.close(raise_if_closed=False)
            env = self._masked(num_envs, {**self.task.render_kwargs, **overrides})
        if self.reads_state is not None:
            use_global_state(env, self.reads_state)
        if options.missions and not (self.keeps_own_missions and mission_names(env)):
            with refusing_stored_code(options, self.from_run & {"missions"}):
                env = with_other_missions(env, options.missions, before=self.trained_names)
        if selection:
            env = select_observations(env, **selection)
        if seed is not None:
            env.set_seed(seed)
        return env

    def _masked(self, num_envs: int | None, overrides: dict[str, Any]) -> EnvBase:
        options = self.options
        ours = {name: getattr(options, name) for name in MASK_OPTIONS}
        ours |= {"mask": self.mask_function or options.mask, "one_agent": self.one_agent}
        if self._mask_is_from_run():
            ours["from_run"] = True
        if self.task:
            return build_with_arguments(
                self.source,
                {**options.env_kwargs, **overrides},
                ours=ours,
                num_envs=num_envs,
                device=options.device,
                rule=self.rule,
                task_rule=options.task_rule,
                quiet=self.quiet,
                moves=False,
            )
        env, request = self.source, MaskRequest().updated(**ours)
        ready = isinstance(env, EnvBase) and transforms_in(env, MaskTransform)
        if not ready or self.rule is not None or request != MaskRequest():
            env = masked(env, self.rule, request, "raise", quiet=self.quiet)
        return on_own_device(env)

    def _mask_is_from_run(self) -> bool:
        """Whether only the run folder names the mask's place, and not the caller or the task."""
        name = self.options.mask
        is_the_tasks = self.task is not None and self.task.mask.mask == name
        is_chosen = isinstance(name, str) and not (self.mask_function or is_the_tasks)
        return is_chosen and "mask" in self.from_run and not is_trusted(("mask", str(name)))

    def _selection(self) -> dict[str, Any]:
        chosen = {name: getattr(self.options, name) for name in SELECTION}
        return {} if chosen == dict(ObservationOptions()) else chosen
