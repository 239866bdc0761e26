"""Finds runs, and sorts them into groups that differ only in their seed."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchspecs.diagnostics.columns import GREEDY, OWN_COLUMNS, figure_in
from torchspecs.diagnostics.comparison_plot import plot_comparison
from torchspecs.errors import RunError, UnknownNameError, unknown_name
from torchspecs.storage.folder import RunFolder
from torchspecs.storage.spread import Spread, band_of, spread_of
from torchspecs.training.options import Options

RETURN = "greedy_return"
_KIND = ("task", "algorithm")
# How the settings begin that make returns incomparable.
_OF_THE_ENV = (
    "env_kwargs.",
    "eval_env",
    "mask",
    "missions",
    "task_rule",
    "own_rule",
    "own_mask",
    "code.env",
    "code.rule",
    "code.mask",
)


@dataclass(frozen=True)
class Run:
    """A run's folder, its seed, its other settings, and its rows of metrics."""

    path: Path
    seed: int
    settings: dict[str, Any]
    history: list[dict[str, float]]

    def curve(self, metric: str) -> list[tuple[float, float]]:
        """The `(frames, value)` of each row that has this metric."""
        return [(row["frames"], row[metric]) for row in self.history if metric in row]

    @property
    def finished(self) -> bool:
        """False if it trained on after its last evaluation."""
        return bool(self.history) and RETURN in self.history[-1]


@dataclass(frozen=True)
class RunGroup:
    """Runs that differ only in their seed. `settings` holds what sets it apart from the others."""

    name: str
    runs: list[Run]
    settings: dict[str, Any]

    def final(self, metric: str) -> Spread | None:
        """The spread of the runs' last values of a metric; None if no run has one."""
        curves = (run.curve(metric) for run in self.runs)
        values = [curve[-1][1] for curve in curves if curve]
        return spread_of(values) if values else None


def settings_of(content: Mapping[str, Any]) -> dict[str, Any]:
    """All that a checkpoint says of how it was trained, but for the seed."""
    options = Options().record() | content["options"]
    del options["seed"]
    env_kwargs = options.pop("env_kwargs")
    settings = {
        "task": content["task"],
        "eval_env": content["eval_env"] or None,
        "init": True if content["init"] else None,  # Each seed may have its own.
        **options,
        **{f"env_kwargs.{name}": value for name, value in env_kwargs.items()},
        **{f"own_{name}": True for name in content["needs"] if name != "dependent"},
        **{f"code.{name}": text for name, text in content["code"].items()},
        "curriculum": None if content["mission_weights"] is None else True,
    }
    # Through JSON, so that a tuple equals a list.
    return json.loads(json.dumps(settings))


def differing(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """The names of the settings that are not the same in all of these."""
    names = dict.fromkeys(name for each in settings for name in each)
    return [n for n in names if any(each.get(n) != settings[0].get(n) for each in settings)]


def find_groups(paths: Iterable[Path]) -> list[RunGroup]:
    """Group the runs in or below `paths`. Runs of a group lie side by side in one folder."""
    folders = {each.resolve(): each for path in paths for each in _run_folders(path)}
    alike: dict[tuple[Path, Hashable], list[Run]] = defaultdict(list)
    for run in map(_read, folders.values()):
        given = {name: value for name, value in run.settings.items() if value is not None}
        alike[_home(run), _frozen(given)].append(run)
    groups = []
    for runs in alike.values():
        # Two runs of one seed are no two samples. They differ in code, which a run does not hold.
        repeats = len({run.seed for run in runs}) < len(runs)
        groups += [[run] for run in runs] if repeats else [sorted(runs, key=lambda r: r.seed)]
    varied = differing([runs[0].settings for runs in groups])
    return [
        RunGroup(name, runs, {key: runs[0].settings.get(key) for key in varied})
        for name, runs in zip(_names(groups), groups, strict=True)
    ]


def _run_folders(path: Path) -> Iterator[Path]:
    top = RunFolder(path).path
    seen = set()
    count = 0
    for folder, inner, _ in os.walk(top, followlinks=True):
        is_run = RunFolder(folder).checkpoint.is_file()
        real = os.path.realpath(folder)
        is_loop = real in seen
        seen.add(real)
        inner[:] = [] if is_run or is_loop else sorted(n for n in inner if not n.startswith("."))
        if is_run:
            count += 1
            yield Path(folder)
    if not count:
        problem = "has no run in it or below it" if top.is_dir() else "is not a folder"
        raise RunError(f"{top} {problem}. Give folders that `train` wrote, or one that holds them.")


def _read(path: Path) -> Run:
    folder = RunFolder(path)
    content = folder.read()
    return Run(path, content["options"]["seed"], settings_of(content), folder.history(content))


def _home(run: Run) -> Path:
    return Path(os.path.abspath(run.path)).parent


def _frozen(value: object) -> Hashable:
    if isinstance(value, dict):
        return frozenset((name, _frozen(item)) for name, item in value.items())
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _names(groups: list[list[Run]]) -> list[str]:
    """Each group's own folder if it has one, and what sets it apart from the others."""
    firsts = [runs[0] for runs in groups]
    sharing = Counter(map(_home, firsts))
    kinds = defaultdict(list)
    tasks = defaultdict(list)
    for run in firsts:
        kinds[_kind(run)].append(run.settings)
        tasks[run.settings["task"]].append(run.settings)
    main = [name for name in differing([run.settings for run in firsts]) if name in _KIND]
    # Each task and algorithm has defaults of its own, which would bury what the user varied.
    varied = {kind: _worth_showing(settings) for kind, settings in kinds.items()}
    of_the_env = {
        task: [name for name in _worth_showing(settings) if name.startswith(_OF_THE_ENV)]
        for task, settings in tasks.items()
    }
    names = []
    for runs, run in zip(groups, firsts, strict=True):
        keys = main + of_the_env[run.settings["task"]] + varied[_kind(run)]
        shown = {name: run.settings.get(name) for name in keys}
        apart = ", ".join(filter(None, map(_setting, shown, shown.values())))
        is_seed = len(runs) > 1 or run.path.name == f"seed-{run.seed}"
        folder = _home(run).name if sharing[_home(run)] == 1 else ""
        folder = folder if is_seed else Path(os.path.abspath(run.path)).name
        names.append(f"{folder} ({apart})" if folder and apart else folder or apart)
    counts = Counter(names)
    return [
        name if name and counts[name] == 1 else f"{name} [{run.path}]".strip()
        for name, run in zip(names, firsts, strict=True)
    ]


def _kind(run: Run) -> tuple[str, ...]:
    return tuple(run.settings[name] for name in _KIND)


def _worth_showing(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """The settings that differ. Code is named only where the runs that have some differ in it."""
    return [
        name
        for name in differing(settings)
        if not name.startswith("code.") or len({each.get(name) for each in settings} - {None}) > 1
    ]


def _setting(name: str, value: object) -> str:
    items = value if isinstance(value, list) else [value]
    text = ",".join(f"{item:.4g}" if isinstance(item, float) else str(item) for item in items)
    if name in _KIND or name.startswith("own_"):
        return "" if value is None else name if value is True else text
    if name.startswith("code.") and value is None:
        return ""
    label = name.partition(".")[2] or name
    return f"{label}={text if len(text) <= 40 else text[:37] + '...'}"


def metrics_of(groups: Iterable[RunGroup]) -> list[str]:
    """Every column of these runs' metrics."""
    rows = (row for group in groups for run in group.runs for row in run.history)
    return list(dict.fromkeys(name for row in rows for name in row))


def find_metric(groups: Sequence[RunGroup], wanted: str) -> str:
    """The column of this name. A figure is its value in the evaluations, or "train/<figure>"."""
    columns = metrics_of(groups)
    known = {"return": RETURN} if RETURN in columns else {}
    known |= {column: column for column in columns}
    known |= {f"train/{name}": column for column in columns if (name := figure_in(column))}
    figures = (column.removeprefix(GREEDY) for column in columns if column.startswith(GREEDY))
    known |= {name: GREEDY + name for name in figures if name not in OWN_COLUMNS}
    alike = [name for name in known if _folded(name) == _folded(wanted)]
    if wanted not in known and len(alike) != 1:
        raise UnknownNameError(unknown_name("metric", wanted, known))
    return known[wanted if wanted in known else alike[0]]


def _folded(name: str) -> str:
    return name.strip().lower().replace("-", "_").replace(" ", "_")


def save_comparison(groups: Sequence[RunGroup], metric: str, path: Path) -> Path:
    """Plot the metric of each group that has it."""
    drawn = {}
    for group in groups:
        band = band_of([run.curve(metric) for run in group.runs])
        if band is not None and (final := group.final(metric)) is not None:
            drawn[group.name] = band, final.values
    return plot_comparison(drawn, metric, path)
