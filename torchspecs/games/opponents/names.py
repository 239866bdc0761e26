"""The opponents that have a name."""

import os
import re
from pathlib import Path

from torchspecs._arguments import whole_number
from torchspecs.errors import SetupError, unknown_name
from torchspecs.games.search.trees import MOST_SIMULATIONS

PLAIN = ("random", "pool", "self")
# What the number after the name counts, with its default, its least and its largest value.
SEARCHES = {"minimax": ("plies", 2, 1, 100), "mcts": ("simulations", 100, 2, MOST_SIMULATIONS)}
_SEARCH = re.compile(rf"({'|'.join(SEARCHES)})(?:\s*:\s*(.*))?")


def is_text(opponent: object) -> bool:
    """Whether this is a name or a path, which a run folder can store."""
    return isinstance(opponent, str | os.PathLike)


def is_name(text: str) -> bool:
    """Whether this names an opponent. A run folder of the same name needs "./" before it."""
    word = text.strip().lower()
    return word in PLAIN or bool(_SEARCH.fullmatch(word))


def spelled(opponent: object) -> str:
    """A name in its usual spelling, such as "minimax:2"; or the absolute path of a run."""
    if not isinstance(opponent, str | os.PathLike):
        raise SetupError(
            f"opponent is {opponent!r:.60}; expected a name or a run folder. Give a function or a"
            " policy to ts.train itself."
        )
    word = opponent.strip().lower() if isinstance(opponent, str) else ""
    if word in PLAIN:
        return word
    search = _SEARCH.fullmatch(word)
    if search:
        kind, typed = search.groups()
        what, default, least, most = SEARCHES[kind]
        count = typed or str(default)
        number = int(count) if re.fullmatch(r"\d{1,18}", count) else count
        return f"{kind}:{whole_number(f'the {what} of {kind}', number, least, most)}"
    path = Path(os.fspath(opponent).strip()).expanduser()
    looks_like_a_path = bool(word) and (len(path.parts) > 1 or os.path.exists(path))
    if isinstance(opponent, str) and not looks_like_a_path:
        raise SetupError(
            f"{unknown_name('opponent', opponent[:80], [*PLAIN, *SEARCHES])} A search takes a"
            ' number, as in "minimax:4" or "mcts:500". The path of a run folder works too.'
        )
    return os.path.abspath(path)
