"""Arguments that several commands take."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from torchspecs.cli import values

_PANEL, _MASK_PANEL = "Observations", "The env's own mask"

TASK_HELP = "A task id such as gym/Taxi-v4, or module:function that returns an env."

Task = Annotated[str, Argument(help=TASK_HELP)]
Run = Annotated[Path, Argument(help="The folder that `train` wrote.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, on the last line.")]
Missions = Annotated[Path | None, Option(help="A YAML or JSON file of missions.")]
EnvArgs = Annotated[
    list[str] | None,
    Option("--env-arg", metavar="NAME=VALUE", help="An argument for the simulator; may repeat."),
]
TaskRule = Annotated[
    bool | None, Option("--task-rule/--no-task-rule", help="Apply the task's own rule (default).")
]
Opponent = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="In a game: random, minimax[:PLIES], mcts[:SIMULATIONS], pool, self or a run folder.",
    ),
]
Mask = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The observation, info key, attribute or method with the env's mask, or false.",
        rich_help_panel=_MASK_PANEL,
    ),
]
MaskForm = Annotated[
    str | None,
    Option(help="allowed, forbidden, indices, joint or gymnasium.", rich_help_panel=_MASK_PANEL),
]
IdleBranches = Annotated[
    bool | None,
    Option(
        "--idle-branches/--no-idle-branches",
        help="An empty branch takes action 0.",
        rich_help_panel=_MASK_PANEL,
    ),
]
MlpKeys = Annotated[
    list[str] | None, Option(help="Vector observations, comma-separated.", rich_help_panel=_PANEL)
]
CnnKeys = Annotated[
    list[str] | None, Option(help="Image observations, comma-separated.", rich_help_panel=_PANEL)
]
FrameStack = Annotated[int | None, Option(help="Frames in each image.", rich_help_panel=_PANEL)]
VectorStack = Annotated[int | None, Option(help="Steps in each vector.", rich_help_panel=_PANEL)]
Grayscale = Annotated[
    bool | None,
    Option("--grayscale/--no-grayscale", help="One channel for images.", rich_help_panel=_PANEL),
]
ScreenSize = Annotated[int | None, Option(help="The side of an image.", rich_help_panel=_PANEL)]


def task_id(task: str) -> str:
    """The id to look up. A "module:function" is registered under that name."""
    from torchspecs.tasks.registry import register

    if ":" in task:
        sys.path.append(os.getcwd())
        register(task, task)
    return task


def mask_options(mask: str | None, form: str | None, idle: bool | None) -> dict[str, Any]:
    """The options of `with_mask` that these flags give."""
    return {"mask": mask and values.mask_place(mask), "mask_form": form, "idle_branches": idle}
