"""Gathers the figures that envs put in `info` at the end of an episode."""

import json
import math
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchspecs._compat.python import warn_caller
from torchspecs.algorithms.returns.advantage import agent_flags, by_agent
from torchspecs.diagnostics.columns import column_of
from torchspecs.envs.infos import Ending, figure_name
from torchspecs.evaluation.scores import means_by_key
from torchspecs.spec.groups import Group

# An env that puts an id into its keys would add columns to a run's metrics without end.
MAX_FIGURES = 256
Figures = dict[str, float]


class FigureMeans:
    """Averages a run's figures by name. It keeps the first `MAX_FIGURES` names that it meets."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._has_warned = False

    def of(self, episodes: Iterable[Figures]) -> Figures:
        """Each figure's mean over the episodes that have it."""
        return means_by_key(
            pair for one in episodes for pair in one.items() if self._keeps(pair[0])
        )

    def _keeps(self, name: str) -> bool:
        if len(self._names) < MAX_FIGURES:
            self._names.add(name)
        elif name not in self._names and not self._has_warned:
            self._has_warned = True
            warn_caller(
                f"The env's infos hold more than {MAX_FIGURES} different figures. Only the first"
                f" {MAX_FIGURES} get a column of the run's metrics; the result's `figures` has all"
                " of its evaluation. Leave one out by starting its key with _."
            )
        return name in self._names


class RunFigures:
    """Gives the figures of the episodes that ended in each batch of a run.

    `take` gives those that the simulators have reported since it was last called.
    """

    def __init__(self, groups: Iterable[Group], take: Callable[[], list[Figures]]) -> None:
        self._groups, self._take, self._means = list(groups), take, FigureMeans()

    def __call__(self, batch: TensorDictBase, taken: Container[str] = ()) -> Figures:
        """The batch's columns of metrics, none of which is named like one of `taken`."""
        episodes, following = self._take(), batch.get("next")
        for group in self._groups:
            if entries := info_entries(group, following):
                ended = agent_flags(group, following, "done")
                if "done" in batch.keys():  # An agent that is out stays done.
                    ended = ended & ~agent_flags(group, batch, "done")
                episodes += figures_where(entries, ended)
        return {column_of(name, taken): value for name, value in self._means.of(episodes).items()}


def info_entries(group: Group, td: TensorDictBase) -> dict[str, Tensor]:
    """The figures under a tensordict's "info" and its group's, as `[*batch, n_agents]`."""
    entries = {}
    for key, leading in {"info": td.shape, group.key("info"): group.leading_shape(td)}.items():
        for name, value in _leaves(td.get(key, None), ""):
            if value.shape in (leading, (*leading, 1)) and not value.is_complex():
                entries[name] = by_agent(group, td, value.reshape(*leading, 1))
    return entries


def _leaves(value: object, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and name:
        yield name, value
    for key in value.keys() if isinstance(value, TensorDictBase) else ():
        if inner := figure_name(name, key):
            yield from _leaves(value.get(key), inner)  # type: ignore[attr-defined]


def figures_where(entries: dict[str, Tensor], chosen: Tensor) -> list[Figures]:
    """The figures of each chosen row of `info_entries`."""
    columns = [value[chosen].to("cpu", torch.float64).tolist() for value in entries.values()]
    rows = zip(*columns, strict=True) if columns else [()] * int(chosen.sum())
    return [{n: v for n, v in zip(entries, row, strict=True) if not math.isnan(v)} for row in rows]


class Mailbox:
    """Keeps a process's figures until they are taken."""

    def __init__(self) -> None:
        self._figures: list[Figures] = []

    def put(self, ending: Ending) -> None:
        self._figures.append(ending.figures)

    def take(self) -> list[Figures]:
        taken, self._figures = self._figures, []
        return taken


class FileMailbox(Mailbox):
    """One that a worker fills during a batch, and the main process empties after it.

    A batch can hold only what has a spec, and TorchRL 0.11 cannot call a method of a worker's env.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def put(self, ending: Ending) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(ending.figures) + "\n")

    def take(self) -> list[Figures]:
        if not self._path.exists():
            return []
        lines = self._path.read_text().splitlines()
        self._path.unlink()
        return [json.loads(line) for line in lines]
