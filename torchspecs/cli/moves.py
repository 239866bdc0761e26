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
        firsts = {"".join(words[:1]) for words in self._words.values()}
        skipped = 1 if len(firsts) == 1 and firsts.pop().isalpha() else 0
        self._short = {action: words[skipped:] or words for action, words in self._words.items()}
        # Beside names such as "Bid: 3", which is action 2, a second number would mislead.
        has_counts = any(len(words) == 1 and words[0].isdecimal() for words in self._short.values())
        has_equal_names = len(set(self._names.values())) < len(names)
        self._numbered = has_equal_names or not has_counts

    def entries(self) -> list[str]:
        """One per legal move."""
        if not self._numbered:
            return list(self._names.values())
        return [f"[{action}] {name}" for action, name in self._names.items()]

    def read(self, typed: str) -> int | str:
        """The action, or what is wrong with the text."""
        text = " ".join(typed.split())
        numbers = {action: str(action) for action in self._names if self._numbered}
        found = (
            _matches(numbers, text.strip("[]"))
            or _matches(self._names, text)
            or _matches(self._words, _words(text))
            or _matches(self._short, _words(text))
        )
        if len(found) == 1:
            return found[0]
        if found:
            options = " or ".join(f"[{action}] {self._names[action]}" for action in found[:5])
            return f"{text!r:.60} may be {options}. Type its number."
        close = get_close_matches(text[:60], self._names.values(), n=1, cutoff=0.7)
        hint = f" Did you mean {close[0]}?" if close else ""
        return f"{text!r:.60} is not a legal move.{hint}"


def _matches(spellings: Mapping[int, object], typed: object) -> list[int]:
    return [action for action, spelling in spellings.items() if typed and spelling == typed]


def _words(text: str) -> tuple[str, ...]:
    """Its runs of letters and its numbers. A minus sign counts only at the start."""
    return tuple(re.findall(r"^-\d+|\d+|[^\W\d_]+", text.strip().casefold()))
