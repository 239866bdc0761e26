"""Imports of optional dependencies."""

import importlib
from types import ModuleType

from torchspecs.errors import MissingExtraError

_FURTHER_STEPS = {
    "unity": " Then: pip install --no-deps --ignore-requires-python mlagents-envs==1.1.0"
}


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra of torchspecs brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name or module} is not installed. Install the {extra!r} extra of torchspecs:"
            f' pip install ".[{extra}]" in its checkout.{_FURTHER_STEPS.get(extra, "")}'
        ) from error
