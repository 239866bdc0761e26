"""Which agents of a multi-agent simulator share a group."""

import re
from collections.abc import Sequence
from typing import Any


def group_by_role(names: Sequence[str], kinds: Sequence[Any]) -> dict[str, list[int]]:
    """Group "<role>_<number>" agents by role, and others as "agents"; split what is unequal."""
    matches = [re.fullmatch(r"(.+)_\d+", name) for name in names]
    roles = [match[1] for match in matches if match]
    if len(roles) < len(names) or set(roles) == {"agent"}:
        roles = ["agents"] * len(names)
    groups: dict[str, list[int]] = {}
    for role in dict.fromkeys(roles):
        some = [index for index, own in enumerate(roles) if own == role]
        if all(kinds[index] == kinds[some[0]] for index in some):
            groups[role] = some
        else:
            groups.update({names[index]: [index] for index in some})
    return groups
