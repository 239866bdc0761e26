"""Converts between a simulator's own action and its choice in each branch, counted from 0."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from torchspecs.errors import SpecError
from torchspecs.masks.layouts import Parts
from torchspecs.spec.actions import ActionSpec, parts_of
from torchspecs.spec.write_spaces import native_values, nest


def parts_in(space: object) -> Parts:
    """The parts of an action space; none if it is of a kind that is not supported."""
    if type(space).__name__ == "Discrete":  # Below Shimmy's converter, it is the old gym's.
        space = spaces.Discrete(space.n, start=getattr(space, "start", 0))  # type: ignore[attr-defined]
    try:
        return parts_of(ActionSpec.of(space))
    except SpecError:
        return ()


def choices_in(parts: Parts, action: Any) -> list[int]:
    """The choices that `action` makes."""
    choices: list[int] = []
    for part in parts:
        value = action
        for step in part.path:
            value = value[step]
        if part.branches:
            choices += (np.ravel(value).astype(np.int64) - (part.start or 0)).tolist()
    return choices


def action_with(parts: Parts, choices: Sequence[int]) -> object:
    """The action that makes these choices. Its continuous parts are as near to 0 as they can be."""
    leaves = []
    used = 0
    for part in parts:
        if part.branches:
            values = np.array(choices[used : used + len(part.branches)])
        else:
            values = np.clip(0.0, part.low, part.high)
        used += len(part.branches)
        value = native_values(part, values.reshape(part.shape))
        leaves.append((part.path, int(value) if part.is_python_int else np.asarray(value)))
    return nest(leaves)
