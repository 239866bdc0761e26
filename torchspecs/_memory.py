"""Refuses an allocation that cannot fit, before the allocator or the kernel does."""

import psutil
import torch
from rich.filesize import decimal

from torchspecs.errors import SetupError


def require_memory(size: int, what: str, advice: str, device: torch.device | str = "cpu") -> None:
    """Raise if `what`, which takes `size` bytes, is more than `device` has free."""
    on_gpu = torch.device(device).type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else psutil.virtual_memory().available
    if size > free:
        raise SetupError(
            f"{what} would take {decimal(size)} of memory, and {decimal(free)} are free. {advice}"
        )
