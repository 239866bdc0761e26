"""The names of rl4co's tasks, found without importing torch."""

from torchspecs._compat.source import registry_names

# The first two edit a whole tour, with no mask. The others download data when they are built.
_LEFT_OUT = {"pdp_ruin_repair", "tsp_kopt", "dpp", "mdpp"}


def names() -> list[str]:
    """The problems, without the prefix."""
    registered = registry_names("rl4co.envs", "ENV_REGISTRY", "rl4co")
    return [name for name in registered if name not in _LEFT_OUT]
