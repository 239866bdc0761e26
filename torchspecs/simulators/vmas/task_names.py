"""The names of VMAS's tasks, found without importing torch."""

from torchspecs._compat.source import registry_names

_LISTS = ("scenarios", "mpe_scenarios", "debug_scenarios")


def names() -> list[str]:
    """The scenarios, without the prefix."""
    found = (name for each in _LISTS for name in registry_names("vmas", each, "vmas"))
    return list(dict.fromkeys(found))
