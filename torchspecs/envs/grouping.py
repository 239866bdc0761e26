"""Which agents of a multi-agent simulator share a group."""

import re
from collections.abc import Mapping
from typing import Any


def group_by_role(kinds: Mapping[Any, Any]) -> dict[str, list[Any]]:
    """Group "<role>_<number>" agents by role, and others as "agents"; split unequal kinds."""
    matches = [re.fullmatch(r"(.+)_\d+", str(agent)) for agent in kinds]
    roles = [match[1] for match in matches if match]
    if len(roles) < len(kinds) or set(roles) == {"agent"}:
        roles = ["agents"] * len(kinds)
    groups: dict[str, list[Any]] = {}
    for role in dict.fromkeys(roles):
        some = [agent for agent, own in zip(kinds, roles, strict=True) if own == role]
        alike = all(kinds[agent] == kinds[some[0]] for agent in some)
        groups |= {role: some} if alike else {str(agent): [agent] for agent in some}
    return groups
