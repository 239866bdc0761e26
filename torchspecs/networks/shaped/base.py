"""What `CandidateNet` and `GridNet` share: how they are called, and their context."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.data import TensorSpec

from torchspecs._arguments import whole_number
from torchspecs._devices import device_of
from torchspecs.errors import SetupError
from torchspecs.networks.encoder import IMAGE_FEATURES, ImageEncoder
from torchspecs.networks.inputs import VectorFeatures, image_inputs, input_specs
from torchspecs.spec.batch import Batch, as_path
from torchspecs.spec.groups import Group, pick_group
from torchspecs.spec.spec import Spec
from torchspecs.storage.whole import SavedWhole, mark_built

# Where a tensordict of normalised observations holds them as the env gave them.
RAW = "raw_observations"
Values = Mapping[NestedKey, Tensor]
# A net takes one state with all its observations, or one tensor for each.
Given: TypeAlias = Tensor | TensorDictBase | Batch


class Seen(NamedTuple):
    """A network's inputs, each with one leading axis. `scaled` are `raw` once normalised."""

    raw: Values
    scaled: Values
    mask: Tensor | None


class ShapedNet(SavedWhole):
    """Maps a tensordict, or one tensor per key of `in_keys`, to one output per action.

    Attributes:
        in_keys: The observations that it reads.
        kind: Its name for `train`.
        flag_planes: The observations of 0 and 1 that are to be normalised all the same.
        layout: Which observation plays which part, in built-in types that a run folder can store.
        shared_axes: By key, the axes along which values share their statistics.
    """

    kind: str
    reads_mask: bool
    flag_planes: Sequence[NestedKey]
    layout: Any
    shared_axes: dict[NestedKey, tuple[int, ...]]

    def _read_specs(
        self, spec: Spec, group: NestedKey | None, hidden: Sequence[int]
    ) -> tuple[Group, dict[NestedKey, TensorSpec]]:
        chosen = pick_group(spec.groups, group)
        inputs = input_specs(spec, chosen, with_mission=True)
        sizes = hidden if isinstance(hidden, list | tuple) else [hidden]
        self.hidden = tuple(whole_number("a size in hidden", n, 1, 65_536) for n in sizes or [0])
        self.in_keys = list(inputs)
        self._mask_key = chosen.mask_key
        self._shapes = {key: tuple(leaf.shape) for key, leaf in inputs.items()}
        return chosen, inputs

    def _set_up(self, spec: Spec, group: Group, layout: Any, *, acts: bool) -> None:
        self._build(spec, group, layout, acts=acts)
        self.to(spec.device)
        mark_built(self, spec, group=group.name, layout=layout, hidden=self.hidden, acts=acts)

    def _build(self, spec: Spec, group: Group, layout: Any, *, acts: bool) -> None:
        """Create the layers. Without `acts`, only those that `summary_of` needs."""
        raise NotImplementedError

    def _outputs(self, seen: Seen) -> Tensor:
        raise NotImplementedError

    def _summary(self, seen: Seen) -> Tensor:
        raise NotImplementedError

    def _may_grow(self, key: NestedKey) -> int | None:
        """The axis of this observation that may have any length."""
        return None

    def forward(
        self, *given: Given, mask: Tensor | None = None, _raw: Sequence[Tensor] | None = None
    ) -> Tensor:
        """`[..., outputs]`."""
        # A policy that normalises the inputs also passes them as the env gave them.
        seen, leading = self._seen(given, mask, _raw)
        return _unflattened(self._outputs(seen), leading)

    def _places_and_masks(self, seen: Seen) -> dict[int, tuple[Tensor, Tensor]]:
        """By branch with extra actions, the arguments of its `ExtraActions.weigh`."""
        raise NotImplementedError

    def _counted_rows(self, batch: Batch) -> dict[NestedKey, tuple[Tensor, Tensor]]:
        return {}

    def _seen(
        self, given: Sequence[Given], mask: Tensor | None, raw: Sequence[Tensor] | None
    ) -> tuple[Seen, torch.Size]:
        """The inputs with one leading axis, and the leading shape that they came in."""
        if len(given) == 1 and isinstance(given[0], TensorDictBase | dict):
            state = given[0]
            if mask is None:
                mask = state.get(self._mask_key, None)
            if state.get((RAW, *as_path(self.in_keys[0])), None) is not None:
                raw = [state[(RAW, *as_path(key))] for key in self.in_keys]
            given = [state.get(key, None) for key in self.in_keys]
        inputs = [value for value in given if isinstance(value, Tensor)]
        if not len(given) == len(inputs) == len(self.in_keys):
            raise SetupError(
                f"a {type(self).__name__} takes the env's root tensordict, or one tensor for each"
                f" of {self.in_keys}."
            )
        axes = inputs[0].ndim - len(self._shapes[self.in_keys[0]])
        leading = inputs[0].shape[:axes]
        if not torch.jit.is_tracing():
            self._check_shapes(inputs, tuple(leading))

        def flat(values: Sequence[Tensor]) -> Values:
            pairs = zip(self.in_keys, values, strict=True)
            return {key: _flat(value, len(leading)) for key, value in pairs}

        scaled = flat(inputs)
        mask = _flat(mask, len(leading)).bool() if mask is not None and self.reads_mask else None
        return Seen(scaled if raw is None else flat(raw), scaled, mask), leading

    def _check_shapes(self, given: Sequence[Tensor], leading: tuple[int, ...]) -> None:
        for (key, shape), value in zip(self._shapes.items(), given, strict=True):
            found = list(value.shape)
            expected = [*leading, *shape]
            if (axis := self._may_grow(key)) is not None and len(found) == len(expected):
                expected[len(leading) + axis] = found[len(leading) + axis]
            if found != expected:
                raise SetupError(
                    f"{key!r} has shape {found}; expected {expected}, as in the env that this"
                    f" {type(self).__name__} was built for."
                )


def shaped_net(
    cls: type[ShapedNet],
    spec: Spec,
    group: Group,
    layout: Any,
    hidden: Sequence[int],
    *,
    acts: bool = True,
) -> ShapedNet:
    """The network with a known layout. Without `acts` it gives only a summary."""
    net = cls.__new__(cls)
    nn.Module.__init__(net)
    net._read_specs(spec, group.name, hidden)
    net._set_up(spec, group, layout, acts=acts)
    return net


def summary_of(
    net: ShapedNet, *given: Given, mask: Tensor | None = None, _raw: Sequence[Tensor] | None = None
) -> Tensor:
    """`[..., hidden[-1]]` features of the whole state, for a critic."""
    seen, leading = net._seen(given, mask, _raw)
    return _unflattened(net._summary(seen), leading)


def require_inputs(net: ShapedNet, spec: Spec, group: Group) -> None:
    """Raise unless the group has the observations that `net` was built for."""
    if set(inputs := input_specs(spec, group, with_mission=True)) != set(net.in_keys):
        raise SetupError(
            f"this {type(net).__name__} reads {net.in_keys}, and the env offers {list(inputs)}."
            " Build it on the env with its missions and selected observations, or let `train`"
            f' build it: network="{net.kind}".'
        )


def counted_rows(net: ShapedNet, batch: Batch) -> dict[NestedKey, tuple[Tensor, Tensor]]:
    """By table, its allowed rows and its rows that are not blank, each `[states, rows]`."""
    return net._counted_rows(batch)


def weigh_orders(net: ShapedNet, batch: Batch) -> None:
    """Show a batch to each of the net's `ExtraActions`, until they have seen enough."""
    gates = getattr(net, "extra_actions", {})
    if any(gate.wants_evidence for gate in gates.values()):
        batch = batch.to(device_of(net))
        seen, leading = net._seen([batch], None, None)
        mask = _flat(batch[net._mask_key], len(leading)).bool()
        for branch, (places, own) in net._places_and_masks(seen._replace(mask=mask)).items():
            gates[str(branch)].weigh(places.nan_to_num(0, 0, 0), own)


def _flat(value: Tensor, axes: int) -> Tensor:
    return value.flatten(0, axes - 1) if axes else value.unsqueeze(0)


def _unflattened(value: Tensor, leading: torch.Size) -> Tensor:
    return value if len(leading) == 1 else value.reshape(*leading, value.shape[-1])


class Context(nn.Module):
    """The other observations as a list of `[states, size]` features."""

    def __init__(self, spec: Spec, group: Group, inputs: Mapping[NestedKey, TensorSpec]) -> None:
        super().__init__()
        images = {key: found for key, found in image_inputs(spec, group).items() if key in inputs}
        vectors = {key: leaf for key, leaf in inputs.items() if key not in images}
        self._image_keys = list(images)
        self._vector_keys = list(vectors)
        self.cnns = nn.ModuleList(map(ImageEncoder, images.values()))
        self.vectors = VectorFeatures(vectors)
        self.size = self.vectors.size + IMAGE_FEATURES * len(images)

    def forward(self, values: Values) -> list[Tensor]:
        features = [cnn(values[key]) for cnn, key in zip(self.cnns, self._image_keys, strict=True)]
        if self._vector_keys:
            features.append(self.vectors(*(values[key] for key in self._vector_keys)))
        return features
