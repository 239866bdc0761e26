"""Adam with gradient clipping, for nets so small that a call per parameter is most of the cost."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torchspecs._compat.torch import bare_adam_step
from torchspecs.errors import SetupError

_MAX_GRADIENT_NORM = 0.5


class ClippedAdam:
    """torch's Adam, and its state. Each `grad` is a view of one vector per dtype."""

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float) -> None:
        everything = list(parameters)
        self._adam = torch.optim.Adam(everything, lr, eps=1e-5, fused=True)
        trained = [parameter for parameter in everything if parameter.requires_grad]
        self._bare_step: Callable[[], None] | None = None
        self._vectors: list[Tensor] = []
        self._views: list[tuple[nn.Parameter, Tensor]] = []
        for dtype in dict.fromkeys(parameter.dtype for parameter in trained):
            alike = [parameter for parameter in trained if parameter.dtype == dtype]
            sizes = [parameter.numel() for parameter in alike]
            self._vectors.append(alike[0].new_zeros(sum(sizes)))
            for parameter, piece in zip(alike, self._vectors[-1].split(sizes), strict=True):
                strides = torch.empty_like(parameter, device="meta").stride()
                self._views.append((parameter, piece.as_strided(parameter.shape, strides)))

    def begin_batch(self, lr: float) -> None:
        """Set the learning rate. Weights and state may have been moved or loaded since the last."""
        self._adam.param_groups[0]["lr"], self._bare_step = lr, None

    def zero_grad(self) -> None:
        for vector in self._vectors:
            vector.zero_()
        for parameter, view in self._views:
            if parameter.grad is not view:
                parameter.grad = view

    def step(self) -> None:
        """Clip the gradients' joint norm, and update the weights."""
        norm = math.hypot(*(float(torch.linalg.vector_norm(vector)) for vector in self._vectors))
        if not math.isfinite(norm):
            raise SetupError(
                "a gradient is not finite, so training stops to protect the weights. Look for"
                " NaN or inf in the env's observations and rewards, or lower `lr`."
            )
        if (scale := _MAX_GRADIENT_NORM / (norm + 1e-6)) < 1:
            for vector in self._vectors:
                vector.mul_(scale)
        if self._bare_step:
            self._bare_step()
            return
        self._adam.step()
        if len(self._vectors) == 1:
            self._bare_step = bare_adam_step(self._adam)

    def state_dict(self) -> dict[str, Any]:
        return self._adam.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adam.load_state_dict(state)
