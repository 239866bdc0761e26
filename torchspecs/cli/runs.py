"""`torchspecs train`, `eval` and `export`, which write and open a run."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from torchspecs.cli import arguments as shared
from torchspecs.errors import SetupError

OtherTask = Annotated[
    str | None, Option(help="A task id or module:function, in place of the run's own.")
]


def _ppo(text: str, *flags: str) -> Any:
    return Option(*flags, help=text, rich_help_panel="PPO (by default, the task's own settings)")


def _scale(text: str, **kwargs: Any) -> Any:
    return Option(help=text, rich_help_panel="Scale", **kwargs)


def train(
    task: shared.Task,
    seed: Annotated[int | None, Option(help="Seeds the envs, weights and sampling.")] = None,
    frames: Annotated[
        float | None, Option(metavar="N", help="Stop after this many env steps.")
    ] = None,
    target_return: Annotated[float | None, Option(help="Stop at this greedy return.")] = None,
    out: Annotated[Path | None, Option(help="The run folder; by default under runs/.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
    missions: shared.Missions = None,
    env_arg: shared.EnvArgs = None,
    task_rule: shared.TaskRule = None,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Log to TensorBoard too.")] = False,
    as_json: shared.Json = False,
    mlp_keys: shared.MlpKeys = None,
    cnn_keys: shared.CnnKeys = None,
    frame_stack: shared.FrameStack = None,
    grayscale: shared.Grayscale = None,
    screen_size: shared.ScreenSize = None,
    num_envs: Annotated[int | None, _ppo("Envs stepped together.")] = None,
    steps: Annotated[int | None, _ppo("Steps per env in a batch.")] = None,
    minibatch: Annotated[int | None, _ppo("Frames per minibatch.")] = None,
    epochs: Annotated[int | None, _ppo("Passes over each batch.")] = None,
    lr: Annotated[float | None, _ppo("Adam's learning rate.")] = None,
    gamma: Annotated[float | None, _ppo("The discount factor.")] = None,
    entropy: Annotated[float | None, _ppo("The weight of the entropy bonus.")] = None,
    eval_episodes: Annotated[int | None, _ppo("Episodes per evaluation.")] = None,
    hidden: Annotated[str | None, _ppo("Layer sizes, as in 64,64.")] = None,
    central_critic: Annotated[
        bool | None, _ppo("The critic sees the whole group.", "--central-critic")
    ] = None,
    recurrent: Annotated[str | None, _ppo("Give the policy a memory: gru or lstm.")] = None,
    workers: Annotated[int | None, _scale("Processes to split the envs across.")] = None,
    threads: Annotated[int | None, _scale("CPU threads for the networks; by default 1.")] = None,
    ray: Annotated[str | None, _scale("Run the workers on Ray.", metavar="ADDRESS")] = None,
    device: Annotated[str | None, _scale("As in cpu or cuda:0.")] = None,
    mask: shared.Mask = None,
    mask_form: shared.MaskForm = None,
    idle_branches: shared.IdleBranches = None,
) -> None:
    """Train a masked policy with PPO."""
    options = dict(locals())  # The flags have the names of `train`'s options.
    from torchspecs.training.trainer import train as run

    del options["task"], options["as_json"]
    options |= {"env_kwargs": shared.env_kwargs(options.pop("env_arg")), "hidden": _sizes(hidden)}
    options |= {"mlp_keys": shared.names(mlp_keys), "cnn_keys": shared.names(cnn_keys)}
    options |= shared.mask_options(mask, mask_form, idle_branches)
    try:
        result = run(shared.task_id(task), progress=True, **options)
    except KeyboardInterrupt:
        print("Stopped. Continue the run with --out FOLDER --resume.", file=sys.stderr)
        raise typer.Exit(130) from None
    more = {
        "episodes": result.episodes,
        "frames": result.frames,
        "seconds": result.seconds,
        "out": str(result.out),
        "learning_curve": str(result.out / "curve.png"),
    }
    shared.print_result(result, more, as_json=as_json)


def _sizes(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(size) for size in shared.names([text]) or ()]
    except ValueError:
        raise SetupError(f"--hidden is {text!r}; expected layer sizes, as in 64,64.") from None


def evaluate(
    run: shared.Run,
    episodes: Annotated[int, Option(min=1, help="Episodes to play.")] = 300,
    seed: Annotated[
        int, Option(min=0, max=2**32 - 1, help="Seeds the envs and a random opponent.")
    ] = 0,
    gif: Annotated[Path | None, Option(help="Save one episode as an animation.")] = None,
    plot: Annotated[Path | None, Option(help="Save a plot of one episode's masks.")] = None,
    task: OtherTask = None,
    missions: shared.Missions = None,
    task_rule: shared.TaskRule = None,
    as_json: shared.Json = False,
    mask: shared.Mask = None,
    mask_form: shared.MaskForm = None,
    idle_branches: shared.IdleBranches = None,
) -> None:
    """Play a run's greedy policy; in a turn-based game, against a random opponent."""
    from torchspecs.training.runs.playback import Playback

    changes = {"missions": missions, "task_rule": task_rule}
    changes |= shared.mask_options(mask, mask_form, idle_branches)
    playback = Playback(run, task and shared.task_id(task), **changes)
    pictures = {}
    if gif:
        pictures["gif"] = str(playback.save_gif(gif, seed))
    if plot:
        pictures["plot"] = str(playback.save_mask_plot(plot, seed))
    result = playback.evaluate(episodes, seed)
    by_mission = {"return_by_mission": result.return_by_mission} if result.return_by_mission else {}
    more = {"episodes": result.episodes, **by_mission, **pictures}
    shared.print_result(result, more, as_json=as_json)


def export(
    run: shared.Run,
    target: Annotated[str, Option(help="generic, unity or godot.")] = "generic",
    out: Annotated[Path | None, Option(help="The model; by default RUN/TARGET.onnx.")] = None,
    group: Annotated[str | None, Option(help="The group, where there are several.")] = None,
    stochastic: Annotated[bool, Option("--stochastic", help="Sample; by default greedy.")] = False,
    logits: Annotated[bool, Option("--logits", help="Give the masked logits too.")] = False,
    task: OtherTask = None,
) -> None:
    """Export a run's policy as one ONNX file, mask included, and verify it."""
    from torchspecs.export.writer import export_onnx
    from torchspecs.training.runs.folder import RunFolder
    from torchspecs.training.runs.loading import load, load_env

    policy = load(run, env=load_env(run, env=shared.task_id(task)) if task else None)
    path = out or RunFolder(run).path / f"{target.strip().lower()}.onnx"
    export_onnx(
        policy, path, target=target, deterministic=not stochastic, group=group, logits=logits
    )
    print(f"Exported and verified {path}")
