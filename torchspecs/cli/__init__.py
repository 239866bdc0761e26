"""The command line. Commands import torch only when they run, so that `--help` is instant."""

import os
import sys

import typer

from torchspecs.cli import comparing, exporting, inspecting, printing, runs, training
from torchspecs.errors import TorchSpecsError

app = typer.Typer(
    help="Action masks for TorchRL that are simple, right and fast.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("train")(training.train)
app.command("eval")(runs.evaluate)
app.command("play")(runs.play)
app.command("compare")(comparing.compare)
app.command("export")(exporting.export)
app.command("list")(inspecting.list_tasks)
app.command("show")(inspecting.show)
app.command("check")(inspecting.check)


def main() -> None:
    """Run a command. A user's mistake exits 2, with its message and no traceback."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    try:
        with printing.escaping():
            app(prog_name="torchspecs")
    except (TorchSpecsError, OSError) as error:
        printing.complain(f"{type(error).__name__}: {error}", error)
        sys.exit(2)
