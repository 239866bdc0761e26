"""Shows a policy each mission under the number that its name had in training."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Categorical, Composite
from torchrl.envs import Compose, EnvBase

from torchspecs._compat.python import warn_caller
from torchspecs.envs.arrays import ArrayEnv, ArrayLayer
from torchspecs.envs.codecs import Arrays
from torchspecs.errors import RunError
from torchspecs.missions.env import NumberedEnv, numbering_of, require_one_numbering
from torchspecs.missions.numbering import MissionNames, Numbering, entry_sizes, is_same, numbers_of
from torchspecs.spec.groups import groups_of
from torchspecs.torchrl.envs.wrapped import OnArrays

_Pair = tuple[int, int]


class EnvMissions:
    """Shows a policy the missions of the env that it was loaded for, under the trained numbers."""

    def __init__(self, transform: "_Renumber") -> None:
        self._transform = transform

    @classmethod
    def of(cls, env: EnvBase, trained: MissionNames) -> "EnvMissions | None":
        """None if the env has the trained numbers."""
        transform = _transform_for(env, trained)
        return None if transform is None else cls(transform)

    def seen(self, td: TensorDictBase) -> TensorDictBase:
        """A copy of `td` with the trained numbers."""
        return self._transform.renumber(td.copy())

    def play(self, policy: Callable[[TensorDictBase], Any], td: TensorDictBase) -> TensorDictBase:
        """Have `policy` write into `td`, whose own numbers stay."""
        keys = [key for pair in self._transform.keys for key in pair]
        return td.update(policy(self.seen(td)).exclude(*keys))


def taking_trained_numbers(policy: Any) -> Any:
    """`policy`, or a view of it if it was loaded for an env with other numbers."""
    if getattr(policy, "env_missions", None) is None:
        return policy
    view = copy.copy(policy)
    view.env_missions = None
    return view


def with_trained_numbers(policy: Any, env: EnvBase, trained: MissionNames) -> Callable[..., Any]:
    """`policy`, ready for `env`. It may get one number for missions that the env tells apart."""
    policy = taking_trained_numbers(policy)
    missions = EnvMissions.of(env, trained)
    return policy if missions is None else partial(missions.play, policy)


def trained_entries(env: EnvBase, trained: MissionNames) -> Callable[[Arrays], Arrays]:
    """A function from a state of `env` to the entries that such a policy is to see otherwise."""
    transform = _transform_for(env, trained)
    return lambda state: transform.entries(state.__getitem__) if transform else {}


def renumbered(env: EnvBase, trained: MissionNames) -> EnvBase:
    """`env` with the `trained` numbers. Its rules, which are below, go on seeing its own."""
    if (transform := _transform_for(env, trained)) is None:
        return env
    pairs = [*transform.matches.values()]
    if len(set(pairs)) < len(pairs) or len(transform.numbering.played) > len(trained):
        raise RunError(
            f"the policy takes a mission's number as an input, and was trained on {trained!r:.200}."
            f" It cannot tell all of {transform.numbering.played!r:.200} apart. Give it no more"
            " missions and scenarios than it had, or start a new run."
        )
    return NumberedEnv(env, Compose(transform), transform.numbering)


def _transform_for(env: EnvBase, trained: MissionNames) -> "_Renumber | None":
    if not trained:
        return None
    require_one_numbering(env)
    own = numbering_of(env)
    if own is None or is_same(own.names, trained):
        return None
    return _Renumber(env, own, trained)


def _matches(own: Numbering, trained: MissionNames) -> Iterator[tuple[str, str, _Pair]]:
    """Each played mission's scenario, its name, and their trained numbers."""
    scenarios = list(trained)
    places = numbers_of(list(own.played), scenarios, len(scenarios))
    for (scenario, missions), place in zip(own.played.items(), places, strict=True):
        place = min(place, len(scenarios) - 1)
        known = list(trained[scenarios[place]])
        numbers = numbers_of(missions, known, len(known))
        if new := sorted(set(missions) - set(known), key=missions.index):
            problem = (
                f"the policy takes a mission's number as an input, and was trained on"
                f" {known!r:.200}, not on {new!r:.200}."
            )
            if max(numbers) >= len(known):
                raise RunError(f"{problem} Give at most {len(known)} missions, or train on these.")
            warn_caller(f"{problem} Those take the numbers of missions that were left out.")
        for name, number in zip(missions, numbers, strict=True):
            yield scenario, name, (place, number)


class _Renumber(OnArrays):
    """Rewrites "scenario" and "mission" by a table.

    Attributes:
        numbering: The names of the new numbers.
    """

    def __init__(self, env: EnvBase, own: Numbering, trained: MissionNames) -> None:
        super().__init__()
        self._groups, self._sizes = list(groups_of(env).values()), entry_sizes(trained)
        self.keys = [(group.key("scenario"), group.key("mission")) for group in self._groups]
        self._reads_scenario = len(own.names) > 1
        self.matches = {(scenario, name): pair for scenario, name, pair in _matches(own, trained)}
        # What is not played comes from a scenario that was passed to reset.
        width = entry_sizes(own.names)["mission"]
        self._table = np.zeros((len(own.names) + 1, width, 2), np.int64)
        self._table[..., 0] = self._sizes.get("scenario", 1) - 1
        self._table[..., 1] = np.arange(width).clip(max=self._sizes["mission"] - 1)
        scenarios, missions = list(trained), [list(some) for some in trained.values()]
        for row, (scenario, names) in enumerate(own.names.items()):
            for column, name in enumerate(names):
                if pair := self.matches.get((scenario, name)):
                    self._table[row, column] = pair
                    scenarios[pair[0]], missions[pair[0]][pair[1]] = scenario, name
        self.numbering = Numbering(dict(zip(scenarios, missions, strict=True)), own.played)

    def entries(self, read: Callable[[Any], np.ndarray]) -> Arrays:
        """The new entries, from a function that gives an old one by its key."""
        entries = {}
        for scenario, mission in self.keys:
            # After a partial reset, a batch of workers gives the others' new numbers back.
            row = read(scenario).clip(max=len(self._table) - 1) if self._reads_scenario else 0
            pairs = self._table[row, read(mission).clip(max=self._table.shape[1] - 1)]
            entries[mission] = pairs[..., 1].copy()
            if "scenario" in self._sizes:
                entries[scenario] = pairs[..., 0].copy()
        return entries

    def renumber(self, td: TensorDictBase) -> TensorDictBase:
        for key, array in self.entries(lambda key: td.get(key).numpy(force=True)).items():
            td.set(key, torch.as_tensor(array))
        return td

    _call = renumber

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        return self.renumber(tensordict_reset)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        for group in self._groups:
            for name, size in self._sizes.items():
                group.add_spec(observation_spec, group.key(name), Categorical(size))
        return observation_spec

    def layer_on(self, inner: ArrayEnv) -> ArrayEnv:
        return _RenumberedArrays(inner, self)


class _RenumberedArrays(ArrayLayer):
    def __init__(self, inner: ArrayEnv, transform: _Renumber) -> None:
        super().__init__(inner)
        self._transform = transform

    def _renumbered(self, state: Arrays) -> Arrays:
        return state | self._transform.entries(state.__getitem__)

    def reset(self, envs: list[int] | None, **kwargs: Any) -> Arrays:
        return self._renumbered(self.inner.reset(envs, **kwargs))

    def step(self, actions: Arrays) -> Arrays:
        return self._renumbered(self.inner.step(actions))
