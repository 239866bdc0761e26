"""The command line. Commands import torch only when they run, so that `--help` is instant."""

import os
import sys

import typer

from torchspecs.cli import inspecting, runs
from torchspecs.errors import TorchSpecsError

app = typer.Typer(
    help="Action masks for TorchRL that are simple, right and fast.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("train")(runs.train)
app.command("eval")(runs.evaluate)
app.command("export")(runs.export)
app.command("list")(inspecting.list_tasks)
app.command("show")(inspecting.show)
app.command("check")(inspecting.check)


def main() -> None:
    """Run a command. A user's mistake exits 2, with its message and no traceback."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    try:
        app(prog_name="torchspecs")
    except (TorchSpecsError, OSError) as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        sys.exit(2)
