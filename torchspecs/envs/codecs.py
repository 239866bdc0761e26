"""Moves observations and actions between Gymnasium spaces and arrays."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from torch import Tensor
from torchrl import data as specs

from torchspecs.errors import SpecError
from torchspecs.masks.discovery.names import is_certain
from torchspecs.spec.actions import ActionSpec, parts_of
from torchspecs.spec.batch import Key, as_key, as_path
from torchspecs.spec.parts import ActionPart, Path
from torchspecs.spec.read_spaces import refuse_old_gym
from torchspecs.spec.write_spaces import native_values, nest
from torchspecs.torchrl.internals.core import fits_a_spec

# NumPy arrays, or tensors, by their key in a tensordict.
Arrays = dict[Key, Any]
Shape = tuple[int, ...]

_RESERVED = {"action", "reward", "done", "terminated", "truncated", "next"}
_WIDER = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}


class LeafCodec:
    """One entry of an observation, as arrays that fit its spec. `policy.act` reads with it too.

    Args:
        start: The simulator's value for category 0, unless that is 0.
        advice: What a message tells the user to do.
    """

    def __init__(
        self, key: Key, spec: specs.TensorSpec, start: ArrayLike | None, advice: str
    ) -> None:
        self.key = key
        self.spec = spec
        self.shape = tuple(spec.shape)
        known = torch.float32 if spec.dtype == torch.bfloat16 else spec.dtype  # NumPy has none.
        self.dtype = torch.empty(0, dtype=known, device="cpu").numpy().dtype
        self.start = None if start is None else np.asarray(start)
        self._advice = advice

    def read(self, values: object, size: int) -> np.ndarray:
        """A new `[size, *shape]` array from one value per row."""
        try:
            given = np.array(values, order="C")
            array = given if given.dtype == self.dtype else self._cast(given)
        except SpecError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            raise SpecError(
                f"the observation {self.key!r} does not fit its space, of shape"
                f" {list(self.shape)}: {error}. {self._advice}."
            ) from error
        shape = (size, *self.shape)
        if array.shape != shape:
            if not _same_layout(array.shape, shape):
                raise _other_shape(self.key, array.shape[1:], self.shape, self._advice)
            array = array.reshape(shape)
        return array if self.start is None else array - self.start

    @np.errstate(all="ignore")
    def _cast(self, given: np.ndarray) -> np.ndarray:
        """`given` in our dtype. Floats may be rounded; any other change of a value raises."""
        kind = given.dtype.kind
        array = given.astype(self.dtype)
        if kind == "b" or (self.dtype.kind == "f" and kind != "O"):
            return array
        # NumPy turns None into NaN.
        lost = given == np.array(None) if self.dtype.kind == "f" else array != given
        if np.count_nonzero(lost):
            scale = self.dtype == np.uint8 and kind == "f" and given.max() <= 1
            raise SpecError(
                f"the observation {self.key!r} holds {given[lost][0]}, which does not fit its"
                f" space, of dtype {self.dtype}. {self._advice}, or convert the values"
                f"{': for pixels in 0..1, multiply by 255 and round' if scale else ''}."
            )
        return array


class ObservationCodec:
    """An observation space as tensordict entries.

    A dict's keys become entries of their own, less `"action_mask"`; anything else goes under
    `"observation"`. Discrete values count from 0.
    """

    def __init__(self, space: spaces.Space) -> None:
        self._leaves = list(_leaves(space, (), () if isinstance(space, spaces.Dict) else None))

    def spec(self) -> specs.Composite:
        """One observation's spec."""
        return specs.Composite({leaf.key: leaf.spec.clone() for _, leaf in self._leaves})

    def stack(self, observations: Sequence[Any]) -> Arrays:
        """New `[len(observations), ...]` arrays from one observation per env or agent."""
        arrays = {}
        for path, leaf in self._leaves:
            values = observations
            for step in path:
                values = [value[step] for value in values]
            arrays[leaf.key] = leaf.read(values, len(values))
        return arrays

    def store(self, observation: object, arrays: Arrays, row: int) -> None:
        """Write one observation into a row of each array."""
        for path, leaf in self._leaves:
            value = _at(observation, path)
            fits = type(value) is np.ndarray and value.shape == leaf.shape
            if not (fits and value.dtype == leaf.dtype and leaf.start is None):
                value = leaf.read([value], 1)[0]
            arrays[leaf.key][row] = value

    def read_batch(self, batch: object, size: int) -> Arrays:
        """New `[size, ...]` arrays from a vector env's batch of observations."""
        return {leaf.key: leaf.read(_at(batch, path), size) for path, leaf in self._leaves}


def _at(value: Any, path: Path) -> Any:
    for step in path:
        value = value[step]
    return value


def leading_axes(found: Shape, shape: Shape, key: Key, advice: str) -> Shape:
    """The axes of a batch of any size, in front of one observation's `shape`."""
    depth = len(found) - len(shape)
    if depth >= 0 and found[depth:] == shape:
        return found[:depth]
    if _same_layout(found, shape):
        return ()
    raise _other_shape(key, found, shape, advice)


def _other_shape(key: Key, found: Shape, shape: Shape, advice: str) -> SpecError:
    if sorted(found[-len(shape) :]) == sorted(shape):
        advice = f"Its axes look swapped. {advice}, or transpose it"
    return SpecError(
        f"the observation {key!r} has shape {list(found)}; expected {list(shape)}, after any batch"
        f" axes. {advice}."
    )


@cache
def _same_layout(given: Shape, expected: Shape) -> bool:
    """Whether a reshape only merges neighbouring axes, or only splits them, and so mixes none."""
    ours, theirs = (list(accumulate(shape, operator.mul, initial=1)) for shape in (given, expected))
    return ours[-1] == theirs[-1] and (set(ours) <= set(theirs) or set(theirs) <= set(ours))


def _leaves(
    space: Any, path: Path, names: tuple[str, ...] | None
) -> Iterator[tuple[Path, LeafCodec]]:
    refuse_old_gym(space, "the observation space")
    names = ("observation",) if names is None else names
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for step, child in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            if (not names and step in _RESERVED) or not fits_a_spec(str(step)):
                raise SpecError(
                    f"the observation {step!r} has a name that TorchRL keeps for itself. Rename it,"
                    " for instance with gymnasium.wrappers.TransformObservation."
                )
            if not names and step == "active":
                raise SpecError(
                    "the env has an observation named 'active', the key that says who acts. Rename"
                    " it, for instance with gymnasium.wrappers.TransformObservation."
                )
            # A list of legal actions has no fixed length, so it becomes the mask and nothing else.
            listed = isinstance(child, spaces.Sequence) and is_certain(step)
            if path or not (step == "action_mask" or listed):
                yield from _leaves(child, (*path, step), (*names, str(step)))
        return
    spec = _leaf_spec(space, names)
    start = space.start if np.any(getattr(space, "start", 0)) else None
    yield path, LeafCodec(as_key(names), spec, start, "Correct the env's observation_space")


def _leaf_spec(space: object, names: tuple[str, ...]) -> specs.TensorSpec:
    if isinstance(space, spaces.Discrete):
        return specs.Categorical(int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return specs.MultiCategorical(torch.tensor(space.nvec.tolist()), torch.Size(space.shape))
    if isinstance(space, spaces.MultiBinary):
        return specs.Binary(shape=torch.Size(space.shape))
    if not isinstance(space, spaces.Box):
        raise SpecError(
            f"the observation {'.'.join(names)!r} is a {type(space).__name__}, which has no fixed"
            " tensor form. Drop or encode it first, for instance with"
            " gymnasium.wrappers.FilterObservation."
        )
    name = _WIDER.get(str(space.dtype), str(space.dtype))
    shape = torch.Size(space.shape)
    dtype = getattr(torch, name)
    if dtype == torch.bool:
        return specs.Categorical(2, shape, dtype=dtype)
    # Half-open boxes too: TorchRL's Bounded draws NaN from them.
    if not (np.isfinite(space.low).all() and np.isfinite(space.high).all()):
        return specs.Unbounded(shape, dtype=dtype)
    low, high = (torch.from_numpy(np.array(bound, name)) for bound in (space.low, space.high))
    return specs.Bounded(low, high, shape, dtype=dtype)


def as_array(values: Any) -> np.ndarray:
    """An entry of `Arrays` as a NumPy array, on the same memory where that is possible."""
    return values if type(values) is np.ndarray else torch.as_tensor(values).numpy(force=True)


def _native_rows(part: ActionPart, stored: Tensor) -> list[object]:
    if part.is_python_int and not part.start and stored.dtype == torch.int64 and stored.ndim <= 1:
        return stored.tolist() if stored.ndim else [stored.item()]
    array = native_values(part, as_array(stored).reshape(-1, *part.shape))
    if part.is_python_int:
        return array.tolist()
    return list(array) if part.shape else [np.asarray(number) for number in array]


class ActionCodec:
    """An action space, part by part, under `"action"` or `keys`; and the way back to its values."""

    def __init__(self, space: object, keys: Sequence[Key] = ()) -> None:
        self.action_spec = ActionSpec.of(space)
        self.parts = parts_of(self.action_spec)
        self.keys = list(keys) or [as_key(("action", *map(str, p.path))) for p in self.parts]
        for name in (name for key in self.keys for name in as_path(key) if not fits_a_spec(name)):
            raise SpecError(
                f"the action {name!r} has a name that TorchRL keeps for itself. Rename it."
            )

    def spec(self) -> specs.Composite:
        """One agent's spec."""
        return specs.Composite(action=self.action_spec.to_torchrl())

    def _arrays(self, actions: Mapping[Key, Tensor]) -> list[np.ndarray]:
        return [
            native_values(part, as_array(actions[key]).reshape(-1, *part.shape))
            for key, part in zip(self.keys, self.parts, strict=True)
        ]

    def batch(self, actions: Mapping[Key, Tensor]) -> Any:
        """The actions as a vector env takes them."""
        return nest([(p.path, a) for p, a in zip(self.parts, self._arrays(actions), strict=True)])

    def shaped(self, actions: Mapping[Key, Tensor], leading: Shape) -> object:
        """`batch` with these leading axes. With none, a `Discrete` action is an int."""
        first = self.parts[0]
        if not (leading or first.path) and first.is_python_int:
            return _native_rows(first, actions[self.keys[0]])[0]
        leaves = []
        for part, rows in zip(self.parts, self._arrays(actions), strict=True):
            array = rows.reshape(leading + part.shape)
            is_int = not (array.ndim or part.is_continuous or part.is_integer_box)
            leaves.append((part.path, int(array) if is_int else array))
        return nest(leaves, lambda items: {str(name): value for name, value in items})

    def by_kind(self, actions: Mapping[Key, Tensor]) -> tuple[np.ndarray, np.ndarray]:
        """The continuous actions as float32 and the discrete ones as int32, each `[rows, n]`."""
        flat = [array.reshape(len(array), -1) for array in self._arrays(actions)]
        continuous = [flat[0][:, :0]]
        discrete = [flat[0][:, :0]]
        for part, array in zip(self.parts, flat, strict=True):
            (continuous if part.is_continuous else discrete).append(array)
        return np.hstack(continuous).astype(np.float32), np.hstack(discrete).astype(np.int32)

    def each(self, actions: Mapping[Key, Tensor]) -> list[object]:
        """One native action per env or agent."""
        if not self.parts[0].path:
            return _native_rows(self.parts[0], actions[self.keys[0]])
        pairs = zip(self.parts, self.keys, strict=True)
        columns = [_native_rows(part, actions[key]) for part, key in pairs]
        paths = [part.path for part in self.parts]
        return [nest(list(zip(paths, row, strict=True))) for row in zip(*columns, strict=True)]
