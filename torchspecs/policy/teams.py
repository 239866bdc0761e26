"""Teams whose agents have unequal spaces, and are therefore in several groups."""

from torchrl.data import TensorSpec

from torchspecs.networks.inputs import image_inputs, input_specs
from torchspecs.networks.normalization import readings_of
from torchspecs.spec.batch import Key
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec


def teammate_specs(spec: Spec, group: Group) -> dict[Key, TensorSpec]:
    """What the team's other groups observe, less images, each with one env's spec."""
    return {
        key: spec.observation(key, None)
        for other in _other_groups(spec, group)
        for key in _vector_keys(spec, other)
    }


def teammate_readings(spec: Spec, group: Group) -> dict[Key, TensorSpec]:
    """Those of `teammate_specs` that a normaliser standardises."""
    readings: dict[Key, TensorSpec] = {}
    for other in _other_groups(spec, group):
        keys = _vector_keys(spec, other)
        measured = readings_of(spec, other, keys, integers=True)
        readings |= {key: spec.observation(key, None) for key in keys if key in measured}
    return readings


def _other_groups(spec: Spec, group: Group) -> list[Group]:
    return [other for other in spec.team(group) if other.name != group.name]


def _vector_keys(spec: Spec, group: Group) -> list[Key]:
    images = image_inputs(spec, group)
    return [key for key in input_specs(spec, group, with_mission=True) if key not in images]
