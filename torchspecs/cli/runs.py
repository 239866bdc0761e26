"""`torchspecs eval` and `play`, which open a run."""

import secrets
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from torchspecs.cli import arguments as shared, printing, values

OtherTask = Annotated[
    str | None, Option(help="A task id or module:function, in place of the run's own.")
]
Best = Annotated[
    bool, Option("--best", help="Take the weights of the best evaluation, not the last ones.")
]
Simulations = Annotated[
    int | None, Option(metavar="N", help="In a game, the policy guides a tree search of this size.")
]
Sample = Annotated[bool, Option("--sample", help="Sample the actions; by default greedy.")]


def evaluate(
    run: shared.Run,
    episodes: Annotated[int, Option(min=1, help="Episodes to play.")] = 300,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="Seeds the envs and the opponent.")] = 0,
    opponent: shared.Opponent = None,
    simulations: Simulations = None,
    sample: Sample = False,
    gif: Annotated[Path | None, Option(help="Save one episode as an animation.")] = None,
    plot: Annotated[Path | None, Option(help="Save a plot of one episode's masks.")] = None,
    best: Best = False,
    task: OtherTask = None,
    missions: shared.Missions = None,
    env_arg: shared.EnvArgs = None,
    task_rule: shared.TaskRule = None,
    as_json: shared.Json = False,
    mask: shared.Mask = None,
    mask_form: shared.MaskForm = None,
    idle_branches: shared.IdleBranches = None,
) -> None:
    """Score a run's policy; in a game, against an opponent, by default a random one."""
    from torchspecs.games.opponents.names import spelled
    from torchspecs.storage.folder import RunFolder
    from torchspecs.storage.playback import Playback

    changes: dict[str, Any] = {"missions": missions, "task_rule": task_rule}
    changes |= {"env_kwargs": values.env_kwargs(env_arg or [])}
    changes |= shared.mask_options(mask, mask_form, idle_branches)
    changes |= {"opponent": opponent, "simulations": simulations, "greedy": not sample}
    checkpoint = RunFolder(run, best=best).checkpoint
    playback = Playback(checkpoint, task and shared.task_id(task), **changes)
    pictures = {}
    if gif:
        pictures["gif"] = str(playback.save_gif(gif, seed))
    if plot:
        pictures["plot"] = str(playback.save_mask_plot(plot, seed))
    result = playback.evaluate(episodes, seed)
    against = {"opponent": spelled(opponent or "random")} if result.outcomes else {}
    printing.print_result(printing.scores(result) | against | pictures, as_json=as_json)


def play(
    run: shared.Run,
    seat: Annotated[str, Option(help="Your agent, by its name or by its number from 0.")] = "0",
    simulations: Simulations = None,
    sample: Sample = False,
    seed: Annotated[
        int | None, Option(min=0, max=2**32 - 1, help="Seeds the deal; by default a new one.")
    ] = None,
    best: Best = False,
    task: OtherTask = None,
    env_arg: shared.EnvArgs = None,
) -> None:
    """Play a game against a run's policy, in the terminal."""
    from torchspecs.cli.playing import play_game
    from torchspecs.storage.folder import RunFolder
    from torchspecs.storage.playback import Playback

    style: dict[str, Any] = {"simulations": simulations, "greedy": not sample}
    style |= {"env_kwargs": values.env_kwargs(env_arg or [])}
    playback = Playback(
        RunFolder(run, best=best).checkpoint, task and shared.task_id(task), **style
    )
    with playback.playing(1, secrets.randbits(31) if seed is None else seed) as parts:
        play_game(*parts, seat)
