"""The names of Gymnasium's tasks, found without importing torch."""

import gymnasium


def names() -> list[str]:
    """The ids, without the prefix."""
    return list(gymnasium.registry)
