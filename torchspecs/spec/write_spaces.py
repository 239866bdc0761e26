"""Builds other libraries' action spaces, and their values, from parts."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torchrl import data as specs

from torchspecs.errors import SpecError
from torchspecs.spec.parts import ActionPart, Path, describe_path


def nest(
    leaves: Sequence[tuple[Path, Any]],
    as_dict: Callable[[Any], Any] = dict,
    as_tuple: Callable[[Any], Any] = tuple,
) -> Any:
    """Put `(path, value)` pairs back into the dicts and tuples that their paths describe."""
    first_path, first_value = leaves[0]
    if not first_path:
        return first_value
    children: dict[str | int, list[tuple[Path, Any]]] = {}
    for path, value in leaves:
        children.setdefault(path[0], []).append((path[1:], value))
    built = [(name, nest(inner, as_dict, as_tuple)) for name, inner in children.items()]
    if list(children) == list(range(len(children))):
        return as_tuple([value for _, value in built])
    return as_dict(built)


def gymnasium_space(part: ActionPart) -> spaces.Space[Any]:
    """The Gymnasium space of one part. One-hot parts become integer ones."""
    if part.is_continuous:
        real = np.dtype("float32" if part.dtype == "bfloat16" else part.dtype)  # NumPy has none.
        low, high = (np.array(b, real).reshape(part.shape) for b in (part.low, part.high))
        return spaces.Box(low, high, dtype=real.type)
    if part.form == "binary" and part.shape:
        return spaces.MultiBinary(part.shape[0] if len(part.shape) == 1 else part.shape)
    start = np.array(part.start or (0,) * part.size).reshape(part.shape)
    if part.is_integer_box:
        last = start + np.reshape(part.branches, part.shape) - 1
        low, high = (np.asarray(end, part.dtype) for end in (start, last))
        return spaces.Box(low, high, part.shape, np.dtype(part.dtype).type)
    integer = part.dtype != "bool" and "int" in part.dtype and "one_hot" not in part.form
    dtype = np.dtype(part.dtype if integer else "int64").type
    if not part.shape:
        # Older releases of Gymnasium support only int64, and have no dtype argument.
        options: dict[str, Any] = {} if dtype is np.int64 else {"dtype": dtype}
        return spaces.Discrete(part.branches[0], start=int(start), **options)
    return spaces.MultiDiscrete(np.reshape(part.branches, part.shape), dtype=dtype, start=start)


def torchrl_spec(part: ActionPart) -> specs.TensorSpec:
    """The TorchRL spec of one part. Discrete values count from 0, whatever the part's start."""
    shape = torch.Size(part.shape)
    if part.is_continuous:
        dtype = getattr(torch, part.dtype)
        if all(math.isinf(bound) for bound in part.low + part.high):
            return specs.Unbounded(shape, dtype=dtype)
        low, high = (torch.tensor(b, dtype=dtype).reshape(shape) for b in (part.low, part.high))
        return specs.Bounded(low, high, shape, dtype=dtype)
    if part.form == "binary":
        return specs.Binary(shape=shape, dtype=getattr(torch, part.dtype))
    if part.form == "one_hot":
        size = part.branches[0]
        return specs.OneHot(size, torch.Size([*shape, size]), dtype=getattr(torch, part.dtype))
    if part.form == "multi_one_hot":
        sizes = part.branches[: shape[-1]]
        full_shape = torch.Size([*shape[:-1], sum(sizes)])
        return specs.MultiOneHot(list(sizes), full_shape, dtype=getattr(torch, part.dtype))
    if part.form == "discrete":
        return specs.Categorical(part.branches[0], shape)
    return specs.MultiCategorical(torch.tensor(part.branches).reshape(shape), shape)


def godot_entries(part: ActionPart) -> dict[str, dict[str, Any]]:
    """The Godot actions of one part: a part of several branches becomes one action per branch."""
    if part.is_continuous:
        if set(part.low) != {-1.0} or set(part.high) != {1.0}:
            raise SpecError(
                f"{describe_path(part.path)} has bounds other than [-1, 1], the only ones that"
                " Godot has. Rescale it, for instance with gymnasium.wrappers.RescaleAction."
            )
        return {part.name: {"size": part.size, "action_type": "continuous"}}
    suffixes = [f"_{index}" for index in range(part.size)] if part.size > 1 else [""]
    return {
        part.name + suffix: {"size": size, "action_type": "discrete"}
        for suffix, size in zip(suffixes, part.branches, strict=True)
    }


def native_values(part: ActionPart, values: np.ndarray) -> np.ndarray:
    """Turn `[*leading, *part.shape]` tensordict values into the simulator's values."""
    if part.start:
        values = values + np.reshape(part.start, part.shape)
    return values.astype(part.dtype)
