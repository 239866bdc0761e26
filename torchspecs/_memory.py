"""Refuses an allocation that cannot fit, before the allocator or the kernel does."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from rich.filesize import decimal

from torchspecs.errors import SetupError

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# By controller, in versions 2 and 1: the limit's file, the usage's, and the statistics of the
# page cache, which counts as used and which the kernel gives back.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def require_memory(size: int, what: str, advice: str, device: torch.device | str = "cpu") -> None:
    """Raise if `what`, which takes `size` bytes, is more than `device` has free."""
    free = free_memory(device)
    if size > free:
        raise SetupError(
            f"{what} would take {decimal(size)} of memory, and {decimal(free)} are free. {advice}"
        )


def free_memory(device: torch.device | str = "cpu") -> int:
    """The bytes that this process can still take, under its `ulimit` and its cgroups too."""
    if torch.device(device).type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    room = [psutil.virtual_memory().available, *_room_under_ulimit(), *_room_in_cgroups()]
    return max(min(room), 0)


def _room_under_ulimit() -> Iterator[int]:
    """Under `ulimit -v` and `ulimit -d`, which only Linux and FreeBSD enforce."""
    if not hasattr(psutil, "RLIMIT_AS"):
        return
    process = psutil.Process()
    used = process.memory_info()
    for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
        limit = process.rlimit(kind)[0]
        if limit != psutil.RLIM_INFINITY:
            yield limit - taken


def _room_in_cgroups() -> Iterator[int]:
    """In this process's cgroup, and in each one above it."""
    try:
        lines = _OWN_CGROUPS.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            # A container sees only some of these, and one without a limit says "max".
            with suppress(OSError, ValueError):
                yield _room_in(_CGROUP_ROOT / controller / group, *_CGROUP_FILES[controller])


def _room_in(group: Path, limit_file: str, usage_file: str, cache_names: tuple[str, ...]) -> int:
    limit = int((group / limit_file).read_text())
    usage = int((group / usage_file).read_text())
    cache = 0
    with suppress(OSError):
        statistics = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
        cache = sum(int(statistics.get(name, 0)) for name in cache_names)
    return limit - usage + cache
