"""Arguments that several commands take, and their printing."""

import json
import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from typer import Argument, Option

from torchspecs.errors import SetupError

_PANEL, _MASK_PANEL = "Observations", "The env's own mask"

Task = Annotated[
    str, Argument(help="A task id such as gym/Taxi-v4, or module:function that returns an env.")
]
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
    Option("--idle-branches", help="An empty branch takes action 0.", rich_help_panel=_MASK_PANEL),
]
MlpKeys = Annotated[
    list[str] | None, Option(help="Vector observations, comma-separated.", rich_help_panel=_PANEL)
]
CnnKeys = Annotated[
    list[str] | None, Option(help="Image observations, comma-separated.", rich_help_panel=_PANEL)
]
FrameStack = Annotated[int | None, Option(help="Frames in each image.", rich_help_panel=_PANEL)]
Grayscale = Annotated[
    bool | None, Option("--grayscale", help="One channel for images.", rich_help_panel=_PANEL)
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
    place = False if mask and mask.strip().lower() == "false" else mask
    return {"mask": place, "mask_form": form, "idle_branches": idle}


def names(values: list[str] | None) -> list[str] | None:
    """The items of a flag that may repeat, or hold a list with commas."""
    items = [item.strip() for value in values or () for item in value.strip("[]").split(",")]
    return [item for item in items if item] or None


def env_kwargs(pairs: list[str] | None) -> dict[str, Any] | None:
    """Read NAME=VALUE pairs; a value is a number, true or false, a JSON list, or else text."""
    kwargs = {}
    for pair in pairs or ():
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not equals or not name:
            raise SetupError(f"--env-arg is {pair!r}; expected NAME=VALUE, as in n_agents=3.")
        keyword = {"true": "true", "false": "false", "none": "null"}.get(text.lower(), text)
        try:
            kwargs[name] = json.loads(keyword)
        except json.JSONDecodeError:
            kwargs[name] = text
    return kwargs or None


def console() -> Console:
    """A console that prints users' names as they are."""
    return Console(markup=False, highlight=False, emoji=False)


def print_result(result: Any, more: Mapping[str, Any], *, as_json: bool) -> None:
    """Print the metrics of an evaluation or a run, then `more`: one per line, or as JSON."""
    figures = {"mean_return": result.mean_return, **result.figures}
    figures |= {
        "mask_source": result.mask_source,
        "illegal_actions": result.illegal_actions,
        **more,
    }
    if as_json:
        not_numbers = [k for k, v in figures.items() if isinstance(v, float) and math.isnan(v)]
        print(json.dumps(figures | dict.fromkeys(not_numbers)))
        return
    if result.mask_source is None:  # Nothing could have counted as illegal.
        figures["mask_source"] = "no mask"
        del figures["illegal_actions"]
    for name, value in figures.items():
        if isinstance(value, Mapping):
            print(name.replace("_", " "))
            for inner, number in value.items():
                print(f"  {inner:<16} {number:.3f}")
        else:
            text = f"{value:.3f}" if isinstance(value, float) else value
            print(f"{name.replace('_', ' '):<18} {text}")
