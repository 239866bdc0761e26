"""What the other packages may ask about the simulators under an env."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from torchrl.envs import EnvBase

from torchspecs.envs.games import Games
from torchspecs.envs.infos import Sink
from torchspecs.envs.mission_backend import Backend
from torchspecs.errors import SetupError
from torchspecs.masks.discovery.native import NativeMask
from torchspecs.masks.discovery.request import Found, MaskRequest
from torchspecs.torchrl.internals.envs import Workers

HOW_TO_RENDER = (
    'Create it with render_mode="rgb_array", as in gym.make(id, render_mode="rgb_array") or'
    ' ts.make(task, render_mode="rgb_array").'
)


class Simulation:
    """The simulators under an env, be it ours or TorchRL's. `simulation_of(env)` finds it.

    Attributes:
        simulators: The raw envs: one per env, or one that holds the whole batch.
        name: What messages call the env.
        turn_based: Whether one agent acts at a time.
        has_deaths: Whether an agent that is not "active" is dead, and has action 0 alone.
        pays_the_dead: Whether an agent that is not "active" is dead, and shares the team's rewards
            until the team's episode ends.
        teams: By group, the name of its team, where their spaces keep teammates in several groups.
        never_ends: Whether only the agents have episodes, each restarting on its own.
        group_map: Each group's agents, if the simulator names them.
        max_steps: The step limit of an episode, if it is known.
        workers: Those of a serial or parallel env, which hold the simulators.
        gym_env: The Gymnasium env in which `check` looks for a mask that was lost.
        is_opaque: Whether only a reset shows if the env has a mask, which nothing has looked for.
        reward_problem: Why the rewards do not add up to the return, and a way out, if they do not.
        turn_problem: That rivals take turns at one action, and a way out, if that is known.
    """

    turn_based = False
    has_deaths = False
    pays_the_dead = False
    teams: Mapping[str, str] = {}
    never_ends = False
    group_map: Mapping[str, list[Any]] | None = None
    max_steps: int | None = None
    workers: Workers | None = None
    gym_env: Any = None
    is_opaque = False
    reward_problem: str | None = None
    turn_problem: str | None = None

    def __init__(self, simulators: Sequence[Any], num_envs: int, name: str) -> None:
        self._simulators = list(simulators)
        self.num_envs = num_envs
        self.name = name

    @classmethod
    def adapt(cls, env: Any) -> "Simulation | EnvBase":
        """An adapter or a TorchRL env for `env`."""
        return env

    @property
    def native_masks(self) -> dict[str, NativeMask]:
        """What finds and reads the simulator's own mask, for each group that has one of those."""
        return {}

    def find_masks(self, request: MaskRequest | None) -> dict[str, Found]:
        """Search the simulator for each group's mask, unless that has been done for `request`.

        With None, any earlier search will do. What is found is written beside the action.
        """
        natives = self.native_masks
        if any(native.is_due(request) for native in natives.values()):
            for native in natives.values():
                native.ask(request or MaskRequest())
            self._probe()
            for native in natives.values():
                native.report()
            self._add_masks()
        return {name: native.found for name, native in natives.items()}

    @property
    def is_contest(self) -> bool:
        """Whether an evaluation gives the other seats to a random player, unless told otherwise."""
        return self.turn_based

    def games(self) -> Games | None:
        """None unless there are seats for an opponent, each with an "active" flag."""
        return Games() if self.turn_based else None

    def mask_holder(self) -> object:
        """An object beside the simulator whose members may give the mask."""

    def _probe(self) -> None:
        """Show `native_masks` a first state."""

    def _add_masks(self) -> None:
        """Make room for the masks that were found."""

    @property
    def simulators(self) -> list[Any]:
        return self._simulators

    @property
    def simulator(self) -> Any:
        return next(iter(self.simulators), None)

    def as_one_agent(self) -> "Simulation | None":
        """An adapter that plays the whole team as one agent, if the simulators allow that too."""
        return None

    def usable_seed(self, seed: int) -> int:
        """A seed of any size, as one that the env's own `set_seed` takes."""
        return seed

    def render_problem(self) -> str | None:
        """Why `frames` cannot work, and the fix."""
        if self.num_envs > max(len(self.simulators), 1):
            return (
                f"a {self.name} cannot draw each env of its batch. Pass the Gymnasium vector env"
                " itself, or select observations inside each worker."
            )
        return next(filter(None, map(self.cannot_render, self._renderers() or [None])), None)

    def frames(self, envs: Sequence[int]) -> list[np.ndarray]:
        """The picture of each of these envs."""
        renderers = self._renderers()
        # Copied at once: envs of one class may draw into one shared array.
        return [np.array(renderers[env].render()) for env in envs]

    def _renderers(self) -> list[Any]:
        return self.simulators

    def cannot_render(self, renderer: object) -> str | None:
        """`render_problem` for one simulator."""
        if not callable(getattr(renderer, "render", None)):
            return (
                f"a {self.name} has no render(). Give it one that returns an [H, W, 3] uint8"
                f" array, or use a Gymnasium env. {HOW_TO_RENDER}"
            )
        mode = getattr(renderer, "render_mode", isinstance(renderer, EnvBase) and "rgb_array")
        if mode != "rgb_array":
            return f"the env's render_mode is {mode or None!r}. {HOW_TO_RENDER}"
        return None

    def mission_backend(self, agents: Sequence[str]) -> Backend:
        """How missions reach the simulator when the user gives no `apply`."""
        raise SetupError(
            "missions are built in for VMAS navigation and SMARTS, and this env is neither. Pass"
            " apply=fn to ts.with_missions or ts.register, where fn(simulator, assignment) hands"
            " {agent: mission} to the simulator before it resets."
        )

    def reading_infos(self, sink: Sink, first_env: int = 0) -> AbstractContextManager[None]:
        """Within the block, `sink` alone gets the figures of the infos that no tensordict holds."""
        return nullcontext()

    def wrapping_gym_env(self, wrapper: Callable[[Any], object]) -> AbstractContextManager[None]:
        """Put a wrapper around `gym_env` for a while, if TorchRL is what reads that env."""
        return nullcontext()
