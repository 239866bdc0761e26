"""Starts Ray without its network look-ups, which takes settings that Ray does not document."""

import os
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from torchspecs.errors import SetupError


@contextmanager
def connected_to_ray(address: str) -> Iterator[None]:
    """Connect to Ray, unless the caller has. "local" starts one that stays on this machine."""
    import ray
    from ray._private import ray_constants

    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        settings = {"RAY_USAGE_STATS_ENABLED": "0"}
        if address == "local":
            home = _scratch_home().name
            settings.update(
                HOME=home, PYTHONUSERBASE=site.getuserbase(), RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
            )
            # Ray reads that last setting on import, which has happened already.
            before = ray_constants.ENABLE_RAY_CLUSTER
            stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", before)
            ray_constants.ENABLE_RAY_CLUSTER = False
        try:
            with _environment(settings):
                ray.init(address=address, include_dashboard=False, logging_level="warning")
        except (ConnectionError, ValueError) as error:
            raise SetupError(
                f"cannot reach Ray at {address!r}: {error} Give the head node's HOST:PORT, or"
                ' "local" for this machine.'
            ) from error
        stack.callback(ray.shutdown)
        yield


@cache
def _scratch_home() -> tempfile.TemporaryDirectory[str]:
    """One for the whole process, since Ray keeps its access token there and remembers it."""
    home = tempfile.TemporaryDirectory()
    # Without this file in HOME, a starting Ray asks cloud metadata addresses where it is.
    Path(home.name, "ray_bootstrap_config.yaml").touch()
    return home


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables, then undo every change, Ray's own included."""
    before = dict(os.environ)
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
