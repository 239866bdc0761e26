"""An env's specs, as rows of text."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from tensordict import NestedKey
from torchrl.envs import EnvBase

from torchspecs.networks.inputs import image_inputs, input_specs
from torchspecs.observations.selection import dotted
from torchspecs.spec.groups import Group
from torchspecs.spec.parts import ActionPart
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.masking.action_spec import mask_info
from torchspecs.torchrl.spec import tensor_spec_of

_UNSEEN = "for rules and hooks"


class SpecRow(NamedTuple):
    """One entry of a tensordict."""

    group: str
    key: str
    shape: str
    dtype: str
    role: str


def spec_rows(env: EnvBase) -> Iterator[SpecRow]:
    """Each group's observations, actions and masks, with one agent's shapes."""
    spec = tensor_spec_of(env)
    groups = list(spec.groups.values())
    for group in groups:
        name = group.name
        label = f"{name} x{group.agent_shape[0]}" if group.agent_shape else name or "(one agent)"
        offered = spec.offered_keys(group.prefix)
        inputs = input_specs(spec, group, with_mission=True) if offered else {}
        images = image_inputs(spec, group) if offered else {}
        roles = dict.fromkeys(inputs, "mlp input") | dict.fromkeys(images, "cnn input")
        for key in dict.fromkeys([*inputs, *offered]):
            yield _row(spec, label, key, group, roles.get(key, _UNSEEN))
        if group is groups[0] and all(each.prefix for each in groups):
            yield from (_row(spec, label, key, None, _UNSEEN) for key in spec.offered_keys(()))
        for key, part in zip(group.action_keys, group.parts, strict=True):
            yield SpecRow(label, dotted(key), str(part.shape), part.dtype, _action_role(part))
        mask = "mask (all allowed)" if name in mask_info(env).unmasked else "mask"
        for key, role in zip(group.limit_keys, (mask, "joint mask", "bounds"), strict=True):
            if key in spec.observation_spec.keys(True):
                yield _row(spec, label, key, group, role)


def _action_role(part: ActionPart) -> str:
    if part.is_continuous:
        return f"action in [{min(part.low):g}, {max(part.high):g}]"
    runs = [(size, len(list(same))) for size, same in groupby(part.branches)]
    sizes = ", ".join(f"{size} (x{count})" if count > 1 else str(size) for size, count in runs)
    return f"action, one of {sizes}"


def _row(spec: Spec, label: str, key: NestedKey, group: Group | None, role: str) -> SpecRow:
    leaf = spec.observation(key, group)
    dtype = str(leaf.dtype).removeprefix("torch.")
    return SpecRow(label, dotted(key), str(tuple(leaf.shape)), dtype, role)
