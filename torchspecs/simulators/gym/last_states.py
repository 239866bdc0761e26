"""Refuses a truncated episode whose last state a reset in the same step has destroyed."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from gymnasium import Env

from torchspecs.envs.codecs import Arrays
from torchspecs.errors import SetupError
from torchspecs.masks.discovery.places import Place
from torchspecs.masks.discovery.search import Source
from torchspecs.spec.batch import Key, as_key

_ESTIMATE = "The rest of the return is estimated from the last state."


class Refills:
    """The entries that an env gives in one and the same array. That is harmless if they are fixed.

    Attributes:
        is_watching: Whether there are some, and none has been seen to change.
    """

    def __init__(self, keys: Iterable[Key] = ()) -> None:
        self._first: dict[Key, np.ndarray | None] = dict.fromkeys(keys)
        self._changed: Key | None = None
        self.is_watching = bool(self._first)

    @classmethod
    def of(cls, env: Env, source: Source | None) -> "Refills":
        """Those of an env's observations, and of the mask at `source`. Resets the env twice."""
        first = _entries(env, source)
        second = _entries(env, source)
        return cls(key for key, value in first.items() if is_reused(value, second.get(key)))

    def follow(self, arrays: Arrays) -> None:
        """Look at a state of the batch."""
        for key in self._first.keys() & arrays.keys():
            first = self._first[key]
            if first is None:
                self._first[key] = arrays[key]
            elif not np.array_equal(first, arrays[key]):
                self._changed = key
                self.is_watching = False

    def refuse(self) -> None:
        """Raise if the reset may have overwritten a part of the last state."""
        if self._changed is not None:
            raise SetupError(
                f"the env refills its {self._changed!r} in place, so in SAME_STEP mode the reset"
                f" after a truncation overwrites the last one. {_ESTIMATE} Return a copy from"
                " step(), or create the vector env with autoreset_mode NEXT_STEP or DISABLED."
            )


def is_reused(first: object, second: object) -> bool:
    """Whether two results of an env are one list, or views of one array."""
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.may_share_memory(first, second)
    return isinstance(first, list | set) and first is second


def no_last_mask(place: Place) -> SetupError:
    """The error for a truncation after which only the next episode's mask can be had."""
    where = str(place).replace("info", 'info["final_info"]', 1)
    where = where.replace("obs", 'info["final_obs"]', 1) if place.kind == "obs" else where
    return SetupError(
        "the vector env has truncated an episode and restarted it, without keeping its last mask."
        f" {_ESTIMATE} Give a copy of the masks, taken before the reset, as {where}."
    )


def _entries(env: Env, source: Source | None) -> dict[Key, object]:
    observation, info = env.reset()
    entries = dict(_leaves(observation, ()))
    if source and source.place.is_entry:
        entries["action_mask"] = source.place.read(observation, info, None)
    return entries


def _leaves(value: object, path: tuple[str, ...]) -> Iterator[tuple[Key, object]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _leaves(item, (*path, str(name)))
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from _leaves(item, (*(path or ("observation",)), str(index)))
    else:
        yield as_key(path or ("observation",)), value
