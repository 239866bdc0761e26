"""Takes one env's share of what a vector env gives for all of them."""

from collections.abc import Mapping, Set
from typing import Any

import numpy as np


def names_in(batch: object) -> Set[Any]:
    """The keys of a dict; none for anything else."""
    return batch.keys() if isinstance(batch, Mapping) else set()


def is_given(batch: Mapping[Any, Any], name: object, env: int) -> bool:
    """In an info dict, "_key" says which envs have "key"."""
    return f"_{name}" not in batch or bool(batch[f"_{name}"][env])


def row_of(batch: Any, index: int) -> Any:
    """One env's share of a batched value."""
    if isinstance(batch, Mapping):
        flags = {f"_{name}" for name in batch}
        names = (name for name in batch if name not in flags and is_given(batch, name, index))
        return {name: row_of(batch[name], index) for name in names}
    if isinstance(batch, tuple):
        return tuple(row_of(item, index) for item in batch)
    has_rows = bool(batch) if isinstance(batch, list) else np.ndim(batch) > 0
    return batch[index] if has_rows else batch
