"""Listens, for the length of a call, to what passes between a wrapper and the env inside it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torchspecs._compat.relay import Relay

# Packages whose wrappers are known, by kind or by name, to change an action or to leave it alone.
_KNOWN = {"gymnasium", "pettingzoo", "shimmy"}


def is_users_own(code: object) -> bool:
    """Whether a class or a method comes from outside the simulators' own packages."""
    return str(getattr(code, "__module__", "")).partition(".")[0] not in _KNOWN


class Listener:
    """Is told of the calls that `wrapper` makes to its `env`."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper

    def before_step(self, inner: Any, action: Any) -> Any:
        """The wrapper is about to step `inner`. Returns the action to pass on."""
        return action

    def saw(self, observation: Any, info: Any) -> None:
        """What a reset or a step has returned."""


class _Tap(Relay):
    __slots__ = ("tap_listener",)

    def __init__(self, inner: Any, listener: Listener) -> None:
        super().__init__(inner)
        object.__setattr__(self, "tap_listener", listener)

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        return self._report(self.relayed_env.reset(*args, **kwargs))

    def step(self, action: Any, *args: Any, **kwargs: Any) -> Any:
        action = self.tap_listener.before_step(self.relayed_env, action)
        return self._report(self.relayed_env.step(action, *args, **kwargs))

    def _report(self, result: Any) -> Any:
        if isinstance(result, tuple) and result:
            self.tap_listener.saw(result[0], result[-1])
        return result


@contextmanager
def listening(listeners: Iterable[Listener]) -> Iterator[None]:
    """Within the block, each listener hears its wrapper. Afterwards the env is as it was."""
    taps = []
    for listener in listeners:
        tap = _Tap(listener.wrapper.env, listener)
        listener.wrapper.env = tap
        taps.append(tap)
    try:
        yield
    finally:
        for tap in taps:
            wrapper = tap.tap_listener.wrapper
            if wrapper.env is tap:  # A wrapper may build a new env for each episode.
                wrapper.env = tap.relayed_env
