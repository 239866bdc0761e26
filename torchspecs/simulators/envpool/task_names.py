"""The names of EnvPool's tasks, found without importing torch."""

from torchspecs._extras import require


def names() -> list[str]:
    """The ids, without the prefix."""
    return require("envpool", "envpool").list_all_envs()
