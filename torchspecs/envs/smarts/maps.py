"""Keeps SMARTS from loading its map again, twice, at every reset.

SMARTS remembers one map, and asks in turns for two forms of it. Each load collects all garbage and
checks the file in a new process, which under the "spawn" start method runs the user's script anew.
"""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from torchspecs._extras import require


@contextmanager
def remembered_maps() -> Iterator[None]:
    """Within the block, SMARTS takes its SUMO maps from our cache."""
    builder: Any = require("smarts.core.default_map_builder", "smarts")
    network = require("smarts.core.sumo_road_network", "smarts").SumoRoadNetwork
    clear, load = builder._clear_cache, vars(network)["from_spec"]
    if isinstance(load, staticmethod):  # Ours already: the blocks are nested.
        yield
        return

    def from_spec(spec: Any) -> Any:
        changed = os.stat(network._map_path(spec)).st_mtime_ns
        return _loaded(load, network, spec, os.path.abspath(spec.source), changed)

    builder._clear_cache, network.from_spec = lambda: None, staticmethod(from_spec)
    try:
        yield
    finally:
        builder._clear_cache, network.from_spec = clear, load


@lru_cache(maxsize=16)
def _loaded(load: Any, network: Any, spec: Any, *file_identity: Any) -> Any:
    # A daemon may start no process, and SMARTS then makes its check in this one.
    process = multiprocessing.current_process()
    was_daemon, process.daemon = process.daemon, True
    try:
        return load.__func__(network, spec)
    finally:
        process.daemon = was_daemon
