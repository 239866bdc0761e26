"""`torchspecs train`: its flags."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from torchspecs.cli import arguments as shared, printing, values
from torchspecs.errors import SetupError

_SCHEDULE = "N[,END[,SHARE]]"


def _in(panel: str) -> Any:
    def option(text: str, *flags: str, **kwargs: Any) -> Any:
        return Option(*flags, help=text, rich_help_panel=panel, **kwargs)

    return option


_learning = _in("Learning (by default, the task's own settings)")
_nets, _evaluation, _scale = _in("Networks"), _in("Evaluation"), _in("Scale")
_replay = _in("Algorithms with a replay buffer")


def train(
    task: Annotated[
        str | None, Argument(help=f"{shared.TASK_HELP} Or name it in --config.")
    ] = None,
    algorithm: Annotated[
        str | None, Option(metavar="NAME", help="ppo (the default), dqn, iql, vdn, qmix or sac.")
    ] = None,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="Options in YAML, JSON or TOML. Flags win.")
    ] = None,
    seed: Annotated[int | None, Option(help="Seeds the envs, weights and sampling.")] = None,
    seeds: Annotated[
        str | None, Option(metavar="0,1,2", help="One run per seed, each in OUT/seed-N.")
    ] = None,
    frames: Annotated[
        float | None, Option(metavar="N", help="Stop after this many env steps.")
    ] = None,
    target_return: Annotated[float | None, Option(help="Stop at this greedy return.")] = None,
    out: Annotated[Path | None, Option(help="The run folder; by default under runs/.")] = None,
    resume: Annotated[bool | None, Option("--resume", help="Continue the run in --out.")] = None,
    overwrite: Annotated[
        bool | None, Option("--overwrite", help="Replace the run in --out.")
    ] = None,
    init: Annotated[
        Path | None, Option(metavar="RUN", help="Start from this run's weights.")
    ] = None,
    opponent: shared.Opponent = None,
    missions: shared.Missions = None,
    env_arg: shared.EnvArgs = None,
    task_rule: shared.TaskRule = None,
    tensorboard: Annotated[bool | None, Option(help="Log to TensorBoard too.")] = None,
    as_json: shared.Json = False,
    num_envs: Annotated[int | None, _learning("Envs stepped together.")] = None,
    steps: Annotated[int | None, _learning("Steps per env in a batch.")] = None,
    minibatch: Annotated[int | None, _learning("Frames per minibatch.")] = None,
    epochs: Annotated[int | None, _learning("Passes over each batch.")] = None,
    lr: Annotated[
        str | None, _learning("Adam's learning rate; 1e-3,1e-4 is a schedule.", metavar=_SCHEDULE)
    ] = None,
    gamma: Annotated[float | None, _learning("The discount factor.")] = None,
    entropy: Annotated[
        str | None, _learning("The weight of the entropy bonus.", metavar=_SCHEDULE)
    ] = None,
    target_kl: Annotated[float | None, _learning("PPO ends an update beyond this KL.")] = None,
    buffer_size: Annotated[float | None, _replay("Frames that it holds.", metavar="N")] = None,
    warmup: Annotated[float | None, _replay("Frames before learning.", metavar="N")] = None,
    epsilon: Annotated[
        str | None, _replay("The chance of a random legal action.", metavar=_SCHEDULE)
    ] = None,
    network: Annotated[
        str | None, _nets("auto (the default), mlp, grid or candidates.", metavar="NAME")
    ] = None,
    hidden: Annotated[str | None, _nets("Layer sizes, as in 64,64.")] = None,
    normalize: Annotated[
        bool | None, _nets("Normalise observations and returns (default).")
    ] = None,
    share_params: Annotated[bool | None, _nets("A group's agents share weights (default).")] = None,
    central_critic: Annotated[bool | None, _nets("The critic sees the whole group.")] = None,
    recurrent: Annotated[str | None, _nets("Give the policy a memory: gru or lstm.")] = None,
    eval_episodes: Annotated[int | None, _evaluation("Episodes per evaluation.")] = None,
    eval_every: Annotated[
        float | None, _evaluation("Frames between evaluations.", metavar="N")
    ] = None,
    eval_env: Annotated[
        str | None, _evaluation("Evaluate on this task id or module:function.", metavar="TASK")
    ] = None,
    mlp_keys: shared.MlpKeys = None,
    cnn_keys: shared.CnnKeys = None,
    frame_stack: shared.FrameStack = None,
    vector_stack: shared.VectorStack = None,
    grayscale: shared.Grayscale = None,
    screen_size: shared.ScreenSize = None,
    workers: Annotated[int | None, _scale("Processes to split the envs across.")] = None,
    threads: Annotated[int | None, _scale("CPU threads for the networks; by default 1.")] = None,
    ray: Annotated[str | None, _scale("Run the workers on Ray.", metavar="ADDRESS")] = None,
    device: Annotated[str | None, _scale("As in cpu or cuda:0.")] = None,
    mask: shared.Mask = None,
    mask_form: shared.MaskForm = None,
    idle_branches: shared.IdleBranches = None,
) -> None:
    """Train a masked policy."""
    options = _read(dict(locals()))  # The flags have the names of `train`'s options.
    if config:
        from torchspecs.cli.config import with_config

        options = with_config(config, options)
    if "task" not in options:
        raise SetupError(
            "no task is given. Name one, as in `torchspecs train gym/Taxi-v4`, or give `task` in"
            " the --config file. `torchspecs list` shows them all."
        )
    if {"seed", "seeds"} <= options.keys():
        raise SetupError("both seed and seeds are given. Keep seed for one run, or else seeds.")
    from torchspecs.cli.seeds import train_one, train_seeds

    as_json = options.pop("json", False) or as_json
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


def _read(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, as `train` takes them."""
    del flags["config"], flags["as_json"]
    flags["env_kwargs"] = values.env_kwargs(flags.pop("env_arg") or []) or None
    flags |= {name: values.names(flags[name] or []) for name in ("mlp_keys", "cnn_keys")}
    flags["mask"] = flags["mask"] and values.mask_place(flags["mask"])
    given = {name: value for name, value in flags.items() if value is not None}
    for name in given.keys() & values.READERS:
        given[name] = values.READERS[name](f"--{name}", given[name])
    return given
