"""Gathers the figures that envs put in `info` at the end of an episode."""

import math
from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from torchspecs._compat.python import warn_caller
from torchspecs.algorithms.returns.advantage import by_agent
from torchspecs.envs.infos import figure_name
from torchspecs.errors import listed
from torchspecs.spec.batch import Batch, as_path
from torchspecs.spec.groups import Group

Figures = dict[str, float]


class HasFigures(Protocol):
    """An episode. It `is_interrupted` if something above the simulator has ended it."""

    @property
    def figures(self) -> Figures: ...

    @property
    def is_interrupted(self) -> bool: ...


class KnownFigures:
    """Leaves out, from then on, any figure that an interrupted episode lacks.

    The simulator might have reported it at its own end. And the episodes that a step limit ends are
    the long ones, often the failures, so the mean of the others would mislead.
    """

    def __init__(self) -> None:
        self._known: set[str] | None = None  # None until an episode is interrupted.
        self._has_warned = False

    def of(self, episodes: Sequence[HasFigures]) -> list[Figures]:
        """Those of each episode."""
        for episode in episodes:
            if episode.is_interrupted:
                names = set(episode.figures)
                self._known = names if self._known is None else self._known & names
        known = self._known
        if known is None:
            return [episode.figures for episode in episodes]
        self._warn_of({name for episode in episodes for name in episode.figures} - known)
        return [
            {name: value for name, value in episode.figures.items() if name in known}
            for episode in episodes
        ]

    def _warn_of(self, unknown: Iterable[str]) -> None:
        if unknown and not self._has_warned:
            self._has_warned = True
            warn_caller(
                f"The figures {listed(sorted(unknown), 5)} are left out. A transform such as"
                " StepCounter ended some episodes before the simulator had reported them, and a"
                " mean over the others would be false. End the episodes in the simulator, and"
                " report the figures there for every ending."
            )


def info_entries(group: Group, states: Batch) -> dict[str, Tensor]:
    """The figures under the "info" of the states and of their group, as `[*batch, n_agents]`."""
    places = {("info",): states.batch_size, (*group.prefix, "info"): group.leading_shape(states)}
    entries = {}
    for prefix, leading in places.items():
        for key, value in states.items():
            path = as_path(key)
            if path[: len(prefix)] != prefix or not isinstance(value, Tensor):
                continue
            name = _dotted_name(path[len(prefix) :])
            if name and value.shape in (leading, (*leading, 1)) and not value.is_complex():
                entries[name] = by_agent(group, states, value.reshape(*leading, 1))
    return entries


def _dotted_name(path: Sequence[str]) -> str | None:
    name: str | None = ""
    for part in path:
        name = figure_name(name, part)
        if name is None:
            break
    return name


def figures_where(entries: dict[str, Tensor], chosen: Tensor) -> list[Figures]:
    """The figures of each chosen row of `info_entries`. NaN stands for no value."""
    rows: list[Figures] = [{} for _ in range(int(chosen.sum()))]
    for name, values in entries.items():
        for row, value in zip(rows, values[chosen].to("cpu", torch.float64).tolist(), strict=True):
            if not math.isnan(value):
                row[name] = value
    return rows
