"""Runs `train` for one seed or for several, and reports the spread over them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchspecs.cli import arguments as shared, printing
from torchspecs.errors import RunError, SetupError
from torchspecs.storage.comparison import RETURN, find_groups, save_comparison
from torchspecs.storage.folder import RunFolder
from torchspecs.storage.seeds import finished_result, plan_seeds
from torchspecs.storage.spread import spread_of
from torchspecs.tasks.registry import as_task
from torchspecs.training.trainer import train

_BY_NAME = ("figures", "return_by_group", "return_by_mission")


def train_one(options: Mapping[str, Any]) -> dict[str, Any]:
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
    if not folder.checkpoint.exists() and (seeds := folder.seeds()):
        raise RunError(
            f"{folder.path} holds one run per seed. To resume them, add --seeds"
            f" {','.join(map(str, seeds))}"
        )


def train_seeds(options: Mapping[str, Any], *, as_json: bool) -> None:
    """Train one run per seed, one after another, and print their results."""
    # The id as a run spells it.
    arguments = {**options, "task": as_task(shared.task_id(options["task"]))[0]}
    seeds, given = arguments.pop("seeds"), arguments.pop("out", None)
    if given is None and arguments.get("resume"):
        raise SetupError("to resume, name the folder of the seeds with --out.")
    folder = RunFolder(given) if given else RunFolder.unused(arguments["task"])
    out, results = folder.path, []
    with folder.claimed():
        for count, plan in enumerate(plan_seeds(out, seeds, arguments), 1):
            run, stored = RunFolder(plan["out"]), finished_result(plan)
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
    for name, value in {"mask_source": results[0]["mask_source"] or "no mask", **places}.items():
        printing.print_entry(name, value)


def _values(results: list[dict[str, Any]], key: str) -> dict[str, list[float]]:
    """Each name's values under `key`, from the results that have it."""
    tables = [result.get(key, {}) for result in results]
    names = dict.fromkeys(name for table in tables for name in table)
    return {name: [table[name] for table in tables if name in table] for name in names}


def _summary(results: list[dict[str, Any]]) -> dict[str, Any]:
    """One run's keys, with means over seeds for the scores and totals for the counts."""
    returns = spread_of([result["mean_return"] for result in results])
    counts = ("illegal_actions", "frames", "seconds")
    # With very many missions, a finished seed has not stored their returns.
    complete = [key for key in _BY_NAME if all(key in result for result in results)]
    return {
        "seeds": [result["seed"] for result in results],
        "mean_return": returns.mean,
        "standard_deviation": returns.standard_deviation,
        "standard_error": returns.standard_error,
        **{
            key: {name: spread_of(some).mean for name, some in _values(results, key).items()}
            for key in complete
        },
        "mask_source": results[0]["mask_source"],
        **{key: sum(result[key] for result in results) for key in counts},
        "runs": list(map(printing.with_flat_figures, results)),
    }


def _table(results: list[dict[str, Any]]) -> list[list[str]]:
    """One row per seed, then the mean, the standard deviation and the standard error."""
    columns = [("return", [result["mean_return"] for result in results])]
    for key, prefix in zip(_BY_NAME, ("", "return/", "mission/"), strict=True):
        names = _values(results, key)
        if key != "return_by_group" or len(names) > 1:
            columns += [(prefix + n, [r.get(key, {}).get(n) for r in results]) for n in names]
    counts = ["frames", "seconds"] + ["illegal_actions"] * bool(results[0]["mask_source"])
    table = [["seed", *(str(result["seed"]) for result in results), "mean", "std", "std error"]]
    for name, cells in columns:
        spread = spread_of([cell for cell in cells if cell is not None])
        table.append([name, *map(printing.number, [*cells, *spread[:3]])])
    for key in counts:
        table.append(
            [key.replace("_", " "), *(printing.number(r[key]) for r in results), "", "", ""]
        )
    return [list(row) for row in zip(*table, strict=True)]
