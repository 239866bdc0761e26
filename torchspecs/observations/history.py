"""The past values of an observation, from which its stacks are made."""

from typing import NamedTuple

import numpy as np

from torchspecs.errors import SetupError

_MAX_HISTORY_BYTES = 2**28


class Stacking(NamedTuple):
    """A stack holds `size` frames, `dilation` steps apart. A frame is an image or a vector."""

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
        if (held := self.span * frame_bytes) > _MAX_HISTORY_BYTES:
            raise SetupError(
                f"this stack would hold {held >> 20:,} MiB of past frames for {what} of each"
                f" env; the limit is {_MAX_HISTORY_BYTES >> 20} MiB. Lower {options} or"
                " frame_dilation."
            )


class FrameHistory:
    """A ring buffer of past frames for each of `rows` observers, each advanced independently.

    The shape and dtype of a frame are those of `like`'s rows.
    """

    def __init__(self, rows: int, stacking: Stacking, like: np.ndarray) -> None:
        self._ring = np.zeros((rows, stacking.span, *like.shape[1:]), like.dtype)
        self._newest, self._rows = np.zeros(rows, np.intp), np.arange(rows)[:, None]
        self._ages = np.arange(stacking.span - 1, -1, -stacking.dilation)

    def add(self, rows: np.ndarray, frames: np.ndarray, restart: np.ndarray) -> None:
        """Add a frame to each of `rows`. Where `restart` is True, fill the history with it."""
        self._newest[rows] = newest = (self._newest[rows] + 1) % self._ring.shape[1]
        self._ring[rows, newest] = frames
        if restart.any():
            self._ring[rows[restart]] = frames[restart, None]

    def stacks(self) -> np.ndarray:
        """A new `[rows, frames, ...]` array, oldest first."""
        return self._ring[self._rows, (self._newest[:, None] - self._ages) % self._ring.shape[1]]
