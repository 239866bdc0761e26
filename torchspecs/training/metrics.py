"""The columns of a run's metrics that come from its batches and its evaluations."""

import statistics
from collections.abc import Container, Iterable, Sequence

from torchspecs._compat.python import warn_caller
from torchspecs.algorithms.returns.advantage import agent_flags
from torchspecs.diagnostics.columns import MISSION, column_of
from torchspecs.evaluation.constraint_figures import allowed_share
from torchspecs.evaluation.episodes import EpisodeSums, missions_where
from torchspecs.evaluation.figures import Figures, KnownFigures, figures_where, info_entries
from torchspecs.evaluation.scores import Evaluation, mean, means_by_key, means_by_mission
from torchspecs.missions.numbering import Numbering, numbers_by_name
from torchspecs.spec.batch import Batch
from torchspecs.spec.groups import Group
from torchspecs.training.progress import Row
from torchspecs.training.worker import Collected

# An env that puts an id into its keys would add columns to a run's metrics without end.
MAX_FIGURES = 256
_MAX_MISSION_COLUMNS = 100


class Metrics:
    """Reads a run's consecutive batches. With a `numbering`, it gives returns by mission too."""

    def __init__(self, groups: Iterable[Group], numbering: Numbering | None = None) -> None:
        self._groups = list(groups)
        if numbering and len(numbers_by_name(numbering.played)) > _MAX_MISSION_COLUMNS:
            numbering = None
        self._numbering = numbering
        self._known_figures = KnownFigures()
        self._training_names = _FigureNames()
        self._evaluation_names = _FigureNames()
        self.restart()

    def restart(self) -> None:
        """Forget the episodes that are under way."""
        self._sums = {group: EpisodeSums(group) for group in self._groups}

    def of_batch(self, batch: Batch) -> Row:
        """The share of actions allowed, and the returns of the episodes that end in the batch."""
        by_group: dict[str, list[float]] = {}
        by_mission: list[tuple[tuple[int, ...], float]] = []
        for group, sums in self._sums.items():
            returns, ended = sums.returns(batch)
            by_group[group.name or "agent"] = returns
            if self._numbering and ended is not None:
                by_mission += zip(missions_where(group, batch, ended), returns, strict=True)

        row: Row = {}
        shares = [allowed_share(group, batch) for group in self._groups]
        known_shares = [share for share in shares if share is not None]
        if known_shares:
            row["allowed_share"] = statistics.fmean(known_shares)
        all_returns = [value for returns in by_group.values() for value in returns]
        if all_returns:
            row["train_return"] = mean(all_returns)
        if len(by_group) > 1:
            row |= {f"train_return/{name}": mean(some) for name, some in by_group.items() if some}
        if self._numbering:
            row |= _mission_columns("train_return", means_by_mission(self._numbering, by_mission))
        return row

    def of_figures(self, collected: Collected, taken: Container[str] = ()) -> Row:
        """The env's own figures, in columns none of which is named like one of `taken`."""
        episodes = self._known_figures.of(collected.endings)
        batch = collected.batch
        following = batch.following()
        for group in self._groups:
            entries = info_entries(group, following)
            if entries:
                ended = agent_flags(group, following, "done")
                if "done" in batch:  # An agent that is out stays done.
                    ended = ended & ~agent_flags(group, batch, "done")
                episodes += figures_where(entries, ended)
        means = self._training_names.means(episodes)
        return {column_of(name, taken): value for name, value in means.items()}

    def of_evaluation(self, evaluation: Evaluation) -> Row:
        """The columns that start with "greedy"."""
        row = {"greedy_return": evaluation.mean_return}
        if len(evaluation.by_group) > 1:
            row |= {f"greedy_return/{name}": value for name, value in evaluation.by_group.items()}
        figures = self._evaluation_names.means([evaluation.figures])
        row |= {f"greedy/{name}": value for name, value in figures.items()}
        if self._numbering:
            row |= _mission_columns("greedy_return", evaluation.by_mission)
        return row


def _mission_columns(kind: str, means: dict[str, float]) -> Row:
    """Such as "train_return/mission/north"."""
    return {f"{kind}/{MISSION}{name}": value for name, value in means.items()}


class _FigureNames:
    """Keeps the first `MAX_FIGURES` names that it meets."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._has_warned = False

    def means(self, episodes: Sequence[Figures]) -> Figures:
        """Each kept figure's mean over the episodes that have it."""
        pairs = (pair for figures in episodes for pair in figures.items())
        return means_by_key((name, value) for name, value in pairs if self._keeps(name))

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
