"""Turns a simulator's images into the frames that `select_observations` gave in training."""

import math
from typing import Any

import numpy as np
from numpy import ndarray
from torchrl.data import TensorSpec, Unbounded

from torchspecs.errors import SpecError
from torchspecs.observations.frames import FrameFormat, as_bytes
from torchspecs.observations.image_layout import ImageLayout, layout_of
from torchspecs.observations.selection import ImageOrigin
from torchspecs.policy.inference.entries import Shape, as_numbers, leading_axes


class Camera:
    """Reads one selected image, as `Entry` reads other observations.

    Args:
        origin: None for a policy or a run that was stored without it.
    """

    def __init__(self, name: str, spec: TensorSpec, origin: ImageOrigin | None) -> None:
        self.name, self.spec, shape = name, spec, tuple(spec.shape)
        stack = shape[0] if len(shape) == 4 else 1
        self.form = FrameFormat(shape[-1], shape[-3] == 1, stack, origin.dilation if origin else 1)
        self.stacking = self.form.stacking
        self.is_rendered = origin is not None and origin.source is None
        self._layout = ImageLayout(*origin.layout) if origin and origin.layout else None

    def read(self, value: Any, *, finite: bool) -> tuple[ndarray, Shape]:
        """One new frame per row, `[rows, C, H, W]`, and the axes that make up the rows."""
        given = as_numbers(value, self.name)
        layout = self._layout or self._layout_of(given)
        leading = leading_axes(given.shape, layout.shape, self.name)
        images = given.reshape(math.prod(leading), *layout.shape)
        if given.dtype == np.uint8 and (layout.low, layout.high) != (0, 255):
            images = images.astype(np.float32)  # `as_bytes` would take these as they are.
        frames = [np.ascontiguousarray(as_bytes(image, layout, self.name)) for image in images]
        return self.form.frames(frames), leading

    def _layout_of(self, given: ndarray) -> ImageLayout:
        shape = given.shape[-3:]
        layout = layout_of(Unbounded(shape)) if len(shape) > 1 else None
        if layout and given.dtype == np.uint8 and layout.colours in (1, 3, 4):
            last = self.is_rendered and len(shape) == 3 and shape[-1] in (1, 3, 4)
            return ImageLayout(shape, last or layout.channels_last, 0.0, 255.0)
        source = "what env.render() returns" if self.is_rendered else "an image"
        raise SpecError(
            f"the observation {self.name!r} is {given.dtype} of shape {list(given.shape)}; expected"
            f" {source}: uint8, of shape [H, W] or [H, W, 3]."
        )
