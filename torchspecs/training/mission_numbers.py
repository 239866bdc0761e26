"""Lets a policy play missions that are numbered otherwise than in its training."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase

from torchspecs.actions.groups import groups_of
from torchspecs.errors import RunError
from torchspecs.missions.scenarios import Scenario, read_scenarios
from torchspecs.training.rollouts import Policy


def with_trained_numbers(policy: Policy, env: Any, trained: Mapping[str, Any] | None) -> Policy:
    """`policy`, shown each of `env`'s missions under the number that its name had in training."""
    if not trained:
        return policy
    before = read_scenarios(trained.get("missions"), trained.get("scenarios"))
    width = max(len(scenario.missions) for scenario in env.scenarios)
    table = torch.zeros(len(env.scenarios), width, 2, dtype=torch.int64, device=env.device)
    for index, scenario in enumerate(env.scenarios):
        table[index, : len(scenario.missions)] = torch.tensor(_numbers(scenario, index, before))
    keys = [(group.key("scenario"), group.key("mission")) for group in groups_of(env).values()]

    def play(td: TensorDictBase) -> TensorDictBase:
        seen = td.copy()
        for scenario, mission in keys:
            numbers = table[td.get(scenario, 0), td.get(mission)]
            seen.set(scenario, numbers[..., 0]).set(mission, numbers[..., 1])
        return td.update(policy(seen).exclude(*(key for pair in keys for key in pair)))

    return play


def _numbers(scenario: Scenario, index: int, before: tuple[Scenario, ...]) -> list[tuple[int, int]]:
    """The trained `(scenario, mission)` numbers. An unknown name keeps its position."""
    names = [known.name for known in before]
    number = names.index(scenario.name) if scenario.name in names else min(index, len(names) - 1)
    known = {name: i for i, name in enumerate(before[number].missions)}
    if new := {name: i for i, name in enumerate(scenario.missions) if name not in known}:
        problem = (
            f"the policy takes a mission's number as an input, and was trained on"
            f" {list(known)!r:.200}, not on {list(new)!r:.200}."
        )
        if max(new.values()) >= len(known):
            raise RunError(f"{problem} Give at most {len(known)} missions, or train on these.")
        warnings.warn(f"{problem} Those are numbered by position in the file.", stacklevel=2)
    return [(number, (known | new)[name]) for name in scenario.missions]
