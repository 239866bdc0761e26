"""Which observations a network sees, and how they become one vector."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding
from torchrl import data as specs

from torchspecs._compat.torch import is_eager
from torchspecs.errors import SetupError, SpecError
from torchspecs.observations.image_layout import ImageLayout
from torchspecs.observations.selection import MISSIONS, dotted, is_under
from torchspecs.spec.batch import Batch, Key, as_path
from torchspecs.spec.branches import branch_layout
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec


def input_specs(
    spec: Spec, group: Group, *, with_mission: bool = False
) -> dict[Key, specs.TensorSpec]:
    """The observations that a group's network sees, each with one agent's spec.

    These are the ones that `select_observations` chose, or else all of the group's.
    """
    selection = spec.selection
    offered = set(spec.observation_spec.keys(True, True))
    chosen = [*selection.images, *selection.vectors, *selection.stackings]
    if lost := [key for key in chosen if key not in offered]:
        raise SetupError(
            f"{dotted(lost[0])!r} was selected, and a later transform has removed or renamed it."
            " Call select_observations after that transform."
        )
    own = spec.observation_keys(group.prefix)
    depth = len(group.prefix)
    keys = spec.input_keys(group)
    if with_mission:
        keys += [key for key in own if as_path(key)[depth] in MISSIONS and key not in keys]
    if not keys:
        raise SpecError(
            f"group {group.name!r} has no observation of its own. Pass a tensordict module as"
            " `net`, which names the keys it reads."
        )
    return {key: spec.observation(key, group) for key in keys}


def step_specs(spec: Spec, group: Group) -> dict[Key, specs.TensorSpec]:
    """The group's inputs without the axis of `vector_stack`, which is no row and no board side."""
    stacked = spec.selection.stackings
    inputs = input_specs(spec, group, with_mission=True)
    return {key: leaf[0] if key in stacked else leaf for key, leaf in inputs.items()}


def image_inputs(spec: Spec, group: Group) -> dict[Key, ImageLayout]:
    """The group's inputs that are images."""
    selection = spec.selection
    inputs = input_specs(spec, group, with_mission=True).items()
    return {key: layout for key, leaf in inputs if (layout := selection.image_layout(key, leaf))}


def image_refusal(images: Mapping[Key, ImageLayout], reason: str) -> SetupError:
    """The error for a network that takes only vectors and would be given one of `images`."""
    key, layout = next(iter(images.items()))
    return SetupError(
        f"{dotted(key)!r} is an image of shape {list(layout.shape)}, and {reason}. Start the net"
        " with ts.ObservationEncoder(env), leave `net` out, or select only mlp_keys."
    )


def same_layout(given: Sequence[int], expected: Sequence[int]) -> bool:
    """Whether a reshape only merges neighbouring axes, or only splits them, and so mixes none."""
    ours, theirs = (list(accumulate(shape, operator.mul, initial=1)) for shape in (given, expected))
    return ours[-1] == theirs[-1] and (set(ours) <= set(theirs) or set(theirs) <= set(ours))


class InputShapes:
    """Refuses the inputs that a net could take in silence, or fail on without saying why."""

    def __init__(self, spec: Spec, group: Group, keys: Iterable[Key]) -> None:
        offered = dict(spec.observation_spec.items(True, True))
        self._group = group
        self._shapes = {key: tuple(offered[key].shape) for key in keys if key in offered}

    def check(self, state: Batch) -> None:
        """Raise for swapped axes, or for one agent's observation in place of its group's.

        Another size is left to the net, which may take any.
        """
        for key, expected in self._shapes.items():
            value = state.get(key)
            is_odd = isinstance(value, Tensor) and value.shape != state.batch_size + expected
            if (is_odd or value is None) and is_eager():
                self._look_closer(state, key, expected)

    def check_sizes(self, state: Batch) -> None:
        """Raise for an observation of another size than its spec's, once the net has failed."""
        for key, expected in self._shapes.items():
            value = state.get(key)
            if not isinstance(value, Tensor) or -1 in expected:
                continue
            shape = value.shape[len(state.batch_size) :]
            if math.prod(shape) != math.prod(expected):
                raise SpecError(
                    f"the observation {key!r} has shape {list(shape)} in each env, and its spec"
                    f" says {list(expected)}. Correct the env's observation_spec, and build the"
                    " policy on ts.with_mask(env)."
                )

    def _look_closer(self, state: Batch, key: Key, expected: tuple[int, ...]) -> None:
        group = self._group
        shape = tuple(state[key].shape[len(state.batch_size) :]) if key in state else None
        if group.agent_shape and is_under(key, group.prefix):
            name = as_path(key)[len(group.prefix)]
            at_root = shape is None and any(as_path(other)[0] == name for other in state)
            if at_root or shape == expected[len(group.agent_shape) :]:
                found = "is at the root" if shape is None else f"has shape {list(shape)}"
                raise SpecError(
                    f"the observation {key!r} {found}; expected shape {list(expected)} in each env,"
                    f" with the agent axis of {group}, {list(group.agent_shape)}, first. For one"
                    " agent's observation, call policy.act(observation, mask)."
                )
        if shape and math.prod(shape) == math.prod(expected) and not same_layout(shape, expected):
            advice = "Give it that shape"
            if sorted(shape) == sorted(expected):
                advice = "Its axes look swapped: transpose it"
            raise SpecError(
                f"the observation {key!r} has shape {list(shape)} in each env, and its spec says"
                f" {list(expected)}. {advice}, or correct the env's observation_spec."
            )


def category_sizes(spec: specs.TensorSpec) -> tuple[int, ...]:
    """The number of values of each entry of an integer-coded spec; `()` for any other."""
    if isinstance(spec, specs.MultiCategorical):
        return tuple(spec.nvec.expand(spec.shape).flatten().tolist())
    if isinstance(spec, specs.Categorical) and not isinstance(spec, specs.Binary):
        return () if spec.dtype == torch.bool else (int(spec.n),) * math.prod(spec.shape)
    return ()


class VectorFeatures(nn.Module):
    """Concatenates observations into `[..., size]` floats, with categories as one-hot vectors."""

    _like: Tensor

    def __init__(self, inputs: Mapping[Key, specs.TensorSpec]) -> None:
        super().__init__()
        self._shapes = [tuple(spec.shape) for spec in inputs.values()]
        self._categories = [category_sizes(spec) for spec in inputs.values()]
        pairs = zip(self._shapes, self._categories, strict=True)
        self.size = sum(sum(sizes) or math.prod(shape) for shape, sizes in pairs)
        # Follows `.to(dtype)`, so that the features match the layers after them.
        self.register_buffer("_like", torch.empty(0), persistent=False)

    @property
    def widths(self) -> list[int]:
        """The number of values in each input."""
        return [math.prod(shape) for shape in self._shapes]

    def forward(self, *observations: Tensor) -> Tensor:
        """Take one tensor per key, in the order of `inputs`."""
        like = self._like
        features = []
        for value, shape, sizes in zip(observations, self._shapes, self._categories, strict=True):
            flat = flattened(value, len(shape))
            if sizes:
                columns = flat.long() + branch_layout(sizes, flat.device)[1]
                flat = like.new_zeros(*flat.shape[:-1], sum(sizes)).scatter(-1, columns, 1.0)
            features.append(as_dtype(flat, like.dtype))
        return features[0] if len(features) == 1 else torch.cat(features, dim=-1)


class CategoryLayer(nn.Module):
    """A linear layer on one-hot inputs, computed as a sum of one embedding per category."""

    def __init__(self, inputs: Mapping[Key, specs.TensorSpec], dense: nn.Linear) -> None:
        super().__init__()
        self._dims = [len(spec.shape) for spec in inputs.values()]
        self._sizes = tuple(size for spec in inputs.values() for size in category_sizes(spec))
        self.weight = nn.Parameter(dense.weight.detach().T.contiguous())
        self.bias = dense.bias

    def forward(self, *observations: Tensor) -> Tensor:
        """Take one tensor per key, in the order of `inputs`."""
        pairs = zip(observations, self._dims, strict=True)
        flat = [flattened(value, dims).long() for value, dims in pairs]
        if len(self._sizes) == 1:
            return embedding(flat[0].squeeze(-1), self.weight) + self.bias
        rows = torch.cat(flat, dim=-1) + branch_layout(self._sizes, self.weight.device)[1]
        return embedding(rows, self.weight).sum(-2) + self.bias


def flattened(value: Tensor, dims: int) -> Tensor:
    """Flatten the last `dims` axes of `value` into one."""
    if dims == 1:
        return value
    return value.flatten(value.ndim - dims) if dims else value.unsqueeze(-1)


def as_dtype(value: Tensor, dtype: torch.dtype) -> Tensor:
    """`value.to(dtype)`, without the microsecond that it takes to do nothing."""
    return value if value.dtype == dtype else value.to(dtype)
