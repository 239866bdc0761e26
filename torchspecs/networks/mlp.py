"""Default networks, sized from an env's specs. The agents of a group share their parameters."""

from collections.abc import Sequence
from itertools import pairwise
from typing import cast

from torch import Tensor, nn

from torchspecs.kernels.layers import run_layers
from torchspecs.networks.encoder import ObservationEncoder, orthogonal
from torchspecs.networks.inputs import (
    CategoryLayer,
    VectorFeatures,
    category_sizes,
    image_inputs,
    input_specs,
)
from torchspecs.spec.batch import Key
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec

DEFAULT_HIDDEN = (64, 64)


def output_size(group: Group) -> int:
    """A logit for each discrete choice, then a location and a scale per continuous action."""
    return group.spec.mask_size + 2 * group.spec.continuous_size


def mlp(in_size: int, hidden: Sequence[int], out_size: int, out_gain: float) -> nn.Sequential:
    """Tanh layers with orthogonal weights. A small `out_gain` starts a policy near uniform."""
    sizes = [in_size, *hidden]
    layers = nn.Sequential()
    for pair in pairwise(sizes):
        layers.extend([orthogonal(nn.Linear(*pair)), nn.Tanh()])
    return layers.append(orthogonal(nn.Linear(sizes[-1], out_size), out_gain))


def default_encoder(spec: Spec, group: Group) -> tuple[list[Key], nn.Module, int]:
    """The keys that a group's network reads, a module from them to a vector, and its size."""
    if image_inputs(spec, group) or spec.selection.images or spec.selection.vectors:
        encoder = ObservationEncoder(spec, group=group.name)
        return encoder.in_keys, encoder, encoder.out_features
    inputs = input_specs(spec, group, with_mission=True)
    features = VectorFeatures(inputs)
    return list(inputs), features, features.size


class DefaultNetwork(nn.Module):
    """An encoder and an MLP: maps one tensor per key of `in_keys` to `[..., out_size]`."""

    def __init__(
        self,
        spec: Spec,
        group: Group,
        out_size: int,
        hidden: Sequence[int] = DEFAULT_HIDDEN,
        out_gain: float = 0.01,
    ) -> None:
        super().__init__()
        self.in_keys, self.encoder, size = default_encoder(spec, group)
        self.head = mlp(size, hidden, out_size, out_gain)
        inputs = input_specs(spec, group, with_mission=True)
        if isinstance(self.encoder, VectorFeatures) and all(map(category_sizes, inputs.values())):
            self.encoder = CategoryLayer(inputs, cast(nn.Linear, self.head.pop(0)))
        self.to(spec.device)

    def forward(self, *observations: Tensor) -> Tensor:
        return run_layers(self.head, self.encoder(*observations))
