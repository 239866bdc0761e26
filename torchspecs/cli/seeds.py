"""Runs `train` for one seed or for several, and reports the spread over them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchspecs.cli import arguments as shared, printing
from torchspecs.cli.printing import Result
from torchspecs.errors import RunError, SetupError
from torchspecs.storage.comparison import RETURN, find_groups, save_comparison
from torchspecs.storage.folder import RunFolder
from torchspecs.storage.seeds import finished_result, plan_seeds
from torchspecs.storage.spread import Spread, spread_of
from torchspecs.tasks.registry import as_task
from torchspecs.training.trainer import train

# The entries of a result that hold a number per name, with the prefix of their columns.
_BY_NAME = {"figures": "", "return_by_group": "return/", "return_by_mission": "mission/"}


def train_one(options: Mapping[str, Any]) -> Result:
    """Train, and return what is to be printed."""
    arguments = {"progress": True, **options}
    if arguments.get("resume") and "out" in arguments:
        _refuse_folder_of_seeds(RunFolder(arguments["out"]))
    if arguments.get("eval_env"):
        shared.task_id(arguments["eval_env"])
    result = train(shared.task_id(arguments.pop("task")), **arguments)
    totals = {"frames": result.frames, "seconds": result.seconds}
    return printing.scores(result) | totals | _places(result.out, result.out / "curve.png")


def _places(out: Path, curve: Path) -> dict[str, str]:
    return {"out": str(out), "learning_curve": str(curve)}


def _refuse_folder_of_seeds(folder: RunFolder) -> None:
    seeds = [] if folder.checkpoint.exists() else folder.seeds()
    if seeds:
        raise RunError(
            f"{folder.path} holds one run per seed. To resume them, add --seeds"
            f" {','.join(map(str, seeds))}"
        )


def train_seeds(options: Mapping[str, Any], *, as_json: bool) -> None:
    """Train one run per seed, one after another, and print their results."""
    # The id as a run spells it.
    arguments = {**options, "task": as_task(shared.task_id(options["task"]))[0]}
    seeds = arguments.pop("seeds")
    given_out = arguments.pop("out", None)
    if given_out is None and arguments.get("resume"):
        raise SetupError("to resume, name the folder of the seeds with --out.")
    folder = RunFolder(given_out) if given_out else RunFolder.unused(arguments["task"])
    out = folder.path
    results = []
    with folder.claimed():
        for count, plan in enumerate(plan_seeds(out, seeds, arguments), 1):
            run = RunFolder(plan["out"])
            stored = finished_result(plan)
            state = "has finished" if stored else "trains"
            printing.complain(
                f"Seed {plan['seed']} ({count} of {len(seeds)}) {state} in {run.path}"
            )
            result = stored | _places(run.path, run.curve) if stored else train_one(plan)
            results.append({"seed": plan["seed"], **result})
    groups = find_groups(Path(result["out"]) for result in results)
    picture = save_comparison(groups, RETURN, out / "seeds.png")
    places = _places(out, picture)
    if as_json:
        printing.print_json(printing.with_flat_figures(_summary(results) | places))
        return
    printing.print_table(_table(results))
    printing.print_entry("mask_source", results[0]["mask_source"] or "no mask")
    for name, place in places.items():
        printing.print_entry(name, place)


def _by_name(results: list[Result], key: str) -> dict[str, list[float | None]]:
    """Each name under `key`, with its value in each result, or None where that lacks it."""
    tables = [result.get(key, {}) for result in results]
    names = dict.fromkeys(name for table in tables for name in table)
    return {name: [table.get(name) for table in tables] for name in names}


def _spread(values: list[float | None]) -> Spread:
    return spread_of([value for value in values if value is not None])


def _summary(results: list[Result]) -> Result:
    """One run's keys, with means over seeds for the scores and totals for the counts."""
    returns = spread_of([result["mean_return"] for result in results])
    summary: Result = {
        "seeds": [result["seed"] for result in results],
        "mean_return": returns.mean,
        "standard_deviation": returns.standard_deviation,
        "standard_error": returns.standard_error,
    }
    for key in _BY_NAME:
        # With very many missions, a finished seed has not stored their returns.
        if all(key in result for result in results):
            by_name = _by_name(results, key)
            summary[key] = {name: _spread(values).mean for name, values in by_name.items()}
    summary["mask_source"] = results[0]["mask_source"]
    for key in ("illegal_actions", "frames", "seconds"):
        summary[key] = sum(result[key] for result in results)
    summary["runs"] = [printing.with_flat_figures(result) for result in results]
    return summary


def _table(results: list[Result]) -> list[list[str]]:
    """One row per seed, then the mean, the standard deviation and the standard error."""
    seeds = [str(result["seed"]) for result in results]
    columns = [["seed", *seeds, "mean", "std", "std error"]]
    columns.append(_score_column("return", [result["mean_return"] for result in results]))
    for key, prefix in _BY_NAME.items():
        by_name = _by_name(results, key)
        if key != "return_by_group" or len(by_name) > 1:
            columns += [_score_column(prefix + name, values) for name, values in by_name.items()]
    counts = ["frames", "seconds"]
    if results[0]["mask_source"]:
        counts.append("illegal_actions")
    for key in counts:
        cells = [printing.number(result[key]) for result in results]
        columns.append([key.replace("_", " "), *cells, "", "", ""])
    return [list(row) for row in zip(*columns, strict=True)]


def _score_column(heading: str, values: list[float | None]) -> list[str]:
    spread = _spread(values)
    numbers = [*values, spread.mean, spread.standard_deviation, spread.standard_error]
    return [heading, *map(printing.number, numbers)]
