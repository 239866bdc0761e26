"""Moves tensors between the host and an accelerator, so that the host seldom has to wait.

The host waits whenever it reads from an accelerator, until that has done all its queued work.
"""

from collections.abc import Sequence
from functools import cache
from itertools import chain

import torch
from torch import Tensor, nn

HOST = torch.device("cpu")


def device_of(module: object, default: torch.device = HOST) -> torch.device:
    """Where a module's weights are; `default` if it has none, or is no module."""
    tensors = chain(module.parameters(), module.buffers()) if isinstance(module, nn.Module) else ()
    return next((tensor.device for tensor in tensors), default)


@cache
def has_float64(device: torch.device) -> bool:
    """False for Apple's MPS."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`, as float32 if that has no float64. The host waits only to read."""
    if tensor.device == device:
        return tensor
    # MPS may read the host's memory after that has been freed, where CUDA takes a copy first.
    can_go_on = tensor.is_cpu and device.type != "mps"
    return _narrowed(tensor, device).to(device, non_blocking=can_go_on)


def moved_together(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """`moved` for each, in one transfer and without gradients. They come from one device."""
    results = list(tensors)
    away = [index for index, tensor in enumerate(tensors) if tensor.device != device]
    if not away:
        return results
    sources = {index: _narrowed(tensors[index].detach(), device) for index in away}
    # With the widest types first, each begins at a multiple of its size, as a view must.
    away.sort(key=lambda index: -sources[index].element_size())
    pieces = [_as_bytes(sources[index]) for index in away]
    arrived = moved(torch.cat(pieces), device).split([len(piece) for piece in pieces])
    for index, piece in zip(away, arrived, strict=True):
        source = sources[index]
        results[index] = piece.view(source.dtype).view(source.shape)
    return results


def _narrowed(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float64 and not has_float64(device) else tensor


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    if flat.stride(0) != 1:  # `contiguous` would leave the stride of a single number as it is.
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)
