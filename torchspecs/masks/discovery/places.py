"""The places where a simulator may keep its mask, and how to read each."""

import inspect
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from gymnasium import ActionWrapper, Space
from gymnasium.vector import VectorActionWrapper
from numpy import ndarray

from torchspecs.masks.discovery import names

_MOST_LEVELS = 4
_AGENT_PARAMETERS = {"agent", "agent_id", "agent_name", "player"}
ABSENT: Any = object()
Kind = Literal["obs", "info", "td", "root", "method", "attribute", "function"]


class Seat(NamedTuple):
    """A simulator as one of its agents sees it. `agents` is empty if only that agent acts now."""

    simulator: Any
    agent: Hashable
    agents: Sequence[Hashable] = ()

    def share(self, value: Any, *, by_row: bool = True) -> Any:
        """The agent's own part of a value that may be for all agents, in a dict or `by_row`."""
        if isinstance(value, Mapping) and self.agent in value:
            return value[self.agent]
        rows = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 1
        if by_row and rows and self.agents and len(value) and hasattr(value[0], "__len__"):
            for agents in (self.agents, getattr(self.simulator, "agents", ())):  # All, or the live.
                if len(value) == len(agents) and self.agent in agents:
                    return value[agents.index(self.agent)]
        return value


@dataclass(frozen=True)
class Place:
    """An entry of the observation, the info or the tensordict, or a member of the simulator.

    Attributes:
        kind: "root" is the root of a tensordict, for a group that is below it.
        takes_agent: The method or function is called with the agent's name.
        is_stored: It is a plain attribute, which may never change.
        unwrapped: The function gets the simulator without its wrappers.
    """

    kind: Kind
    path: tuple[str, ...]
    function: Callable[..., Any] | None = None
    takes_agent: bool = False
    is_stored: bool = False
    unwrapped: bool = False
    # Plain fields, since they are read for each env in each step.
    name: str = field(init=False, repr=False, compare=False)
    is_entry: bool = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.path[-1] if self.path else "")
        object.__setattr__(self, "is_entry", self.kind in ("obs", "info", "td", "root"))

    def __str__(self) -> str:
        if self.is_entry:
            steps = "".join(f'["{step}"]' for step in self.path)
            return f"td{steps} at the root" if self.kind == "root" else self.kind + steps
        return f"{self.name}()" if self.kind == "method" else f"{self.kind} {self.name}"

    def goes_by(self, text: str) -> bool:
        """Whether a user's `mask=` names this place."""
        return text.replace("'", '"') in (".".join(self.path), str(self))

    def read(
        self, observation: Any, info: Any, simulator: Any, arguments: tuple[Hashable, ...] = ()
    ) -> Any:
        """What is there now; None if nothing is. A method or a function gets the `arguments`."""
        if self.is_entry:
            value = info if self.kind == "info" else observation
            for step in self.path:
                value = None if value is None else value.get(step, None)
            return value
        if type(simulator) is Seat:
            arguments = (simulator.agent,) if self.takes_agent else ()
            value = self.read(observation, info, simulator.simulator, arguments)
            # What was asked for one agent has a row per branch, however many agents there are.
            return simulator.share(value, by_row=not self.takes_agent)
        if simulator is None:
            return None
        if self.function:
            value = self.function(simulator.unwrapped if self.unwrapped else simulator, *arguments)
        else:
            value = getattr(simulator, self.name, ABSENT)
            if value is ABSENT:
                value = member(simulator, self.name)
            if self.kind != "method":
                return value
            value = value(*arguments) if arguments else value()
        is_iterator = type(value) is not ndarray and hasattr(value, "__next__")
        return list(value) if is_iterator else value  # It can be read only once.


def is_collection(value: object) -> bool:
    """Whether it has items, unlike a flag, a count or a space."""
    if hasattr(value, "shape"):
        return hasattr(value, "dtype") and hasattr(value, "tolist") and len(value.shape) > 0
    return isinstance(value, Collection) and not isinstance(value, str | bytes)


def entry_text(key: str | tuple[str, ...], prefix: tuple[str, ...]) -> str:
    """What messages call an entry of a tensordict, as seen from the group at `prefix`."""
    path = (key,) if isinstance(key, str) else key
    return str(Place("td", path[len(prefix) :] if path[: len(prefix)] == prefix else path))


def wrappers_of(simulator: Any) -> Iterator[Any]:
    """`simulator` and each env that it wraps, outermost first."""
    yield simulator
    own = getattr(simulator, "__dict__", {})
    # Shimmy's converters call themselves unwrapped.
    inner = own.get("gym_env")
    if inner is None:
        core = getattr(simulator, "unwrapped", simulator)
        if core is not simulator:
            inner = own.get("env", own.get("aec_env", core))
    if inner is not None:
        yield from wrappers_of(inner)


def member(simulator: object, name: str) -> Any:
    """The outermost attribute of this name among the wrappers, or `ABSENT`."""
    for layer in wrappers_of(simulator):
        value = getattr(layer, name, ABSENT)
        if value is not ABSENT:
            return value
    return ABSENT


def member_names(simulator: object) -> list[str]:
    """The attributes and methods of a simulator and its wrappers. None of them is evaluated."""
    layers = wrappers_of(simulator)
    return list(dict.fromkeys(name for layer in layers for name in dir(layer) if name[:2] != "__"))


def _holder(simulator: object, name: str) -> Any:
    """The layer whose own attribute this is."""
    return next((layer for layer in wrappers_of(simulator) if name in dir(layer)), simulator)


def is_class_constant(simulator: object, name: str) -> bool:
    """Whether a plain attribute is the class's, so that no episode has set it."""
    holder = _holder(simulator, name)
    return hasattr(type(holder), name) and name not in getattr(holder, "__dict__", (name,))


def member_place(simulator: Any, name: str) -> tuple[Place, list[str]] | None:
    """The place of an attribute or method, if there is one, and the arguments that it needs."""
    seated = type(simulator) is Seat
    env = simulator.simulator if seated else simulator
    value = member(env, name)
    if value is ABSENT:
        return None
    if not callable(value):
        computed = isinstance(getattr(type(_holder(env, name)), name, None), property)
        return Place("attribute", (name,), is_stored=not computed), []
    needed = required_parameters(value)
    first = [one.name for one in _parameters(value)[:1]]
    takes_agent = seated and len(needed) < 2 and not _AGENT_PARAMETERS.isdisjoint(first)
    return Place("method", (name,), takes_agent=takes_agent), [] if takes_agent else needed


def _parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Compiled methods may have no signature.
        return []
    return [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]


def required_parameters(function: Callable[..., object]) -> list[str]:
    """The names of the parameters that have no default."""
    return [one.name for one in _parameters(function) if one.default is one.empty]


def entry_places(kind: Kind, value: object, path: tuple[str, ...] = ()) -> Iterator[Place]:
    """Every entry of a dict and of the dicts in it, the shallow ones first."""
    if isinstance(value, Mapping) and len(path) < _MOST_LEVELS:
        keys = [key for key in value.keys() if isinstance(key, str)]
        yield from (Place(kind, (*path, key)) for key in keys)
        for key in keys:
            if not names.is_certain(key):  # Its entries are the masks of the action's parts.
                yield from entry_places(kind, value[key], (*path, key))


def renumbering_wrapper(simulator: object, place: Place | None = None) -> str | None:
    """The name of a wrapper that changes the actions; for a member, of one above it."""
    layers = list(wrappers_of(simulator))
    for outer, inner in pairwise(layers):
        if place and not place.is_entry and place.name in dir(outer):
            return None
        spaces = [getattr(layer, "action_space", None) for layer in (outer, inner)]
        changes_space = all(isinstance(one, Space) for one in spaces) and spaces[0] != spaces[1]
        if changes_space or isinstance(outer, ActionWrapper | VectorActionWrapper):
            return type(outer).__name__
    return None
