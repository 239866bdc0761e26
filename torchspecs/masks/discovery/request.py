"""What the user says about an env's own mask, and what a search for it finds."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple, Self

from torchspecs.errors import MaskShapeError, SetupError, unknown_name
from torchspecs.masks.discovery.places import Place
from torchspecs.masks.forms import FORMS

MaskPlace = str | Callable[[Any], object] | Literal[False] | None
MASK_OPTIONS = ("mask", "mask_form", "idle_branches")
SILENCE = "If it is no action mask, pass mask=False."


@dataclass(frozen=True)
class MaskRequest:
    """The arguments of `with_mask` that go by these names, checked.

    With `one_agent`, an env that could be a team is one agent, as it was in a stored run. With
    `from_run`, the name in `mask` was read from a run folder, which may not choose code to call.
    """

    mask: MaskPlace = None
    mask_form: str | None = None
    idle_branches: bool = False
    one_agent: bool = field(default=False, compare=False)
    from_run: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        mask = self.mask
        form = self.mask_form
        if isinstance(mask, str) and mask.strip():
            object.__setattr__(self, "mask", mask.strip())
        elif not (mask is None or mask is False or callable(mask)):
            raise SetupError(
                f"mask is {mask!r:.60}; expected the name of an observation, an info key, an"
                " attribute or a method, a function of the simulator, or False. Leave it out to"
                " have the mask looked for. A fixed mask is a rule: `lambda td: mask`."
            )
        if form is not None:
            object.__setattr__(self, "mask_form", str(form).strip().lower())
            if self.mask_form not in FORMS:
                raise SetupError(unknown_name("mask_form", form, FORMS))
            if mask is False:
                raise SetupError("mask=False sets the env's mask aside, so leave mask_form out.")
        if self.idle_branches not in (True, False):
            raise SetupError(
                f"idle_branches is {self.idle_branches!r:.60}; expected True or False."
            )

    @property
    def search(self) -> tuple[MaskPlace, str | None]:
        """The part that decides what is found."""
        return self.mask, self.mask_form

    @property
    def names_a_place(self) -> bool:
        return self.mask is not None and self.mask is not False

    def updated(self, **given: Any) -> Self:
        """With these options, where they are not None. A new place drops the old one's form."""
        given = {name: value for name, value in given.items() if value is not None}
        moved = _last_name(given.get("mask", self.mask)) != _last_name(self.mask)
        kept: dict[str, object] = {
            "mask": self.mask,
            "mask_form": None if moved else self.mask_form,
        }
        kept |= {"idle_branches": self.idle_branches, "from_run": self.from_run}
        return type(self)(**{**kept, **given})


def _last_name(place: MaskPlace) -> object:
    """One value for the spellings of a place, such as "walls" and 'info["walls"]'."""
    return re.findall(r"\w+", place)[-1:] if isinstance(place, str) else place


class Doubt(IntEnum):
    """Why something is thought to be a mask, from the weakest reason up."""

    SHAPE = 0
    NAME = 1
    # These are masks for sure.
    AMBIGUOUS = 2
    LOST = 3
    # No rule can stand in for this one, since none can see it.
    HIDDEN = 4


class Suspect(NamedTuple):
    """Something that looks like a mask and was not adopted: what was seen, and what to write.

    Attributes:
        place: Where it can be read, so that a rule's actions can be compared with it.
        name: Its name, by which a rule may use it.
    """

    doubt: Doubt
    problem: str
    fix: str
    place: Place | None = None
    name: str = ""

    @property
    def stops_the_program(self) -> bool:
        """Whether it is an error unless something obeys it, and not just a warning."""
        return self.doubt >= Doubt.NAME

    def __str__(self) -> str:
        return f"{self.problem} {self.fix}"


def refusal(suspect: Suspect, group: str, remark: str = "") -> SetupError | MaskShapeError:
    """The error for a suspect, with a remark on why no rule stands in for it."""
    suspect = suspect._replace(problem=f"{suspect.problem} {remark}".strip())
    kind = MaskShapeError if suspect.doubt is Doubt.AMBIGUOUS else SetupError
    error = kind(f"in group {group!r}: {suspect}" if group else str(suspect))
    vars(error)["refused"] = suspect, group
    return error


def refused_by(error: Exception) -> tuple[Suspect, str] | None:
    """The suspect and the group of a `refusal`; None for any other error."""
    return vars(error).get("refused")


class Found(NamedTuple):
    """The result of a search for one group's mask.

    Attributes:
        source: Where the adopted mask is, as text.
        as_asked: Whether that is the place that the user named.
        known: The names that were there to be chosen.
        dormant: Places named like a mask that hold None or every action, and may yet limit them.
    """

    source: str | None = None
    suspects: tuple[Suspect, ...] = ()
    as_asked: bool = False
    known: tuple[str, ...] = ()
    dormant: tuple[Place, ...] = ()
