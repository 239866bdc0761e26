"""The past values of an observation, from which its stacks are made."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchspecs.errors import SetupError

_MAX_HISTORY_BYTES = 2**28
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Stacking(NamedTuple):
    """A stack holds `size` frames, `dilation` steps apart. A frame is an image or a vector.

    Its history is a `[rows, span, *frame]` tensor, oldest first, with a row for each observer. The
    caller keeps it, and no method changes it in place.
    """

    size: int = 1
    dilation: int = 1

    @property
    def span(self) -> int:
        """The number of steps that a stack reaches over."""
        return (self.size - 1) * self.dilation + 1

    def shape(self, frame: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of a stack. One frame alone gets no axis."""
        return (self.size, *frame) if self.size > 1 else frame

    def require_room(self, frame_bytes: int, what: str, options: str) -> None:
        """Raise if the history of one env would be too large."""
        held = self.span * frame_bytes
        if held > _MAX_HISTORY_BYTES:
            raise SetupError(
                f"this stack would hold {held >> 20:,} MiB of past frames for {what} of each"
                f" env; the limit is {_MAX_HISTORY_BYTES >> 20} MiB. Lower {options} or"
                " frame_dilation."
            )

    def advance(
        self, history: Tensor | None, frames: Tensor, restart: Tensor | None = None
    ) -> Tensor:
        """The history after `[rows, *frame]` new frames.

        An episode's first frame fills its row: where the `[rows]` bools of `restart` say, and with
        no `history` everywhere.
        """
        newest = frames.unsqueeze(1)
        if history is None:
            return newest.expand(-1, self.span, *frames.shape[1:]).clone()
        advanced = torch.cat([history[:, 1:], newest], 1)
        if restart is not None:
            _indexable(advanced)[restart] = _indexable(newest)[restart]
        return advanced

    def stacks(self, history: Tensor) -> Tensor:
        """A new `[rows, size, *frame]` tensor."""
        spaced = history if self.dilation == 1 else history[:, :: self.dilation]
        return spaced.clone(memory_format=torch.contiguous_format)


def with_new_rows(history: Tensor, rows: Tensor, new: Tensor) -> Tensor:
    """A copy of `history` that has `new` at these indices."""
    return _indexable(history).index_copy(0, rows, _indexable(new)).view(history.dtype)


def _indexable(frames: Tensor) -> Tensor:
    """The same bytes. torch cannot write to an index of its wider unsigned types."""
    return frames.view(_SIGNED[frames.dtype]) if frames.dtype in _SIGNED else frames
