"""Listens, for the length of a call, to what passes between a wrapper and the env inside it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torchspecs._compat.relay import Relay
from torchspecs.masks.discovery.places import wrappers_of

# Packages whose wrappers are known, by kind or by name, to change an action or to leave it alone.
_KNOWN = {"gymnasium", "pettingzoo", "shimmy"}


def is_users_own(code: object) -> bool:
    """Whether a class or a method comes from outside the simulators' own packages."""
    return str(getattr(code, "__module__", "")).partition(".")[0] not in _KNOWN


class Listener:
    """Is told of the calls that `wrapper` makes to the envs inside it.

    Attributes:
        links: The wrapper's attributes that hold one of those: `env`, and any of its own.
        is_on: False after `stop`, where a wrapper may still hold a tap that it has kept.
    """

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper
        inside = {id(layer) for layer in wrappers_of(wrapper) if layer is not wrapper}
        attributes = getattr(wrapper, "__dict__", {})
        self.links = [name for name, value in attributes.items() if id(value) in inside]
        self.is_on = False

    def start(self) -> None:
        """Put a tap in each link."""
        self.is_on = True
        attributes = self.wrapper.__dict__
        for name in self.links:
            if name in attributes and attributes[name] is not None:
                attributes[name] = _Tap(attributes[name], self)

    def stop(self) -> None:
        """Take the taps out. The wrapper may have built a new env meanwhile."""
        self.is_on = False
        attributes = self.wrapper.__dict__
        for name in self.links:
            while name in attributes and type(attributes[name]) is _Tap:
                attributes[name] = attributes[name].relayed_env

    def before_step(self, inner: object, action: object) -> object:
        """The wrapper is about to step `inner`. Returns the action to pass on."""
        return action

    def saw(self, observation: object, info: object) -> None:
        """What a reset or a step has returned."""


class _Tap(Relay):
    __slots__ = ("tap_listener",)

    def __init__(self, inner: object, listener: Listener) -> None:
        object.__setattr__(self, "relayed_env", inner)
        object.__setattr__(self, "tap_listener", listener)

    @property
    def unwrapped(self) -> "_Tap":
        core = self.relayed_env.unwrapped
        return self if core is self.relayed_env else _Tap(core, self.tap_listener)

    def reset(self, *args: object, **kwargs: object) -> object:
        return self._report(self.relayed_env.reset(*args, **kwargs))

    def step(self, action: object, *args: object, **kwargs: object) -> object:
        if self.tap_listener.is_on:
            action = self.tap_listener.before_step(self.relayed_env, action)
        return self._report(self.relayed_env.step(action, *args, **kwargs))

    def _report(self, result: object) -> object:
        if type(result) is tuple and result and self.tap_listener.is_on:
            self.tap_listener.saw(result[0], result[-1])
        return result


@contextmanager
def listening(listeners: Sequence[Listener]) -> Iterator[None]:
    """Within the block, each listener hears its wrapper. Afterwards the env is as it was."""
    try:
        for listener in listeners:
            listener.start()
        yield
    finally:
        for listener in listeners:
            listener.stop()
