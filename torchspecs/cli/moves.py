"""Shows a person the legal moves, and reads the one that is typed."""

import re
from collections.abc import Mapping
from difflib import get_close_matches


class Menu:
    """A move is typed by its name, in any case and spacing, or by the number shown beside it."""

    def __init__(self, names: Mapping[int, str]) -> None:
        self._names = {action: " ".join(name.split()) for action, name in names.items()}
        self._words = {action: _words(name) for action, name in names.items()}
        # A first word that all share says nothing: "3" will do for "x3", and "0,1" for "x(0,1)".
        firsts = {words[:1] for words in self._words.values()}
        skip = len(firsts) == 1 and "".join(*firsts).isalpha()
        self._short = {action: words[skip:] or words for action, words in self._words.items()}
        # Beside names such as "Bid: 3", which is action 2, a second number would mislead.
        is_counted = any("".join(w).isdecimal() and len(w) == 1 for w in self._short.values())
        self._numbered = not is_counted or len({*self._names.values()}) < len(names)

    def entries(self) -> list[str]:
        """One per legal move."""
        return [f"[{at}] {name}" if self._numbered else name for at, name in self._names.items()]

    def read(self, typed: str) -> int | str:
        """The action, or what is wrong with the text."""
        text, words = " ".join(typed.split()), _words(typed)
        numbers = {action: str(action) for action in self._names if self._numbered}
        ways = (numbers, text.strip("[]")), (self._names, text), (self._words, words)
        for table, wanted in (*ways, (self._short, words)):
            found = [action for action, name in table.items() if wanted and name == wanted]
            if len(found) == 1:
                return found[0]
            if found:
                options = " or ".join(f"[{action}] {self._names[action]}" for action in found[:5])
                return f"{text!r:.60} may be {options}. Type its number."
        close = get_close_matches(text[:60], self._names.values(), 1, 0.7)
        return f"{text!r:.60} is not a legal move." + (
            f" Did you mean {close[0]}?" if close else ""
        )


def _words(text: str) -> tuple[str, ...]:
    """Its runs of letters and its numbers. A minus sign counts only at the start."""
    return tuple(re.findall(r"^-\d+|\d+|[^\W\d_]+", text.strip().casefold()))
