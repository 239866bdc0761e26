"""`torchspecs train`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from torchspecs.cli import printing
from torchspecs.cli.arguments import TASK_HELP
from torchspecs.cli.flags import FIELDS, Flag, read_flags, with_flags
from torchspecs.errors import SetupError


@with_flags(*FIELDS, defaults=True)
def train(
    task: Annotated[str | None, Argument(help=f"{TASK_HELP} Or name it in --config.")] = None,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="Options in YAML, JSON or TOML. Flags win.")
    ] = None,
    **flags: Flag,
) -> None:
    """Train a masked policy.

    The task, the algorithm and the network may have defaults of their own.
    """
    given = read_flags(flags)
    if task is not None:
        given["task"] = task
    if config:
        from torchspecs.cli.config import with_config

        given = with_config(config, given)
    options = {name: value for name, value in given.items() if value is not None}
    if "task" not in options:
        raise SetupError(
            "no task is given. Name one, as in `torchspecs train gym/Taxi-v4`, or give `task` in"
            " the --config file. `torchspecs list` shows them all."
        )
    if "seed" in options and "seeds" in options:
        raise SetupError("both seed and seeds are given. Keep seed for one run, or else seeds.")
    if options.pop("central_critic_agents", False):
        if "central_critic" in options:
            raise SetupError("both central-critic and central-critic-agents are given. Keep one.")
        options["central_critic"] = "agents"
    from torchspecs.cli.seeds import train_one, train_seeds

    as_json = options.pop("as_json", False)
    try:
        if "seeds" in options:
            train_seeds(options, as_json=as_json)
        else:
            printing.print_result(train_one(options), as_json=as_json)
    except KeyboardInterrupt as stop:
        printing.complain(
            "Stopped. To continue, repeat the command with --out FOLDER --resume.", stop
        )
        raise typer.Exit(130) from None
