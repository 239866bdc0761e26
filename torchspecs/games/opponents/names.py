"""The opponents that have a name."""

import os
import re
from pathlib import Path
from typing import Any

from torchspecs._arguments import whole_number
from torchspecs.errors import SetupError, unknown_name
from torchspecs.games.search.trees import MOST_SIMULATIONS

PLAIN = ("random", "pool", "self")
# What the number after the name counts, with its default, its least and its largest value.
SEARCHES = {"minimax": ("plies", 2, 1, 100), "mcts": ("simulations", 100, 2, MOST_SIMULATIONS)}
_SEARCH = re.compile(rf"({'|'.join(SEARCHES)})(?:\s*:\s*(.*))?")


def is_text(opponent: Any) -> bool:
    """Whether this is a name or a path, which a run folder can store."""
    return isinstance(opponent, str | os.PathLike)


def is_name(text: str) -> bool:
    """Whether this names an opponent. A run folder of the same name needs "./" before it."""
    return (word := text.strip().lower()) in PLAIN or bool(_SEARCH.fullmatch(word))


def spelled(opponent: Any) -> str:
    """A name in its usual spelling, such as "minimax:2"; or the absolute path of a run."""
    if not is_text(opponent):
        raise SetupError(
            f"opponent is {opponent!r:.60}; expected a name or a run folder. Give a function or a"
            " policy to ts.train itself."
        )
    word = opponent.strip().lower() if isinstance(opponent, str) else ""
    if word in PLAIN:
        return word
    if match := _SEARCH.fullmatch(word):
        what, default, *limits = SEARCHES[match[1]]
        count = match[2] or default
        number = int(count) if re.fullmatch(r"\d{1,18}", str(count)) else count
        return f"{match[1]}:{whole_number(f'the {what} of {match[1]}', number, *limits)}"
    path = Path(os.fspath(opponent).strip()).expanduser()
    if isinstance(opponent, str) and not (word and (len(path.parts) > 1 or os.path.exists(path))):
        raise SetupError(
            f"{unknown_name('opponent', opponent[:80], [*PLAIN, *SEARCHES])} A search takes a"
            ' number, as in "minimax:4" or "mcts:500". The path of a run folder works too.'
        )
    return os.path.abspath(path)
