"""How missions reach a simulator: what a back end does, and the one for a user's function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from torchspecs.errors import SetupError

if TYPE_CHECKING:
    from torchspecs.missions.scenarios import Scenario


class Assignment(dict[str, Any]):
    """One episode's `{agent: mission}` in one env.

    Attributes:
        names: `{agent: the name of its mission}`.
        scenario: The `Scenario` that the missions come from.
        env_index: The env's place in its batch.
    """

    def __init__(
        self, scenario: Scenario, agents: Sequence[str], choices: Sequence[int], env_index: int
    ) -> None:
        names = list(scenario.missions)
        self.names = {agent: names[index] for agent, index in zip(agents, choices, strict=True)}
        self.scenario = scenario
        self.env_index = env_index
        super().__init__({agent: scenario.missions[name] for agent, name in self.names.items()})


class EpisodeStart(NamedTuple):
    """The envs that start an episode in one scenario.

    Attributes:
        loaded: What the back end's `load` made of the scenario.
        number: The scenario's, as the entry "scenario" shows it.
        envs: `[k]` indices into the batch.
        choices: `[k, n_agents]` indices into the scenario's missions.
        numbers: Those of the scenario's missions, as the entry "mission" shows them.
    """

    scenario: Scenario
    loaded: Any
    number: int
    envs: np.ndarray
    choices: np.ndarray
    numbers: np.ndarray


class Backend(Protocol):
    """Puts missions into one kind of simulator."""

    @property
    def load(self) -> Callable[[Scenario], object]:
        """Checks a scenario and gives its missions as plain data. It holds no simulator."""

    def applying(
        self, starts: Sequence[EpisodeStart], kwargs: dict[str, object]
    ) -> AbstractContextManager[object]:
        """Surround a reset with these keyword arguments, which it may add to."""


def describe_mission(scenario: Scenario, name: str) -> str:
    """Name a mission in a message: "mission 'left' of scenario 'cross'"."""
    return f"mission {name!r}" + (f" of scenario {scenario.name!r}" if scenario.name else "")


def read_field(scenario: Scenario, name: str, field: str, form: str) -> Any:
    """A field of a scenario's mission, in any letter case. `form` shows a whole mission."""
    mission = scenario.missions[name]
    if not isinstance(mission, Mapping):
        raise SetupError(f"{describe_mission(scenario, name)} is {mission!r:.60}; expected {form}.")
    values = [value for key, value in mission.items() if str(key).strip().lower() == field]
    if len(values) != 1:
        problem = f"gives {field!r} twice" if values else f"lacks the field {field!r}"
        raise SetupError(
            f"{describe_mission(scenario, name)} {problem}; it has {list(mission)!r:.100}."
            f" Expected {form}."
        )
    return values[0]


class FunctionBackend:
    """Calls `apply(simulator, assignment)` for each env, just before it resets."""

    def __init__(
        self,
        simulators: Sequence[object],
        num_envs: int,
        agents: Sequence[str],
        apply: Callable[..., object],
    ) -> None:
        if not callable(apply):
            raise SetupError(
                f"apply is {apply!r:.60}; expected a function of (simulator, assignment)."
            )
        self._simulators = _one_per_env(simulators, num_envs)
        self._agents = agents
        self._apply = apply

    @staticmethod
    def load(scenario: Scenario) -> None:
        """Only the user's function knows what a mission holds."""

    @contextmanager
    def applying(self, starts: Sequence[EpisodeStart], kwargs: dict[str, object]) -> Iterator[None]:
        for start in starts:
            for env, choices in zip(start.envs.tolist(), start.choices.tolist(), strict=True):
                assignment = Assignment(start.scenario, self._agents, choices, env)
                try:
                    self._apply(self._simulators[env], assignment)
                except KeyError as error:
                    _name_missing_field(assignment, error)
                    raise
        yield


def _name_missing_field(assignment: Assignment, error: KeyError) -> None:
    """Raise if `error` is about a field that other missions have and an assigned one lacks."""
    scenario = assignment.scenario
    field = error.args[0] if error.args else None
    missions = scenario.missions.items()
    lacking = {name: field not in own for name, own in missions if isinstance(own, Mapping)}
    for name in assignment.names.values():
        if lacking.get(name) and not all(lacking.values()):
            raise SetupError(
                f"{describe_mission(scenario, name)} lacks the field {field!r}, which `apply`"
                " reads and other missions have. Add it."
            ) from error


def _one_per_env(simulators: Sequence[object], num_envs: int) -> Sequence[object]:
    """The raw env behind each env of the batch."""
    if not isinstance(simulators[0], VectorEnv):
        return simulators if len(simulators) == num_envs else [simulators[0]] * num_envs
    vector = simulators[0].unwrapped
    resets_itself = vector.metadata.get("autoreset_mode") == AutoresetMode.SAME_STEP
    if isinstance(vector, SyncVectorEnv) and not resets_itself:
        return vector.envs
    raise SetupError(
        f"the envs of this {type(vector).__name__} run in other processes or reset themselves, so"
        " `apply` cannot reach them before a reset. Pass a plain SyncVectorEnv, use"
        " ts.make(task, num_envs=n), or for processes use TorchRL's ParallelEnv."
    )
