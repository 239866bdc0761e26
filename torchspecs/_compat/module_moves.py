"""Takes part in `Module.to` and its kin, which reach a submodule through `_apply` alone."""

from collections.abc import Callable, Iterable
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from torchspecs._devices import has_float64


class Movable(nn.Module):
    """A module that says what moves with it. Its float64 buffers become float32 where they must.

    Attributes:
        host_buffers: The names of the buffers that stay on the CPU, in float64.
    """

    host_buffers: ClassVar[tuple[str, ...]] = ()

    def _companions(self) -> Iterable[nn.Module]:
        """The modules that move with it, though they are not its submodules."""
        return ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = self._buffers
        staying = {name: self.get_buffer(name).cpu() for name in self.host_buffers}
        buffers.update(dict.fromkeys(staying))
        try:
            for name, buffer in buffers.items():
                if buffer is not None and _is_too_wide(buffer, fn):
                    buffers[name] = buffer.float()
            super()._apply(fn, recurse)
        finally:
            buffers.update(staying)
        for module in self._companions() if recurse else ():
            module._apply(fn)
        return self


def _is_too_wide(buffer: Tensor, move: Callable[[Tensor], Tensor]) -> bool:
    if buffer.dtype != torch.float64:
        return False
    return not has_float64(move(buffer.new_zeros(1, dtype=torch.float32)).device)
