"""Shows a policy each mission under the number that its name had in training."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, Composite
from torchrl.envs import EnvBase

from torchspecs._compat.python import warn_caller
from torchspecs.envs.base import Layer
from torchspecs.errors import RunError
from torchspecs.missions.env import NumberedEnv, numbering_of, require_one_numbering
from torchspecs.missions.numbering import MissionNames, Numbering, entry_sizes, is_same, numbers_of
from torchspecs.spec.batch import Batch, Key
from torchspecs.spec.groups import groups_of

State = TypeVar("State", Batch, TensorDictBase)
Policy = TypeVar("Policy")
Act = Callable[[TensorDictBase], TensorDictBase]
# By the names of its scenario and its own, a mission's trained "scenario" and "mission".
_Matches = dict[tuple[str, str], tuple[int, int]]


class Renumbering(Layer):
    """Rewrites "scenario" and "mission" by a table: in an env, or for a policy with `seen`.

    Args:
        keys: Each group's keys for "scenario" and "mission".
        table: `[scenarios + 1, missions, 2]`: the new scenario and mission, by the env's own. The
            last row is for a scenario that was passed to reset.
        sizes: How many values each new entry has, by name.
    """

    def __init__(
        self,
        keys: Sequence[tuple[Key, Key]],
        table: Sequence[Sequence[Sequence[int]]],
        sizes: Mapping[str, int],
    ) -> None:
        self._keys = list(keys)
        self._table = torch.tensor(table, device="cpu")
        self._sizes = dict(sizes)

    def record(self) -> dict[str, object]:
        """The constructor's arguments, in built-in types."""
        return {"keys": self._keys, "table": self._table.tolist(), "sizes": self._sizes}

    @classmethod
    def of(cls, env: EnvBase, trained: MissionNames) -> "Renumbering | None":
        """From the numbers of `env` to the `trained` ones; None if those are the same."""
        own = _other_numbering(env, trained)
        return None if own is None else _renumbering(env, own, trained, _matches(own, trained))

    def entries(self, state: Batch | TensorDictBase) -> dict[Key, Tensor]:
        """The new "mission" and "scenario" of each group, for states of any batch shape."""
        rows, columns, _ = self._table.shape
        entries = {}
        for scenario_key, mission_key in self._keys:
            # After a partial reset, a batch of workers gives the others' new numbers back.
            column = state[mission_key].clamp(max=columns - 1)
            # An env with one scenario has no such entry.
            row = state[scenario_key].clamp(max=rows - 1) if rows > 2 else torch.zeros_like(column)
            numbers = self._table.to(column.device)[row.long(), column.long()]
            entries[mission_key] = numbers[..., 1].clone()
            if "scenario" in self._sizes:
                entries[scenario_key] = numbers[..., 0].clone()
        return entries

    def seen(self, state: State) -> State:
        """A copy of `state` with the trained numbers."""
        renumbered = state.copy()
        renumbered.update(self.entries(state))
        return renumbered

    def play(self, policy: Act, td: TensorDictBase) -> TensorDictBase:
        """Have `policy` write into `td`, whose own numbers stay."""
        keys = [key for pair in self._keys for key in pair]
        return td.update(policy(self.seen(td)).exclude(*keys))

    def transform_observation_spec(self, spec: Composite) -> Composite:
        for scenario_key, mission_key in self._keys:
            keys = {"scenario": scenario_key, "mission": mission_key}
            shape = spec[mission_key].shape
            for name, size in self._sizes.items():
                spec[keys[name]] = Categorical(size, shape, spec.device)
        return spec

    def after_reset(self, state: Batch, which: Tensor | None) -> Batch:
        return self.seen(state)

    def after_step(self, state: Batch, which: Tensor | None) -> Batch:
        return self.seen(state)


def _other_numbering(env: EnvBase, trained: MissionNames) -> Numbering | None:
    """The env's own, if it differs from the trained one."""
    if not trained:
        return None
    require_one_numbering(env)
    own = numbering_of(env)
    return None if own is None or is_same(own.names, trained) else own


def _matches(own: Numbering, trained: MissionNames) -> _Matches:
    """The trained numbers of each mission that is played."""
    scenarios = list(trained)
    places = numbers_of(list(own.played), scenarios, len(scenarios))
    matches = {}
    for (scenario, missions), wanted in zip(own.played.items(), places, strict=True):
        place = min(wanted, len(scenarios) - 1)
        known = list(trained[scenarios[place]])
        numbers = numbers_of(missions, known, len(known))
        new = sorted(set(missions) - set(known), key=missions.index)
        if new:
            problem = (
                f"the policy takes a mission's number as an input, and was trained on"
                f" {known!r:.200}, not on {new!r:.200}."
            )
            if max(numbers) >= len(known):
                raise RunError(f"{problem} Give at most {len(known)} missions, or train on these.")
            warn_caller(f"{problem} Those take the numbers of missions that were left out.")
        for name, number in zip(missions, numbers, strict=True):
            matches[scenario, name] = place, number
    return matches


def _renumbering(
    env: EnvBase, own: Numbering, trained: MissionNames, matches: _Matches
) -> Renumbering:
    sizes = entry_sizes(trained)
    # What is not played comes from a scenario that was passed to reset.
    spare_scenario = sizes.get("scenario", 1) - 1
    columns = range(entry_sizes(own.names)["mission"])
    unplayed = [(spare_scenario, min(column, sizes["mission"] - 1)) for column in columns]
    table = [list(unplayed) for _ in range(len(own.names) + 1)]
    for row, (scenario, missions) in enumerate(own.names.items()):
        for column, mission in enumerate(missions):
            table[row][column] = matches.get((scenario, mission), unplayed[column])
    keys = [(group.key("scenario"), group.key("mission")) for group in groups_of(env).values()]
    return Renumbering(keys, table, sizes)


def renumbered(env: EnvBase, trained: MissionNames) -> EnvBase:
    """`env` with the `trained` numbers. Its rules, which are below, go on seeing its own."""
    own = _other_numbering(env, trained)
    if own is None:
        return env
    matches = _matches(own, trained)
    if len(set(matches.values())) < len(matches) or len(own.played) > len(trained):
        raise RunError(
            f"the policy takes a mission's number as an input, and was trained on {trained!r:.200}."
            f" It cannot tell all of {own.played!r:.200} apart. Give it no more"
            " missions and scenarios than it had, or start a new run."
        )
    scenarios = list(trained)
    missions = [list(names) for names in trained.values()]
    for (scenario, mission), (place, number) in matches.items():
        scenarios[place] = scenario
        missions[place][number] = mission
    numbering = Numbering(dict(zip(scenarios, missions, strict=True)), own.played)
    return NumberedEnv(env, _renumbering(env, own, trained, matches), numbering)


def taking_trained_numbers(policy: Policy) -> Policy:
    """`policy`, or a view of it if it was loaded for an env with other numbers."""
    if getattr(policy, "env_missions", None) is None:
        return policy
    view = copy.copy(policy)
    vars(view)["env_missions"] = None
    return view


def with_trained_numbers(policy: Act, env: EnvBase, trained: MissionNames) -> Act:
    """`policy`, ready for `env`. It may get one number for missions that the env tells apart."""
    policy = taking_trained_numbers(policy)
    layer = Renumbering.of(env, trained)
    return policy if layer is None else partial(layer.play, policy)


def trained_entries(env: EnvBase, trained: MissionNames) -> Callable[[Batch], dict[Key, Tensor]]:
    """A function from a state of `env` to the entries that such a policy is to see otherwise."""
    layer = Renumbering.of(env, trained)
    return layer.entries if layer else lambda state: {}
