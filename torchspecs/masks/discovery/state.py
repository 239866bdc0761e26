"""One agent's first state, in which its mask is searched for."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchspecs.masks.discovery.places import Kind, Place, Seat, entry_places, member_names
from torchspecs.masks.discovery.request import MaskRequest
from torchspecs.masks.forms import MaskReader
from torchspecs.masks.layouts import Parts


@dataclass
class FirstState:
    """What a reset gave, and what the user asked for.

    Attributes:
        simulator: The raw env, or a `Seat` at it.
        observed: The kind of `Place` that the observation's entries have.
        one_row: Takes one agent's share of a value that is for a whole batch.
        renumbered_by: The name of a transform above the simulator that changes the actions.
        may_reset: Whether the simulator may be reset once more, since no episode is under way.
    """

    request: MaskRequest
    parts: Parts
    observation: object
    info: object
    simulator: Any
    observed: Kind = "obs"
    one_row: Callable[[object], object] = lambda value: value
    renumbered_by: str | None = None
    may_reset: bool = False

    def __post_init__(self) -> None:
        self.seat = self.simulator if type(self.simulator) is Seat else None
        self.env = self.seat.simulator if self.seat else self.simulator
        self.members = [] if self.env is None else member_names(self.env)
        places = [*entry_places(self.observed, self.observation), *entry_places("info", self.info)]
        self.entries = sorted(places, key=lambda place: len(place.path))

    def value(self, place: Place) -> Any:
        """The agent's share of what is at `place`."""
        value = place.read(self.observation, self.info, self.simulator)
        return None if value is None else self.one_row(value)

    def reader(self, place: Place) -> MaskReader:
        """A new reader for the masks at `place`."""
        form = self.request.mask_form
        named_mask = "mask" in place.name.lower()
        return MaskReader(self.parts, form, str(place), named_mask=named_mask)

    def argument_for(self, place: Place) -> str:
        """The shortest `mask=` that names this place."""
        alike = any(other != place and other.name == place.name for other in self.entries)
        text = str(place) if alike else ".".join(place.path)
        return "mask=" + (repr(text) if '"' in text else json.dumps(text, ensure_ascii=False))

    def function_for(self, name: str, needed: list[str]) -> str:
        """What to pass for a method that needs arguments."""
        call = f"env.{name}({', '.join(needed)})"
        if self.seat and len(needed) == 1:
            return f"mask=lambda env, {needed[0]}: {call}"
        owner = getattr(type(self.env), "reached_by", "env")
        return f"mask=lambda env: {owner}.{name}({', '.join(f'{one}=...' for one in needed)})"
