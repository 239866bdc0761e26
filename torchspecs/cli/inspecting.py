"""`torchspecs list`, `show` and `check`, which look at tasks."""

from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table
from typer import Argument, Option

from torchspecs._text import printable
from torchspecs.cli import arguments as shared, printing, values


def list_tasks(
    text: Annotated[str, Argument(help="List only the ids that contain this.")] = "",
) -> None:
    """List the task ids."""
    from torchspecs.tasks import registry

    for task in registry.list_tasks():
        if text.lower() in task.lower():
            printing.say(task)


def show(
    task: shared.Task,
    picture: Annotated[Path | None, Option(help="Save what the network sees.")] = None,
    env_arg: shared.EnvArgs = None,
    mlp_keys: shared.MlpKeys = None,
    cnn_keys: shared.CnnKeys = None,
    frame_stack: shared.FrameStack = None,
    vector_stack: shared.VectorStack = None,
    grayscale: Annotated[bool, Option("--grayscale", help="One channel for images.")] = False,
    screen_size: shared.ScreenSize = None,
    mask: shared.Mask = None,
    mask_form: shared.MaskForm = None,
    idle_branches: shared.IdleBranches = None,
) -> None:
    """Show a task's groups, with their observation, action and mask specs."""
    from torchspecs.diagnostics.observation_picture import save_observation_picture
    from torchspecs.diagnostics.spec_table import SpecRow, spec_rows
    from torchspecs.torchrl.masking.action_spec import mask_info
    from torchspecs.training.env_config import EnvConfig
    from torchspecs.training.options import Options

    given = {
        "env_kwargs": values.env_kwargs(env_arg or []),
        "mlp_keys": values.names(mlp_keys or []),
        "cnn_keys": values.names(cnn_keys or []),
        "frame_stack": frame_stack,
        "vector_stack": vector_stack,
        "grayscale": grayscale,
        "screen_size": screen_size,
        **shared.mask_options(mask, mask_form, idle_branches),
    }
    env = EnvConfig.of(shared.task_id(task), Options.of(given)).build(None, 0)
    table = Table(title=printable(task), caption="Shapes are per agent.", box=None, pad_edge=False)
    for column in SpecRow._fields:
        table.add_column(column, overflow="fold", no_wrap=column in ("key", "shape", "dtype"))
    for row in spec_rows(env):
        table.add_row(*map(printable, row))
    printing.console().print(table)
    printing.say(f"Mask: {mask_info(env).source_text or 'no mask'}")
    if picture:
        printing.say(f"Saved {save_observation_picture(env, picture)}")


def check(
    task: shared.Task,
    env_arg: shared.EnvArgs = None,
    as_json: shared.Json = False,
    mask: shared.Mask = None,
    mask_form: shared.MaskForm = None,
    idle_branches: shared.IdleBranches = None,
) -> None:
    """Look for faults in a task's masks; exit 1 on one. The function may return (env, policy)."""
    from torchspecs.diagnostics.checker import check as run
    from torchspecs.masks.discovery.request import MaskRequest
    from torchspecs.simulators.vmas.internals import is_scenario_class
    from torchspecs.tasks.building import build_with_arguments
    from torchspecs.tasks.factories import check_call, resolve_factory
    from torchspecs.tasks.registry import find_task
    from torchspecs.torchrl.masking.wrapper import masked

    kwargs, policy = values.env_kwargs(env_arg or []), []
    options = shared.mask_options(mask, mask_form, idle_branches)
    if ":" in shared.task_id(task) and not is_scenario_class(create := resolve_factory(task)):
        check_call(create, kwargs)
        env, *policy = subject if isinstance(subject := create(**kwargs), tuple) else [subject]
        if (request := MaskRequest().updated(**options)) != MaskRequest():
            env = masked(env, None, request, "raise", quiet=True)
    else:
        env = build_with_arguments(find_task(task)[1], kwargs, ours=options, quiet=True)
    report = run(env, *policy)
    if as_json:
        print(report.to_json())
    else:
        printing.console().print(report)
    raise typer.Exit(0 if report.ok else 1)
