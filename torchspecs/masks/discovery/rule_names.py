"""Whether a rule uses a mask that cannot be read, and so cannot be compared with its actions.

Nothing in a rule's results shows that. Its mention of the name only ever lifts a refusal.
"""

import inspect
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType

from torchspecs.masks.rules import Rule


def names_used(rules: Collection[Rule]) -> set[str]:
    """The names and keys in these rules, and in the functions that they call."""
    used = {rule.name for rule in rules}
    functions = [one for rule in rules for one in _as_function(rule.fn)]
    called = [inner for function in functions for inner in _functions_around(function)]
    for function in functions + called:
        used.update(_names_in(function.__code__))
    return used


def _as_function(value: object) -> list[FunctionType]:
    """The plain function that this is, or that is behind a method or a `partial`."""
    if isinstance(value, partial):
        return _as_function(value.func)
    function = value.__func__ if inspect.ismethod(value) else value
    return [function] if inspect.isfunction(function) else []


def _functions_around(function: FunctionType) -> list[FunctionType]:
    values = [function.__globals__.get(name) for name in _names_in(function.__code__)]
    values += function.__defaults__ or ()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It has yet to be assigned.
            values.append(cell.cell_contents)
    return [one for value in values for one in _as_function(value)]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        else:
            items = constant if isinstance(constant, tuple) else (constant,)
            yield from (item for item in items if isinstance(item, str) and item)
