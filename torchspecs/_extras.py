"""Imports of optional dependencies."""

import importlib
from types import ModuleType

from torchspecs.errors import MissingExtraError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra of torchspecs brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name or module} is not installed. Install the {extra!r} extra of torchspecs:"
            f' pip install ".[{extra}]" in its checkout.'
        ) from error
