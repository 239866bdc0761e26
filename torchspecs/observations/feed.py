"""How one observation becomes the frames of its stack. It holds no env and no state."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torchrl.data import TensorSpec

from torchspecs.observations.frames import FrameFormat, as_bytes
from torchspecs.observations.history import Stacking
from torchspecs.observations.image_layout import ImageLayout
from torchspecs.observations.selection import ImageOrigin, Selection, dotted
from torchspecs.spec.batch import Key


@dataclass(frozen=True)
class Feed:
    """A selected image, or a stacked vector.

    Attributes:
        name: What messages call its source.
        spec: That of one agent's stack, as the network sees it.
        image_format: None for a vector.
        layout: That of the source image. None if that is rendered, and so `[H, W, C]` bytes.
    """

    name: str
    spec: TensorSpec
    stacking: Stacking
    image_format: FrameFormat | None = None
    layout: ImageLayout | None = None

    @classmethod
    def of(cls, selection: Selection, key: Key, spec: TensorSpec) -> Self:
        """The feed of one of a selection's `images` or `stacks`, given the spec of one stack."""
        if key not in selection.images:
            return cls(dotted(key), spec, selection.stackings[key])
        origins = (ImageOrigin(*fields) for fields in selection.origins if fields[0] == key)
        origin = next(origins, ImageOrigin(key, None, None, 1))
        *stack_axis, channels, _, side = spec.shape
        size = stack_axis[0] if stack_axis else 1
        image_format = FrameFormat(side, channels == 1, size, origin.dilation)
        layout = ImageLayout(*origin.layout) if origin.layout else None
        return cls(dotted(origin.source or key), spec, image_format.stacking, image_format, layout)

    @cached_property
    def frame_shape(self) -> tuple[int, ...]:
        return tuple(self.spec.shape[1:] if self.stacking.size > 1 else self.spec.shape)

    @cached_property
    def source_shape(self) -> tuple[int, ...]:
        """The shape of one agent's observation, unless that is rendered."""
        return self.layout.shape if self.layout else self.frame_shape

    def frames(self, values: Tensor) -> Tensor:
        """`[rows, *frame_shape]` frames from `[rows, *source_shape]` observations."""
        if self.image_format is None:
            return values if values.dtype == self.spec.dtype else values.to(self.spec.dtype)
        readable = values.float() if values.dtype == torch.bfloat16 else values  # NumPy has none.
        images = list(readable.numpy(force=True))
        if self.layout:
            images = [as_bytes(image, self.layout, self.name) for image in images]
        return torch.from_numpy(self.image_format.frames(images)).to(values.device)
