"""Tells a run's own columns of metrics from those that hold an env's figures."""

from collections.abc import Container

OWN_COLUMNS = {
    *("frames", "seconds", "train_return", "greedy_return", "allowed_share", "illegal_actions"),
    *("entropy", "kl", "lr", "loss", "epsilon", "replay_frames", "replay_mb"),
}
GREEDY = "greedy/"
RENAMED = "info/"
# After "train_return/" or "greedy_return/", it tells a mission's name from a group's.
MISSION = "mission/"
_OWN_PREFIXES = ("train_return/", "greedy_return/", GREEDY)


def column_of(figure: str, taken: Container[str] = ()) -> str:
    """A figure's own name, or "info/<name>" where that could be one of the run's columns."""
    clashes = figure_in(figure) != figure or figure in taken
    return RENAMED + figure if clashes else figure


def figure_in(column: str) -> str | None:
    """The inverse of `column_of`; None for one of the run's own columns."""
    is_own = column in OWN_COLUMNS or column.startswith(_OWN_PREFIXES)
    return None if is_own else column.removeprefix(RENAMED)
