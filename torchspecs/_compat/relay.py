"""A stand-in for an env, which the code that holds it cannot tell from the env."""

from collections.abc import Iterator
from copy import copy
from typing import Any, SupportsIndex


class Relay:
    """Passes everything on to `relayed_env`. A subclass overrides the calls that it must see."""

    __slots__ = ("relayed_env",)

    def __init__(self, env: Any) -> None:
        object.__setattr__(self, "relayed_env", env)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.relayed_env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.relayed_env, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.relayed_env, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.relayed_env == other)

    def __hash__(self) -> int:
        return hash(self.relayed_env)

    def __bool__(self) -> bool:
        return bool(self.relayed_env)

    def __len__(self) -> int:
        return len(self.relayed_env)

    def __getitem__(self, key: object) -> Any:
        return self.relayed_env[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.relayed_env)

    def __str__(self) -> str:
        return str(self.relayed_env)

    def __repr__(self) -> str:
        return repr(self.relayed_env)

    def __dir__(self) -> list[str]:
        return dir(self.relayed_env)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.relayed_env.__class__

    def __copy__(self) -> Any:
        return copy(self.relayed_env)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A copy, as a wrapper may make to look ahead, is one of the env alone."""
        return _itself, (self.relayed_env,)


def _itself(env: object) -> object:
    return env
