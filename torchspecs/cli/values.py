"""Reads the values of flags from their text. A config file may spell its values the same way."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from torchspecs.errors import SetupError

MAX_SEEDS = 1_000
# 0,01 and 2,5e-4 are more likely numbers with a decimal comma than schedules. 1,0 is a schedule.
_DECIMAL_COMMA = re.compile(r"\d+,(?!0$)\d+([eE][-+]?\d+)?")
_SEED_RANGE = re.compile(r"(\d{1,18})(?:\.0)?(?:\s*-\s*(\d{1,18}))?")


def names(values: Iterable[str]) -> list[str] | None:
    """The items of a flag that may repeat, or hold a list with commas."""
    items = [item.strip() for value in values for item in value.strip().strip("[]").split(",")]
    return [item for item in items if item] or None


def env_kwargs(pairs: Iterable[str]) -> dict[str, Any]:
    """Read NAME=VALUE pairs; a value is a number, true or false, a JSON list, or else text."""
    kwargs = {}
    for pair in pairs:
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not equals or not name:
            raise SetupError(f"--env-arg is {pair!r}; expected NAME=VALUE, as in n_agents=3.")
        keyword = {"true": "true", "false": "false", "none": "null"}.get(text.lower(), text)
        try:
            kwargs[name] = json.loads(keyword)
        except json.JSONDecodeError:
            kwargs[name] = text
    return kwargs


def mask_place(text: str) -> str | bool:
    """The name of the env's mask, or False to set it aside."""
    return False if text.strip().lower() == "false" else text


def sizes(name: str, text: str) -> list[int]:
    """Layer sizes."""
    try:
        return [int(size.removesuffix(".0")) for size in _items(text)]
    except ValueError:
        raise SetupError(f"{name} is {text!r:.60}; expected layer sizes, as in 64,64.") from None


def schedule(name: str, text: str) -> float | tuple[float, ...]:
    """A number, or a schedule: START,END or START,END,SHARE."""
    if _DECIMAL_COMMA.fullmatch(text := text.strip()):
        raise SetupError(
            f"{name} is {text!r:.60}, which may be one number or two. Write"
            f" {text.replace(',', '.'):.60} for a number, or {text.replace(',', '.0,'):.60} for a"
            " schedule."
        )
    try:
        first, *rest = map(float, _items(text))
    except ValueError:
        raise SetupError(
            f"{name} is {text!r:.60}; expected a number, or a schedule as in 1e-3,1e-4."
        ) from None
    return (first, *rest) if rest else first


def seeds(name: str, text: str) -> list[int]:
    """Seeds and ranges of seeds, as in 0,1,2 or 0-4."""
    ranges = [_SEED_RANGE.fullmatch(item) for item in _items(text)]
    spans = [range(int(m[1]), int(m[2] or m[1]) + 1) if m else range(0) for m in ranges]
    if not spans or not all(spans):
        raise SetupError(f"{name} is {text!r:.60}; expected whole numbers, as in 0,1,2 or 0-4.")
    if (count := sum(map(len, spans))) > MAX_SEEDS:
        raise SetupError(f"{name} has {count:,} seeds; expected at most {MAX_SEEDS:,}.")
    found = Counter(seed for span in spans for seed in span)
    if twice := [seed for seed, times in found.items() if times > 1]:
        raise SetupError(f"{name} has the seed {twice[0]} twice. Give each seed once.")
    return list(found)


def _items(text: str) -> list[str]:
    return names([text.strip().strip("()")]) or []


READERS: dict[str, Callable[[str, str], Any]] = {
    "hidden": sizes,
    "seeds": seeds,
    **dict.fromkeys(["lr", "entropy", "epsilon"], schedule),
}
