"""Deep copies of an env in the middle of an episode."""

import copy
import inspect
from collections.abc import Hashable, Sequence
from types import FunctionType
from typing import Any

from gymnasium import Space

from torchspecs.errors import SetupError


def fork(layers: Sequence[Any]) -> Any:
    """A deep copy of an env, from its layers. `EzPickle` would give a new game in its place."""
    copies: dict[int, Any] = {id(layer): object.__new__(type(layer)) for layer in layers}
    for layer in layers:
        own = vars(layer)
        shared = {name: value for name, value in own.items() if _never_changes(value)}
        try:
            copied = copy.deepcopy({k: v for k, v in own.items() if k not in shared}, copies)
        except TypeError as error:
            raise SetupError(
                f"a search plays ahead in copies of the env, and {type(layer).__name__} cannot be"
                f" copied: {error}. Keep such things out of its attributes, or use no search."
            ) from error
        vars(copies[id(layer)]).update(shared, **copied)
    return copies[id(layers[0])]


def shared_function(layers: Sequence[Any]) -> str | None:
    """An attribute with a function that closes over the env. A deep copy shares functions."""
    parts = [value for layer in layers for value in vars(layer).values()]
    changing = {*map(id, layers), *(id(part) for part in parts if not isinstance(part, Hashable))}
    for name, value in (item for layer in layers for item in vars(layer).items()):
        inner = value.values() if isinstance(value, dict) else value
        for one in inner if isinstance(value, dict | list | tuple) else [value]:
            if isinstance(one, FunctionType):
                held = [*inspect.getclosurevars(one).nonlocals.values(), *(one.__defaults__ or ())]
                if not changing.isdisjoint(map(id, held)):
                    return name
    return None


def _never_changes(value: Any) -> bool:
    """Spaces take far longer to copy than a board does, and pygame's objects cannot be copied."""
    inner = next(iter(value.values()), None) if type(value) is dict else value
    return isinstance(inner, Space) or _is_drawing(inner)


def _is_drawing(value: Any) -> bool:
    first = value[0] if type(value) is list and value else value
    return type(first).__module__.startswith("pygame")
