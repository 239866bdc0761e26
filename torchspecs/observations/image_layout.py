"""Tells from a spec whether an observation is an image, and how it is laid out."""

import math
from typing import NamedTuple

import torch
from torchrl.data import Bounded, TensorSpec, Unbounded

# Below this, an array of bytes is more likely a grid world's cells than a camera's pixels.
_MIN_SIDE = 8
# Unity's cameras give floats, and so do boards of up to 19 cells per side.
_MIN_FLOAT_SIDE = 20
_MAX_CHANNELS = 16
# Wider bounds count as unbounded, as in Box(-float_max, float_max).
_MAX_RANGE = 2**32


class ImageLayout(NamedTuple):
    """`shape` is `[H, W]`, or `[C, H, W]` or `[H, W, C]` with an optional leading frame axis.

    Values run from `low`, which is black, to `high`.
    """

    shape: tuple[int, ...]
    channels_last: bool
    low: float
    high: float

    @property
    def height(self) -> int:
        return self.shape[-3 if self.channels_last else -2]

    @property
    def width(self) -> int:
        return self.shape[-2 if self.channels_last else -1]

    @property
    def colours(self) -> int:
        """The channels of one frame."""
        return 1 if len(self.shape) == 2 else self.shape[-1 if self.channels_last else -3]

    @property
    def channels(self) -> int:
        """The channels of all frames together."""
        return math.prod(self.shape) // (self.height * self.width)

    def planes(self, images: torch.Tensor) -> torch.Tensor:
        """`[..., *shape]` as `[n, channels, H, W]`."""
        if self.channels_last:
            images = images.reshape(-1, *self.shape[-3:]).permute(0, 3, 1, 2)
        return images.reshape(-1, self.channels, self.height, self.width)


def layout_of(spec: TensorSpec, *, channels_first: bool = False) -> ImageLayout | None:
    """The layout of one agent's observation as an image; None if its shape rules that out."""
    shape = tuple(spec.shape)
    if not 2 <= len(shape) <= 4 or 0 in shape:
        return None
    last = False
    if len(shape) > 2 and not channels_first and shape[-3] not in (1, 3):
        last = shape[-1] in (1, 3) or shape[-1] < shape[-3]
    if spec.dtype == torch.uint8:
        return ImageLayout(shape, last, 0.0, 255.0)
    white = 1.0 if spec.dtype.is_floating_point or spec.dtype == torch.bool else 255.0
    low, high = _bounds(spec) or (0.0, white)
    return ImageLayout(shape, last, low, high)


def is_picture(spec: TensorSpec) -> bool:
    """Whether one agent's observation is clearly an image, and not a board or a table."""
    layout = layout_of(spec)
    if layout is None or min(layout.height, layout.width) < _MIN_SIDE:
        return False
    if layout.colours > _MAX_CHANNELS:
        return False
    if spec.dtype == torch.uint8:
        return isinstance(spec, Unbounded) or _bounds(spec) == (0, 255)
    if not spec.dtype.is_floating_point or len(layout.shape) == 2:
        return False
    is_large = min(layout.height, layout.width) >= _MIN_FLOAT_SIDE
    return is_large and _bounds(spec) in (None, (0, 1), (0, 255))


def _bounds(spec: TensorSpec) -> tuple[float, float] | None:
    if not isinstance(spec, Bounded):
        return None
    low, high = float(spec.space.low.min()), float(spec.space.high.max())
    return (low, high) if 0 < high - low <= _MAX_RANGE else None
