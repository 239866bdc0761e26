"""Turns an env's images into small uint8 frames."""

import math
from collections.abc import Sequence

import numpy as np

from torchspecs._arguments import whole_number
from torchspecs._extras import require
from torchspecs.errors import SetupError, SpecError
from torchspecs.observations.history import Stacking
from torchspecs.observations.image_layout import ImageLayout


class FrameFormat:
    """The format of every selected image. `frame_shape` is `[C, H, W]`."""

    def __init__(
        self, screen_size: int, grayscale: bool, frame_stack: int, frame_dilation: int
    ) -> None:
        self.size = whole_number("screen_size", screen_size, 1, 1024)
        self.stacking = Stacking(
            whole_number("frame_stack", frame_stack, 1, 64),
            whole_number("frame_dilation", frame_dilation, 1, 64),
        )
        if bool in (type(screen_size), type(frame_stack), type(frame_dilation)):
            raise SetupError(
                "screen_size, frame_stack and frame_dilation each take a whole number."
            )
        if grayscale not in (True, False):
            raise SetupError(f"grayscale is {grayscale!r:.60}; expected True or False.")
        self.grayscale = bool(grayscale)
        self.frame_shape = (1 if grayscale else 3, self.size, self.size)
        self.stacking.require_room(
            math.prod(self.frame_shape), "each image", "screen_size, frame_stack"
        )

    def frames(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """`[n, C, H, W]` from uint8 images of any size, each `[H, W]` or `[H, W, 1, 3 or 4]`."""
        cv2 = require("cv2", "images")
        frames = np.empty((len(images), *self.frame_shape), np.uint8)
        for frame, image in zip(frames, images, strict=True):
            small = cv2.resize(image, (self.size, self.size), interpolation=cv2.INTER_AREA)
            if small.ndim == 2:
                frame[:] = small
            elif self.grayscale:
                frame[0] = cv2.cvtColor(small, cv2.COLOR_RGB2GRAY)
            else:
                frame[:] = small[..., :3].transpose(2, 0, 1)
        return frames


def as_bytes(image: np.ndarray, layout: ImageLayout, name: str) -> np.ndarray:
    """One image as OpenCV takes it: uint8, channels last."""
    if image.dtype != np.uint8:
        scaled = np.rint((image.astype(np.float32) - layout.low) * 255 / (layout.high - layout.low))
        if not (scaled.min() >= 0 and scaled.max() <= 255):
            raise SpecError(
                f"the image {name!r} holds values from {float(image.min()):g} to"
                f" {float(image.max()):g}; expected {layout.low:g} to {layout.high:g}. Give its"
                " space the true bounds: low is read as black, and high as white."
            )
        image = scaled.astype(np.uint8)
    return image if layout.channels_last or image.ndim == 2 else image.transpose(1, 2, 0)
