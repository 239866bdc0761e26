"""Reads another library's registry from its source, where importing it would take seconds."""

import ast
import sys
from contextlib import suppress
from pathlib import Path

from torchspecs._extras import require, require_folder


def registry_names(module: str, registry: str, extra: str) -> list[str]:
    """The names in the dict or list `registry` of `module`. Once imported, users' entries count."""
    if module not in sys.modules:
        package, *inner = module.split(".")
        path = require_folder(package, extra).joinpath(*inner)
        file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        with suppress(OSError, ValueError):
            return _literal_keys(file, registry)
    return list(getattr(require(module, extra), registry))


def _literal_keys(file: Path, registry: str) -> list[str]:
    for statement in ast.parse(file.read_bytes()).body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Dict(keys)) if name == registry and all(keys):
                return [ast.literal_eval(key) for key in keys if key]
            case ast.Assign(
                [ast.Name(name)], ast.Call(ast.Name("sorted"), [ast.List() as listed], [])
            ) if name == registry:
                return sorted(ast.literal_eval(listed))
    raise ValueError(f"{registry} is not written out in {file}.")
