"""The env layer that assigns missions at each reset and reports them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Categorical, Composite
from torchrl.envs import Compose, EnvBase, Transform

from torchspecs._arguments import checked_seed
from torchspecs.actions.groups import groups_of
from torchspecs.envs.arrays import ArrayEnv, ArrayLayer
from torchspecs.envs.codecs import Arrays
from torchspecs.envs.mission_backend import Assignment, Backend, EpisodeStart
from torchspecs.envs.registry import simulation_of
from torchspecs.envs.wrapped import WrappedEnv
from torchspecs.errors import SetupError, UnknownNameError
from torchspecs.missions.assigner import Assigner, Progress
from torchspecs.missions.scenarios import Scenario


class MissionEnv(WrappedEnv):
    """What `with_missions` adds. Its public methods can be called on any env that wraps it."""

    def __init__(
        self, env: EnvBase, assigner: Assigner, backend: Backend, seed: int | None
    ) -> None:
        super().__init__(env, Compose(MissionTransform(env, assigner)), auto_unwrap=False)
        self._assigner, self._backend = assigner, backend
        self._progress = Progress(seed, env.batch_size.numel())
        self._played = np.full(env.batch_size.numel(), None, object)  # Each env's scenario.

    @property
    def scenarios(self) -> tuple[Scenario, ...]:
        """The scenarios in the order of the queue. Plain missions are one scenario, named ""."""
        return self._assigner.scenarios

    def peek_scenario(self, env_index: int = 0) -> Scenario:
        """The scenario, with its missions, of an env's next episode. Nothing is used up."""
        return self._assigner.peek(self._progress, self._checked(env_index))

    def assignment(self, env_index: int = 0) -> Assignment:
        """`{agent: mission}` for an env's current episode, with `.names` and `.scenario`."""
        env = self._checked(env_index)
        if self._played[env] is None:
            raise SetupError(f"env {env} has no missions until it is reset. Call reset() first.")
        choices = self.transform[0].indices["mission"][env].tolist()
        return Assignment(self._played[env], self._assigner.agents, choices, env)

    def mission_name(self, mission: int, scenario: int = 0) -> str:
        """The name behind the entries "mission" and "scenario"; "scenario/mission" if several."""
        samples, mission, scenario = self._assigner.samples, int(mission), int(scenario)
        if not (0 <= scenario < len(samples) and 0 <= mission < len(samples[scenario].missions)):
            raise UnknownNameError(
                f"there is no mission {mission} in scenario {scenario} of the queue. For a scenario"
                " that was passed to reset, read env.assignment().names."
            )
        name = list(samples[scenario].missions)[mission]
        return f"{samples[scenario].name}/{name}" if len(samples) > 1 else name

    def _checked(self, env_index: int) -> int:
        if env_index not in range(len(self._played)):
            raise SetupError(f"env_index is {env_index!r}; expected 0 to {len(self._played) - 1}.")
        return int(env_index)

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Seed the simulator and the assignment, and start the queue again."""
        self._progress = Progress(seed, len(self._played))
        return super().set_seed(seed, static_seed=static_seed)

    def layer_on(self, inner: ArrayEnv) -> ArrayEnv | None:
        return _MissionArrays(inner, self) if len(self.transform) == 1 else None

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        if "mission_starts" in kwargs:  # This is a worker, and the batch has assigned its missions.
            surrounding = self._beginning(kwargs.pop("mission_starts"), kwargs)
        else:
            surrounding = self._assigning(self._marked(tensordict), kwargs)
        with surrounding:
            return super()._reset(tensordict, **kwargs)

    @contextmanager
    def _assigning(self, envs: np.ndarray, kwargs: dict[str, Any]) -> Iterator[None]:
        """Surround a reset of `envs` with these keyword arguments, which it may change."""
        options = kwargs.pop("options", None) or {}
        if not isinstance(options, Mapping):
            raise SetupError(f'options is {options!r:.60}; expected {{"missions": {{...}}}}.')
        others = dict(options)
        requests, override = others.pop("missions", None), others.pop("scenario", None)
        if others:
            kwargs["options"] = others
        if (seed := kwargs.get("seed")) is not None:
            seed = kwargs["seed"] = checked_seed(seed)
        progress = self._progress if seed is None else Progress(seed, len(self._played))
        with self._beginning(self._assigner.assign(progress, envs, requests, override), kwargs):
            yield
        progress.episodes(queued=override is None)[envs] += 1
        self._progress = progress

    def _marked(self, tensordict: TensorDictBase | None) -> np.ndarray:
        for key in self.reset_keys if tensordict is not None else ():
            if (marks := tensordict.get(key, None)) is not None:  # type: ignore[union-attr]
                return np.flatnonzero(marks.reshape(len(self._played), -1).any(-1).cpu().numpy())
        return np.arange(len(self._played))

    @contextmanager
    def _beginning(self, starts: Sequence[EpisodeStart], kwargs: dict[str, Any]) -> Iterator[None]:
        report = self.transform[0]
        before = report.indices
        try:
            with self._backend.applying(starts, kwargs):
                report.record(starts)
                yield
        except BaseException:
            report.indices = before
            raise
        for start in starts:
            self._played[start.envs] = start.scenario


class _MissionArrays(ArrayLayer):
    def __init__(self, inner: ArrayEnv, env: MissionEnv) -> None:
        super().__init__(inner)
        self._env, self._entries = env, Arrays()

    def reset(self, envs: list[int] | None, **kwargs: Any) -> Arrays:
        count = self.layout.num_envs
        with self._env._assigning(np.arange(count) if envs is None else np.array(envs), kwargs):
            state = self.inner.reset(envs, **kwargs)
        self._entries = self._env.transform[0].entries((count,))
        return state | self._entries

    def step(self, actions: Arrays) -> Arrays:
        return self.inner.step(actions) | self._entries


class MissionTransform(Transform):
    """Writes each agent's mission, and its scenario where there are several, beside its action."""

    def __init__(self, env: EnvBase, assigner: Assigner) -> None:
        super().__init__()
        self._groups = list(groups_of(env).values())
        self._sizes = {"mission": assigner.most_missions}
        if len(assigner.scenarios) > 1:
            # The last value stands for a scenario that was passed to reset.
            self._sizes["scenario"] = len(assigner.scenarios) + 1
        # Workers have made this check, and written these entries too.
        taken = set() if simulation_of(env).workers else set(env.observation_spec.keys(True))
        for key in taken.intersection(g.key(n) for g in self._groups for n in self._sizes):
            raise SetupError(
                f"the env already has an entry {key!r}, where with_missions writes its own. Rename"
                " that observation first, for instance with TorchRL's RenameTransform."
            )
        shape = (env.batch_size.numel(), len(assigner.agents))
        self.indices = {name: np.zeros(shape, np.int64) for name in self._sizes}

    def record(self, starts: Sequence[EpisodeStart]) -> None:
        self.indices = {name: array.copy() for name, array in self.indices.items()}
        for start in starts:
            for name, array in self.indices.items():
                array[start.envs] = start.choices if name == "mission" else start.number

    def entries(self, batch_size: Sequence[int]) -> Arrays:
        """New arrays of the current indices, by key."""
        start, entries = 0, {}
        for group in self._groups:
            stop, shape = start + math.prod(group.agent_shape), (*batch_size, *group.agent_shape)
            for name, array in self.indices.items():
                entries[group.key(name)] = array[:, start:stop].reshape(shape).copy()
            start = stop
        return entries

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        for key, array in self.entries(next_tensordict.batch_size).items():
            next_tensordict.set(key, torch.from_numpy(array))
        return next_tensordict

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        return self._call(tensordict_reset)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        for group in self._groups:
            for name, size in self._sizes.items():
                group.add_spec(observation_spec, group.key(name), Categorical(size))
        return observation_spec


def agent_names(env: EnvBase) -> list[str]:
    """Every agent, group by group: the simulator's own names, or "agent", or "<group>_<i>"."""
    group_map = simulation_of(env).group_map or {}
    names: list[str] = []
    for name, group in groups_of(env).items():
        own, size = group_map.get(name, ()), math.prod(group.agent_shape)
        if len(own) != size:
            stem = "agent" if name in ("", "agents") else name
            own = [f"{stem}_{i}" for i in range(size)] if group.agent_shape else [stem]
        names += map(str, own)
    return names
