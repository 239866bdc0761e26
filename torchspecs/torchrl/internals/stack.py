"""Reads the call stack for error messages: a TorchRL env does not know what wraps it."""

import inspect
from typing import TypeVar

Kind = TypeVar("Kind")


def callers(kind: type[Kind]) -> list[Kind]:
    """The objects of this kind whose methods are running, outermost first.

    A collector's env counts as running.
    """
    found, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        owner = frame.f_locals.get("self")
        if frame.f_globals.get("__name__", "").startswith("torchrl.collectors"):
            owner = getattr(owner, "__dict__", {}).get("env")
        if isinstance(owner, kind):
            found.append(owner)
    return found[::-1]
