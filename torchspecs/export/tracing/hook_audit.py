"""Refuses hooks that follow something other than the tensordict, which a trace cannot see."""

import functools
import inspect
import random
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType

import numpy as np
import torch

from torchspecs.errors import ExportError

_DEPTH = 12
_MAX_ITEMS = 256
# Their own code holds no simulator, and following it would take long.
_LIBRARIES = {"torch", "tensordict", "torchrl", "torchspecs", "numpy", *sys.stdlib_module_names}
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_SIMULATOR_ADVICE = (
    "The model cannot ask a simulator. Read the state from the tensordict, and take constants such"
    " as sizes out of the env beforehand; or give the function to the env as a rule, and let the"
    " game send the mask."
)
_RANDOM_ADVICE = "A random mask cannot be verified. Export a policy without that hook."


def refuse_outside_state(fn: object, subject: str) -> None:
    """Raise if a function or module refers to a simulator or a random generator."""
    for name, held in _reachable(fn):
        advice = _RANDOM_ADVICE if isinstance(held, _GENERATORS) else _SIMULATOR_ADVICE
        if isinstance(held, _GENERATORS) or _is_simulator(held):
            raise ExportError(
                f"{subject} cannot be traced: it refers to {name!r}, a {type(held).__name__}."
                f" {advice}"
            )


def refuse_randomness(run: Callable[[], object]) -> None:
    """Raise if `run`, a greedy decision, draws from a global random generator."""
    before = _random_states()
    run()
    for library, state in _random_states().items():
        if state != before[library]:
            raise ExportError(
                f"a hook or the net cannot be traced: it draws random numbers from {library}."
                f" {_RANDOM_ADVICE}"
            )


def _random_states() -> dict[str, object]:
    return {
        "torch": torch.get_rng_state().tolist(),
        "NumPy": [np.asarray(part).tolist() for part in np.random.get_state()],
        "the random module": random.getstate(),
    }


def _is_simulator(value: object) -> bool:
    """Whether an object has state that moves on, going by its methods."""
    return any(callable(getattr(type(value), method, None)) for method in ("step", "reset"))


def _reachable(fn: object) -> Iterator[tuple[str, object]]:
    """What a function can get at through the names that its code uses, nearest first."""
    found = {id(fn): ("self", fn)}
    names: set[str] = set()
    yield "self", fn
    for _ in range(_DEPTH):
        before = len(found), len(names)
        # All of them again, since code that was met later may name an earlier object's attribute.
        for label, parent in list(found.values()):
            for name, child in _held_by(parent, label, names):
                if id(child) not in found:
                    found[id(child)] = name, child
                    yield name, child
        if before == (len(found), len(names)):
            return


def _held_by(value: object, label: str, names: set[str]) -> Iterator[tuple[str, object]]:
    """The objects one step from `value`. `names` gathers the identifiers of the code met so far."""
    if isinstance(value, FunctionType):
        if _in_library(value.__module__):
            return
        used = set(_identifiers(value.__code__))
        names |= used
        yield from inspect.getclosurevars(value).nonlocals.items()
        yield from ((name, value.__globals__[name]) for name in used & value.__globals__.keys())
        yield from ((p.name, p.default) for p in inspect.signature(value).parameters.values())
    elif isinstance(value, MethodType):
        yield label, value.__func__
        yield label, value.__self__
    elif isinstance(value, property):
        yield label, value.fget
    elif isinstance(value, functools.partial):
        yield from ((label, item) for item in (value.func, *value.args))
        yield from value.keywords.items()
    elif isinstance(value, list | tuple | dict):
        if len(value) <= _MAX_ITEMS:
            items = value.values() if isinstance(value, dict) else value
            yield from ((label, item) for item in items)
    elif isinstance(value, ModuleType | type):
        if not _in_library(value.__name__ if isinstance(value, ModuleType) else value.__module__):
            yield from [(name, vars(value)[name]) for name in names & vars(value).keys()]
    else:
        for method in ("__call__", "forward"):
            code = getattr(type(value), method, None)
            if isinstance(code, FunctionType):
                yield from _held_by(code, label, names)
        # A TorchRL env is a module, so a module that holds one lists it among its children.
        attributes = getattr(value, "__dict__", {})
        if isinstance(value, torch.nn.Module):  # Containers call their parts from library code.
            attributes = {**attributes, **dict(value.named_children())}
            for name, part in attributes.items():
                if callable(part) and not _is_simulator(part):
                    yield name, part
        for owner in (*map(vars, type(value).__mro__), attributes):
            yield from [(name, owner[name]) for name in names & owner.keys()]


def _in_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _identifiers(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _identifiers(constant)
