"""Imports of optional dependencies."""

import importlib
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from torchspecs.errors import MissingExtraError

_FURTHER_STEPS = {
    "smax": " Then: pip install --no-deps jaxmarl==0.2.0",
    "unity": " Then: pip install --no-deps --ignore-requires-python mlagents-envs==1.1.0",
}


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra of torchspecs brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise _missing(error.name or module, extra) from error


def require_folder(package: str, extra: str) -> Path:
    """The folder of a top-level package, which is not imported."""
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise _missing(package, extra)
    return Path(spec.origin).parent


def _missing(module: str, extra: str) -> MissingExtraError:
    return MissingExtraError(
        f"{module} is not installed. Install the {extra!r} extra of torchspecs:"
        f' pip install ".[{extra}]" in its checkout.{_FURTHER_STEPS.get(extra, "")}'
    )
