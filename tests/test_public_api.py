"""Pins the public names, signatures and flags. `python -m tests.test_public_api` adds new ones."""

import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

import typer.main

import torchspecs as ts
from torchspecs.cli import app
from torchspecs.policies.acting.memory import Memory
from torchspecs.training.loop import Now
from torchspecs.training.options import Options
from torchspecs.training.scores import Evaluation

PINNED = Path(__file__).parent / "data" / "public_api.txt"


def arguments(name, fn):
    yield name
    for position, parameter in enumerate(inspect.signature(fn).parameters.values()):
        positional = parameter.kind == parameter.POSITIONAL_OR_KEYWORD
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        if parameter.name != "self" and (positional or not parameter.name.startswith("_")):
            yield f"{name}({position if positional else '*'}: {parameter.name}{default})"


def members(name, cls):
    for owner in (base for base in cls.__mro__ if base.__module__.startswith("torchspecs")):
        for member, value in vars(owner).items():
            if member == "__init__" or not member.startswith("_"):
                resolved, label = getattr(cls, member, value), f"{name}.{member}"
                yield from arguments(label, resolved) if inspect.isroutine(resolved) else [label]


def surface():
    lines = set(ts.__all__)
    for name in ts.__all__:
        value = getattr(ts, name)
        lines.update((members if inspect.isclass(value) else arguments)(name, value))
    lines.update(f"train(option: {field.name})" for field in dataclasses.fields(Options))
    lines.update(f"train().{field.name}" for field in dataclasses.fields(ts.TrainResult))
    for label, cls in {"evaluate()": Evaluation, "now": Now, "memory()": Memory}.items():
        fields = getattr(cls, "__dataclass_fields__", ())
        lines.update(f"{label}.{name}" for name in (*fields, *vars(cls)) if name[0] != "_")
    for name, command in typer.main.get_command(app).commands.items():
        flags = (flag for option in command.params for flag in option.opts + option.secondary_opts)
        lines.update(f"$ {name} {flag}" for flag in flags)
    return lines


def test_the_public_surface_is_the_pinned_one():
    pinned = set(PINNED.read_text().splitlines())
    assert not pinned - surface(), "users' programs may lean on these"
    assert not surface() - pinned, "new public names stay for good; if they are meant, pin them"


def test_every_error_is_one_of_ours():
    errors = [getattr(ts, name) for name in ts.__all__ if name.endswith("Error")]
    assert all(issubclass(error, ts.TorchSpecsError) for error in errors)


def test_every_public_name_is_in_the_manual():
    docs = Path(__file__).parent.parent / "docs"
    text = (docs / "api.md").read_text() + (docs / "errors.md").read_text()
    assert [name for name in ts.__all__ if name not in text] == []


def test_importing_the_package_loads_no_torch():
    code = "import sys, torchspecs; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


if __name__ == "__main__":
    kept = set(PINNED.read_text().splitlines()) if PINNED.exists() else set()
    PINNED.write_text("".join(f"{line}\n" for line in sorted(kept | surface())))
