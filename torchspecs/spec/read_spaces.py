"""Reads the action spaces of other libraries as parts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torchrl import data as specs

from torchspecs.errors import SpecError, unknown_name
from torchspecs.spec.parts import ActionPart, Form, Path, describe_path

MAX_DEPTH = 32
MAX_SIZE = 1_000_000
# Each whole number in a range gets a logit of its own.
_MOST_INTEGERS = 2**16


def read_parts(space: object, path: Path = ()) -> Iterator[ActionPart]:
    """Yield the leaves of a Gymnasium space, a TorchRL spec or a Godot dict, in its own order."""
    if len(path) > MAX_DEPTH:
        raise SpecError(f"{describe_path(path[:3])} is nested more than {MAX_DEPTH} levels deep.")
    refuse_old_gym(space, describe_path(path))
    if isinstance(space, specs.TensorSpec):
        yield from _torchrl_parts(space, path)
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        if not len(space):
            raise SpecError(f"{describe_path(path)} is empty; give it at least one part.")
        for name, child in children:
            if isinstance(space, spaces.Dict):
                _check_name(name, path)
            yield from read_parts(child, (*path, name))
    elif isinstance(space, Mapping):
        for name, entry in space.items():
            _check_name(name, path)
            if isinstance(entry, spaces.Space | specs.TensorSpec):
                yield from read_parts(entry, (*path, name))
            else:
                yield _godot_part(entry, (*path, name))
    else:
        yield _gymnasium_part(space, path)


def refuse_old_gym(space: object, what: str) -> None:
    """Raise for a space of the package that Gymnasium replaced, whose classes have its names."""
    if any(kind.__module__.startswith("gym.spaces") for kind in type(space).__mro__):
        raise SpecError(
            f"{what} is a {type(space).__name__} of the old `gym` package; expected one of"
            " `gymnasium`. Write `from gymnasium import spaces` in place of `from gym import"
            " spaces`."
        )


def _check_name(name: object, path: Path) -> None:
    # A number would be read as a tuple index, and the simulator would get a tuple, not a dict.
    if not isinstance(name, str) or not name:
        raise SpecError(
            f"{describe_path(path)} has the key {name!r:.80}; expected a non-empty string."
            " Rename it, or use a Tuple."
        )


def _flat(values: Any) -> tuple[Any, ...]:
    return tuple(np.asarray(values).ravel().tolist())


def _gymnasium_part(space: Any, path: Path) -> ActionPart:
    dtype = str(getattr(space, "dtype", ""))
    start = _flat(space.start) if np.any(getattr(space, "start", 0)) else ()
    if isinstance(space, spaces.Discrete):
        return ActionPart(path, "discrete", (), dtype, _flat(space.n), start)
    if isinstance(space, spaces.MultiDiscrete):
        return ActionPart(path, "multi_discrete", space.shape, dtype, _flat(space.nvec), start)
    if isinstance(space, spaces.MultiBinary):
        return ActionPart(path, "binary", space.shape, dtype, (2,) * math.prod(space.shape))
    if isinstance(space, spaces.Box) and dtype.startswith("float"):
        low, high = _flat(space.low), _flat(space.high)
        return ActionPart(path, "box", space.shape, dtype, low=low, high=high)
    if isinstance(space, spaces.Box):
        return _integer_box(path, space.shape, dtype, _flat(space.low), _flat(space.high))
    raise SpecError(
        f"{describe_path(path)} is a {type(space).__name__}, which is not supported. Use Discrete,"
        " MultiDiscrete, MultiBinary or Box, alone or in a Dict or Tuple."
    )


def _integer_box(
    path: Path, shape: tuple[int, ...], dtype: str, low: Sequence[int], high: Sequence[int]
) -> ActionPart:
    """One branch per entry, with a choice for each whole number between its bounds."""
    sizes = tuple(last - first + 1 for first, last in zip(low, high, strict=True))
    if max(sizes, default=0) > _MOST_INTEGERS or sum(sizes) > MAX_SIZE:
        raise SpecError(
            f"{describe_path(path)} holds {len(sizes):,} {dtype} from {min(low)} to {max(high)},"
            f" and each value would be a choice; expected at most {_MOST_INTEGERS:,} per entry and"
            f" {MAX_SIZE:,} in all. Narrow its bounds, or make it a Box of floats and round in the"
            " env."
        )
    form: Form = "multi_discrete" if shape else "discrete"
    start = tuple(map(int, low)) if any(low) else ()
    return ActionPart(path, form, shape, dtype, sizes, start, is_integer_box=True)


def _torchrl_parts(spec: specs.TensorSpec, path: Path) -> Iterator[ActionPart]:
    if not isinstance(spec, specs.Composite):
        yield torchrl_part(spec, path, leading=0)
        return
    for key, leaf in spec.items(include_nested=True, leaves_only=True):
        names = (key,) if isinstance(key, str) else key
        yield torchrl_part(leaf, (*path, *names), leading=spec.ndim)


def torchrl_part(leaf: specs.TensorSpec, path: Path, leading: int) -> ActionPart:
    """Read a TorchRL leaf spec whose first `leading` axes count envs and agents."""
    if isinstance(leaf, specs.Stacked):
        return _stacked_part(leaf, path, leading)
    shape = tuple(leaf.shape[leading:])
    dtype = str(leaf.dtype).removeprefix("torch.")
    if isinstance(leaf, specs.MultiOneHot):
        branches = _flat(leaf.nvec) * math.prod(shape[:-1])
        return ActionPart(path, "multi_one_hot", (*shape[:-1], len(leaf.nvec)), dtype, branches)
    if isinstance(leaf, specs.OneHot):
        return ActionPart(path, "one_hot", shape[:-1], dtype, shape[-1:] * math.prod(shape[:-1]))
    if isinstance(leaf, specs.MultiCategorical):
        sizes = _shared_by_all(leaf.nvec.expand(leaf.shape), path, leading)
        return ActionPart(path, "multi_discrete", shape, dtype, sizes)
    if isinstance(leaf, specs.Binary):
        return ActionPart(path, "binary", shape, dtype, (2,) * math.prod(shape))
    if isinstance(leaf, specs.Categorical):
        return ActionPart(path, "discrete", shape, dtype, (int(leaf.space.n),) * math.prod(shape))
    if isinstance(leaf, specs.Bounded):
        low = _shared_by_all(leaf.space.low.expand(leaf.shape), path, leading)
        high = _shared_by_all(leaf.space.high.expand(leaf.shape), path, leading)
        if leaf.dtype.is_floating_point:
            return ActionPart(path, "box", shape, dtype, low=low, high=high)
        if any(low):
            raise SpecError(
                f"{describe_path(path)} is a Bounded of {dtype} from {min(low)}; expected whole"
                " numbers from 0, as a tensordict holds discrete actions. Pass the Gymnasium env"
                " without TorchRL's wrapper, or use a Categorical and add the offset in the env."
            )
        return _integer_box(path, shape, dtype, low, high)
    if isinstance(leaf, specs.Unbounded) and leaf.dtype.is_floating_point:
        low = (-math.inf,) * math.prod(shape)
        high = (math.inf,) * math.prod(shape)
        return ActionPart(path, "box", shape, dtype, low=low, high=high)
    raise SpecError(
        f"{describe_path(path)} is a {type(leaf).__name__} of {dtype}, which is not supported."
        " Use a categorical, one-hot or binary spec, a Bounded one, or an Unbounded one of floats."
    )


def _unequal_agents(path: Path) -> SpecError:
    return SpecError(
        f"{describe_path(path)} differs in size or bounds between the agents or envs of one group."
        " Split the group, so that agents with different actions are in different groups"
        " (the `group_map` argument of TorchRL's multi-agent wrappers)."
    )


def _stacked_part(leaf: specs.Stacked, path: Path, leading: int) -> ActionPart:
    members = {torchrl_part(member, path, leading - 1) for member in leaf.unbind(leaf.stack_dim)}
    if len(members) > 1:
        raise _unequal_agents(path)
    return members.pop()


def _shared_by_all(values: torch.Tensor, path: Path, leading: int) -> tuple[Any, ...]:
    first = values[(0,) * leading]
    if not (values == first).all():
        raise _unequal_agents(path)
    return tuple(first.flatten().tolist())


def _godot_part(entry: object, path: Path) -> ActionPart:
    what = describe_path(path)
    if not isinstance(entry, Mapping) or not {"size", "action_type"} <= set(entry):
        raise SpecError(
            f'{what} is {entry!r:.80}; expected {{"size": n, "action_type": "discrete" or'
            ' "continuous"}.'
        )
    size = entry["size"]
    kind = str(entry["action_type"]).strip().lower()
    # Godot's JSON has one number type, so 3 may arrive as 3.0.
    whole = isinstance(size, Integral) or (isinstance(size, float) and size.is_integer())
    if isinstance(size, bool) or not whole or not 1 <= int(size) <= MAX_SIZE:
        raise SpecError(f"{what} has size {size!r}; expected 1 to {MAX_SIZE:,}.")
    size = int(size)
    if kind == "discrete":
        return ActionPart(path, "discrete", (), "int64", (size,))
    if kind == "continuous":
        return ActionPart(path, "box", (size,), "float32", low=(-1.0,) * size, high=(1.0,) * size)
    problem = unknown_name("action_type", entry["action_type"], ["discrete", "continuous"])
    raise SpecError(f"{what} has an {problem}")
