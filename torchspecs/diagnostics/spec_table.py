"""An env's specs, as rows of text."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from torchrl.envs import EnvBase

from torchspecs.actions.groups import Group, groups_of
from torchspecs.actions.limits import limit_keys
from torchspecs.actions.parts import ActionPart
from torchspecs.diagnostics.observation_picture import describe_observations
from torchspecs.masking.action_spec import mask_info
from torchspecs.observations.selection import dotted, one_spec


class SpecRow(NamedTuple):
    """One entry of a tensordict."""

    group: str
    key: str
    shape: str
    dtype: str
    role: str


def spec_rows(env: EnvBase) -> Iterator[SpecRow]:
    """Each group's observations, actions and masks, with one agent's shapes."""
    groups, seen = groups_of(env), describe_observations(env)
    for name, group in groups.items():
        label = f"{name} x{group.agent_shape[0]}" if group.agent_shape else name or "(one agent)"
        for row in seen:
            owner = next((other for other in groups if row.name.startswith(f"{other}.")), None)
            if owner == name or (owner is None and name == next(iter(groups))):
                role = f"{row.network} input" if row.network else "for rules and hooks"
                yield SpecRow(label, row.name, str(row.shape), row.dtype, role)
        for key, part in zip(group.action_keys, group.parts, strict=True):
            yield SpecRow(label, dotted(key), str(part.shape), part.dtype, _action_role(part))
        yield from _limit_rows(env, group, label)


def _action_role(part: ActionPart) -> str:
    if part.is_continuous:
        return f"action in [{min(part.low):g}, {max(part.high):g}]"
    runs = [(size, len(list(same))) for size, same in groupby(part.branches)]
    sizes = ", ".join(f"{size} (x{count})" if count > 1 else str(size) for size, count in runs)
    return f"action, one of {sizes}"


def _limit_rows(env: EnvBase, group: Group, label: str) -> Iterator[SpecRow]:
    filler = " (all allowed)" if group.name in mask_info(env).unmasked else ""
    for key, role in zip(limit_keys(group), (f"mask{filler}", "joint mask", "bounds"), strict=True):
        if key in env.observation_spec.keys(True):
            spec = one_spec(env, key, group)
            dtype = str(spec.dtype).removeprefix("torch.")
            yield SpecRow(label, dotted(key), str(tuple(spec.shape)), dtype, role)
