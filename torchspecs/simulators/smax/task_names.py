"""The names of SMAX's tasks, found without importing torch."""

from torchspecs._compat.source import registry_names


def names() -> list[str]:
    """The maps, without the prefix."""
    return registry_names("jaxmarl.environments.smax.smax_env", "MAP_NAME_TO_SCENARIO", "smax")
