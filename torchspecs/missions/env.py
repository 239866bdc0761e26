"""The env layer that assigns missions at each reset and reports them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Categorical, Composite
from torchrl.envs import Compose, EnvBase, Transform

from torchspecs._arguments import checked_seed
from torchspecs._compat.python import warn_caller
from torchspecs.envs.arrays import ArrayEnv, ArrayLayer
from torchspecs.envs.codecs import Arrays
from torchspecs.envs.mission_backend import Assignment, Backend, EpisodeStart
from torchspecs.envs.registry import simulation_of
from torchspecs.errors import SetupError
from torchspecs.missions.assigner import Assigner, Progress
from torchspecs.missions.numbering import MissionNames, Numbering, entry_sizes, is_same
from torchspecs.missions.scenarios import Scenario
from torchspecs.spec.batch import as_path
from torchspecs.spec.groups import groups_of
from torchspecs.torchrl.envs.wrapped import WrappedEnv, layers

_DISAGREEMENT = (
    "the envs list other missions, or the same in another order. One index thus stands for several"
)
_MAKE_ALIKE = (
    "Give each env the same missions in one order; to keep an env from playing one, add"
    " weights={name: 0}."
)


class NumberedEnv(WrappedEnv):
    """A layer that writes the entries "mission" and "scenario"."""

    def __init__(self, env: EnvBase, transform: Transform, numbering: Numbering) -> None:
        super().__init__(env, transform, auto_unwrap=False)
        self._numbering = numbering

    def mission_name(self, mission: int, scenario: int = 0) -> str:
        """The name behind the entries "mission" and "scenario"; "scenario/mission" if several."""
        return self._numbering.name(mission, scenario)


def numbering_of(env: EnvBase) -> Numbering | None:
    """None unless `env`, or each of its workers, has been through `with_missions`."""
    numberings = _numberings(env)
    if _disagree(numberings):
        warn_caller(
            f"In this batch, {_DISAGREEMENT}, and no results are given by mission. {_MAKE_ALIKE}"
        )
        return None
    return numberings[0]


def require_one_numbering(env: EnvBase) -> None:
    """Raise if a policy that reads a mission's index could not tell the missions by it."""
    if _disagree(_numberings(env, asks_all=True)):
        raise SetupError(
            f"in this batch, {_DISAGREEMENT}, which a policy cannot tell apart. {_MAKE_ALIKE}"
        )


def _numberings(env: EnvBase, *, asks_all: bool = False) -> list[Numbering | None]:
    """`env`'s own, or its workers'. Those out of reach are built anew, which may be slow."""
    for layer in layers(env):
        if isinstance(layer, NumberedEnv):
            return [layer._numbering]
    workers = simulation_of(env).workers
    if not (workers and has_mission_entry(env)):
        return [None]
    if running := workers.running():
        return [numbering_of(worker) for worker in running]
    numberings = []
    for index in workers.of_each_kind() if asks_all else [0]:
        with workers.sample(index=index) as worker:
            numberings.append(numbering_of(worker))
    return numberings


def _disagree(numberings: list[Numbering | None]) -> bool:
    first, *others = numberings
    if first is None:
        return False
    return not all(other and is_same(first.names, other.names) for other in others)


def has_mission_entry(env: EnvBase) -> bool:
    """A quick test, before a worker is built to be asked."""
    return any(as_path(key)[-1] == "mission" for key in env.observation_spec.keys(True))


def mission_layer(env: EnvBase) -> "MissionEnv | None":
    """The layer that assigns `env`'s missions, unless that is inside its workers."""
    return next((layer for layer in layers(env) if isinstance(layer, MissionEnv)), None)


def _assigning_layers(env: EnvBase) -> list["MissionEnv"]:
    """The layer that assigns `env`'s missions, or those of its workers in this process."""
    workers = None if mission_layer(env) else simulation_of(env).workers
    found = map(mission_layer, workers.running() if workers else [env])
    return [layer for layer in found if layer is not None]


@contextmanager
def taking_turns(env: EnvBase) -> Iterator[None]:
    """Within the block, the envs of a batch share one pass through the scenarios and the cycle.

    An evaluation plays few episodes per env, which would otherwise all be the first of the queue.
    It also has the weights that `evaluating_with_present_weights` has kept.
    """
    with ExitStack() as stack:
        for index, layer in enumerate(_assigning_layers(env)):
            progress = layer._progress
            progress.share_queue(index * len(progress.queued), env.batch_size.numel())
            stack.callback(progress.share_queue, 0, None)
            if layer._evaluation_weights is not None:
                stack.callback(layer.set_mission_weights, layer._assigner.weights)
                layer.set_mission_weights(layer._evaluation_weights)
        yield


@contextmanager
def evaluating_with_present_weights(env: EnvBase) -> Iterator[bool]:
    """Weights that are set within the block reach no evaluation, and end with it.

    Yields False for an env without missions, or whose own are in other processes.
    """
    found = _assigning_layers(env) if has_mission_entry(env) else []
    for layer in found:
        layer._evaluation_weights = layer._assigner.weights
    try:
        yield bool(found)
    finally:
        for layer in found:
            layer.set_mission_weights(layer._evaluation_weights)
            layer._evaluation_weights = None


def mission_names(env: EnvBase) -> MissionNames:
    """Empty for an env without missions."""
    return numbering.names if (numbering := numbering_of(env)) else {}


class MissionEnv(NumberedEnv):
    """What `with_missions` adds. Its public methods can be called on any env that wraps it."""

    _evaluation_weights: Mapping[str, float] | None = None

    def __init__(
        self, env: EnvBase, assigner: Assigner, backend: Backend, seed: int | None
    ) -> None:
        super().__init__(env, Compose(MissionTransform(env, assigner)), assigner.numbering)
        self._assigner, self._backend, self._seed = assigner, backend, seed
        self._progress = Progress(seed, env.batch_size.numel())
        self._played = np.full(env.batch_size.numel(), None, object)  # Each env's scenario.
        self._choices = np.zeros((len(self._played), len(assigner.agents)), np.int64)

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
        choices = self._choices[env].tolist()
        return Assignment(self._played[env], self._assigner.agents, choices, env)

    def set_mission_weights(self, weights: Mapping[str, float] | None) -> None:
        """Replace the `weights` of `with_missions`, for the episodes that begin from now on."""
        self._assigner.set_weights(weights)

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
        with self._assigning(self._marked(tensordict), kwargs):
            return super()._reset(tensordict, **kwargs)

    @contextmanager
    def _assigning(self, envs: np.ndarray, kwargs: dict[str, Any]) -> Iterator[None]:
        """Surround a reset of `envs` with these keyword arguments, which it may change."""
        if "mission_starts" in kwargs:  # This is a worker, and the batch has assigned its missions.
            with self._beginning(kwargs.pop("mission_starts"), kwargs):
                yield
            return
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
            self._played[start.envs], self._choices[start.envs] = start.scenario, start.choices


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
        self._sizes = entry_sizes(assigner.numbering.names)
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
                is_mission = name == "mission"
                array[start.envs] = start.numbers[start.choices] if is_mission else start.number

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
