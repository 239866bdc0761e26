"""The layer that assigns missions at each reset, and shows them in every state."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Categorical, Composite

from torchspecs._arguments import checked_seed
from torchspecs.envs.base import Layer
from torchspecs.envs.mission_backend import Assignment, Backend, EpisodeStart
from torchspecs.errors import SetupError
from torchspecs.missions.assigner import Assigner, Progress
from torchspecs.missions.numbering import entry_sizes
from torchspecs.missions.scenarios import Scenario
from torchspecs.spec.batch import Batch, Key
from torchspecs.spec.groups import Group

# The keyword of a worker's reset under which its batch sends it an episode.
ASSIGNED_STARTS = "mission_starts"


class _Episodes(NamedTuple):
    """What each env is playing.

    Attributes:
        scenarios: `[envs]` objects; None before the first reset.
        choices: `[envs, agents]` indices into the scenario's missions.
        mission_numbers: `[envs, agents]`: the entry "mission".
        scenario_numbers: `[envs, agents]`: the entry "scenario".
    """

    scenarios: np.ndarray
    choices: np.ndarray
    mission_numbers: np.ndarray
    scenario_numbers: np.ndarray

    def after(self, starts: Sequence[EpisodeStart]) -> "_Episodes":
        new = _Episodes(*(array.copy() for array in self))
        for start in starts:
            new.scenarios[start.envs] = start.scenario
            new.choices[start.envs] = start.choices
            new.mission_numbers[start.envs] = start.numbers[start.choices]
            new.scenario_numbers[start.envs] = start.number
        return new


class MissionLayer(Layer):
    """Writes each agent's mission, and its scenario where there are several, beside its action.

    Attributes:
        first_seed: The seed that it was made with.
        progress: Its place in the queue.
        evaluation_weights: Those that an evaluation uses in place of the assigner's, if any.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        num_envs: int,
        assigner: Assigner,
        backend: Backend,
        seed: int | None,
    ) -> None:
        self.assigner = assigner
        self.backend = backend
        self.first_seed = seed
        self.progress = Progress(seed, num_envs)
        self.evaluation_weights: Mapping[str, float] | None = None
        self._groups = groups
        self._num_envs = num_envs
        self._sizes = entry_sizes(assigner.numbering.names)
        zeros = np.zeros((num_envs, len(assigner.agents)), np.int64)
        self._episodes = _Episodes(np.full(num_envs, None, object), zeros, zeros, zeros)
        self._entries: dict[Key, Tensor] = {}

    @property
    def scenarios(self) -> tuple[Scenario, ...]:
        return self.assigner.scenarios

    @property
    def keys(self) -> list[Key]:
        """Those of the entries that it writes."""
        return [group.key(name) for group in self._groups for name in self._sizes]

    def peek_scenario(self, env_index: int) -> Scenario:
        return self.assigner.peek(self.progress, self._checked(env_index))

    def assignment(self, env_index: int) -> Assignment:
        env = self._checked(env_index)
        scenario = self._episodes.scenarios[env]
        if scenario is None:
            raise SetupError(f"env {env} has no missions until it is reset. Call reset() first.")
        return Assignment(scenario, self.assigner.agents, self._episodes.choices[env].tolist(), env)

    def _checked(self, env_index: int) -> int:
        if env_index not in range(self._num_envs):
            raise SetupError(f"env_index is {env_index!r}; expected 0 to {self._num_envs - 1}.")
        return int(env_index)

    def seed(self, seed: int | None) -> None:
        self.progress = Progress(seed, self._num_envs)

    def copy(self) -> Self:
        copied = copy.copy(self)
        copied.progress = copy.deepcopy(self.progress)
        return copied

    def transform_observation_spec(self, spec: Composite) -> Composite:
        for group in self._groups:
            for name, size in self._sizes.items():
                group.add_spec(spec, group.key(name), Categorical(size))
        return spec

    @contextmanager
    def resetting(self, which: Tensor | None, keywords: dict[str, object]) -> Iterator[None]:
        """A reset that fails uses nothing up, and leaves the assignments as they were."""
        if ASSIGNED_STARTS in keywords:
            starts = cast(list[EpisodeStart], keywords.pop(ASSIGNED_STARTS))
            with self._starting(starts, keywords):
                yield
            return
        requests, scenario = _take_options(keywords)
        progress = self.progress
        if keywords.get("seed") is not None:
            seed = checked_seed(keywords["seed"])
            keywords["seed"] = seed
            progress = Progress(seed, self._num_envs)
        envs = (
            np.arange(self._num_envs) if which is None else np.flatnonzero(which.numpy(force=True))
        )
        with self._starting(self.assigner.assign(progress, envs, requests, scenario), keywords):
            yield
        progress.episodes(queued=scenario is None)[envs] += 1
        self.progress = progress

    @contextmanager
    def _starting(
        self, starts: Sequence[EpisodeStart], keywords: dict[str, object]
    ) -> Iterator[None]:
        before = self._episodes
        try:
            with self.backend.applying(starts, keywords):
                self._episodes = before.after(starts)
                self._entries = {}
                yield
        except BaseException:
            self._episodes = before
            self._entries = {}
            raise

    def after_reset(self, state: Batch, which: Tensor | None) -> Batch:
        return self.after_step(state, which)

    def after_step(self, state: Batch, which: Tensor | None) -> Batch:
        if not self._entries:
            self._entries = self._numbers(state)
        for key, numbers in self._entries.items():
            state[key] = numbers.clone()
        return state

    def _numbers(self, state: Batch) -> dict[Key, Tensor]:
        """The entries for the current episodes, in the shape and on the device of `state`."""
        arrays = {
            "mission": self._episodes.mission_numbers,
            "scenario": self._episodes.scenario_numbers,
        }
        device = state.device
        entries = {}
        first = 0
        for group in self._groups:
            agents = math.prod(group.agent_shape)
            for name in self._sizes:
                own = arrays[name][:, first : first + agents].reshape(group.leading_shape(state))
                entries[group.key(name)] = torch.from_numpy(own.copy()).to(device)
            first += agents
        return entries


def _take_options(keywords: dict[str, object]) -> tuple[object, object]:
    """Remove the options "missions" and "scenario" from a reset's keywords, and return them."""
    options = keywords.pop("options", None) or {}
    if not isinstance(options, Mapping):
        raise SetupError(f'options is {options!r:.60}; expected {{"missions": {{...}}}}.')
    others = {
        name: value for name, value in options.items() if name not in ("missions", "scenario")
    }
    if others:
        keywords["options"] = others
    return options.get("missions"), options.get("scenario")
