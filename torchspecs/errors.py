"""The errors that torchspecs raises, and its warning."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class TorchSpecsError(Exception):
    """Base of every error that torchspecs raises."""


class MaskShapeError(TorchSpecsError, ValueError):
    """A mask's shape does not fit the action space."""


class MaskValueError(TorchSpecsError, ValueError):
    """A mask holds something other than bools, or 0 and 1."""


class NoLegalActionError(TorchSpecsError, RuntimeError):
    """An agent has to act, and nothing is allowed."""


class IllegalActionError(TorchSpecsError, RuntimeError):
    """An action is one that its mask forbids."""


class UnknownNameError(TorchSpecsError, LookupError):
    """A group, agent, key, mission or scenario has no such name."""


class UnknownTaskError(UnknownNameError):
    """No task has this id."""


class SpecError(TorchSpecsError, ValueError):
    """An action or observation space is malformed, or of an unsupported kind."""


class SetupError(TorchSpecsError, ValueError):
    """An argument is wrong, or the parts given do not fit together."""


class MissingExtraError(TorchSpecsError, ImportError):
    """An optional dependency is not installed."""


class SimulatorError(TorchSpecsError, RuntimeError):
    """A simulator, game or worker stopped answering, or broke its protocol."""


class ExportError(TorchSpecsError, RuntimeError):
    """A policy cannot be exported, or the exported model disagrees with it."""


class RunError(TorchSpecsError, RuntimeError):
    """A run folder cannot be read, written or continued."""


class MaskWarning(UserWarning):
    """Something has a mask's shape and values and is not used as one, or a rule may be missing."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for an unknown name, with the closest known one."""
    names = list(known)
    by_lower_case = {candidate.lower(): candidate for candidate in names}
    nearest = get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.5)
    hint = f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
    return f"unknown {kind} {name!r}.{hint} Known: {listed(names, 12)}."


def listed(items: Sequence[object], most: int) -> str:
    """Up to `most` items for a message, and a count of the others."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return (", ".join(map(repr, items[:most])) or "none") + more
