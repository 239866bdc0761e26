"""Uses of JaxMARL's internals."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from types import ModuleType
from typing import Any

from torchspecs._extras import require


def import_smax() -> ModuleType:
    """While it is imported, JaxMARL sets the streams back to `sys.__stdout__` etc., and prints."""
    unread = io.StringIO()
    original = sys.__stdout__
    vars(sys)["__stdout__"] = unread
    try:
        with redirect_stdout(unread), redirect_stderr(sys.stderr):
            return require("jaxmarl.environments.smax", "smax")
    finally:
        vars(sys)["__stdout__"] = original


def units_alive(state: Any) -> Any:
    """Which units live in the state of an `EnemySMAX`: the allies, then the enemies."""
    return state.state.unit_alive


def rebuilt(kind: type, attributes: dict[str, object]) -> Any:
    """An `EnemySMAX` from its attributes. Its `__getattr__` sends pickle into endless recursion."""
    simulator: Any = object.__new__(kind)
    vars(simulator).update(attributes)
    return simulator
