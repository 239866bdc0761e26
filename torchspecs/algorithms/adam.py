"""Adam with gradient clipping."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from torchspecs._compat.torch import bare_adam_step
from torchspecs.errors import SetupError

_MAX_GRADIENT_NORM, _DECAY = 0.5, 0.2


class ClippedAdam:
    """Takes one batch's steps with a fused `adam`.

    `steady` lists float32 parameters if those, and no others, get a gradient at every step. Their
    `grad`s are then views of one vector, since a call per parameter is most of a small net's cost.
    The `decayed` parameters have weight decay, as in AdamW.
    """

    def __init__(
        self,
        adam: torch.optim.Adam,
        steady: Iterable[nn.Parameter] = (),
        decayed: Iterable[nn.Parameter] = (),
    ) -> None:
        self._decayed = [weight.data for weight in decayed if weight.requires_grad]
        self._adam, parameters = adam, list(dict.fromkeys(steady))
        self._vector: Tensor | None = None
        self._bare_step: Callable[[], None] | None = None
        adam.zero_grad()
        if parameters:
            sizes = [parameter.numel() for parameter in parameters]
            self._vector = parameters[0].new_zeros(sum(sizes))
            for parameter, piece in zip(parameters, self._vector.split(sizes), strict=True):
                parameter.grad = piece.as_strided(
                    parameter.shape, torch.empty_like(parameter).stride()
                )

    def zero_grad(self) -> None:
        if self._vector is None:
            self._adam.zero_grad()
        else:
            self._vector.zero_()

    def step(self) -> None:
        """Clip the gradients' joint norm, and update the weights."""
        if self._vector is None:
            parameters = self._adam.param_groups[0]["params"]
            norm = float(nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM))
        else:
            norm = float(torch.linalg.vector_norm(self._vector))
            if (scale := _MAX_GRADIENT_NORM / (norm + 1e-6)) < 1:
                self._vector.mul_(scale)
        if not math.isfinite(norm):
            raise SetupError(
                "a gradient is not finite, so training stops to protect the weights. Look for"
                " NaN or inf in the env's observations and rewards, or lower `lr`."
            )
        for weight in self._decayed:
            weight.mul_(max(1 - self._adam.param_groups[0]["lr"] * _DECAY, 0))
        if self._bare_step:
            self._bare_step()
        else:  # The first step creates Adam's state.
            self._adam.step()
            self._bare_step = None if self._vector is None else bare_adam_step(self._adam)
