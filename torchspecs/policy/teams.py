"""Teams whose agents have unequal spaces, and are therefore in several groups."""

from tensordict import NestedKey
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase

from torchspecs.networks.inputs import image_inputs, input_specs
from torchspecs.networks.normalization import readings_of
from torchspecs.observations.selection import one_spec
from torchspecs.spec.env_specs import native_forms
from torchspecs.spec.groups import Group, groups_of


def team_groups(env: EnvBase, group: Group) -> list[Group]:
    """The groups of `group`'s team, itself included, in the env's order."""
    teams = {name: form.team for name, form in native_forms(env).items()}
    own = teams.get(group.name)
    if own is None:
        return [group]
    return [other for name, other in groups_of(env).items() if teams.get(name) == own]


def teammate_specs(env: EnvBase, group: Group) -> dict[NestedKey, TensorSpec]:
    """What the team's other groups observe, less images, each with one env's spec."""
    return {
        key: one_spec(env, key, None)
        for other in _other_groups(env, group)
        for key in _vector_keys(env, other)
    }


def teammate_readings(env: EnvBase, group: Group) -> dict[NestedKey, TensorSpec]:
    """Those of `teammate_specs` that a normaliser standardises."""
    readings: dict[NestedKey, TensorSpec] = {}
    for other in _other_groups(env, group):
        keys = _vector_keys(env, other)
        measured = readings_of(env, other, keys, integers=True)
        readings |= {key: one_spec(env, key, None) for key in keys if key in measured}
    return readings


def _other_groups(env: EnvBase, group: Group) -> list[Group]:
    return [other for other in team_groups(env, group) if other.name != group.name]


def _vector_keys(env: EnvBase, group: Group) -> list[NestedKey]:
    images = image_inputs(env, group)
    return [key for key in input_specs(env, group, with_mission=True) if key not in images]
