"""Adam with gradient clipping."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from torchspecs._compat.torch import bare_adam_step, copy_all
from torchspecs.errors import SetupError

_MAX_GRADIENT_NORM = 0.5
_WEIGHT_DECAY = 0.2


class ClippedAdam:
    """Clips the joint norm of the gradients, and takes the steps of a fused `adam`.

    It holds on to the weights' memory and to Adam's state: build another once either is replaced.
    A weight without a gradient stays as it is. The `decayed` ones have weight decay, as in AdamW.
    """

    def __init__(self, adam: torch.optim.Adam, *, decayed: Iterable[nn.Parameter] = ()) -> None:
        self._adam = adam
        (self._options,) = adam.param_groups
        self._weights: list[Tensor] = self._options["params"]
        self._decayed = [weight.data for weight in decayed if weight.requires_grad]
        self._has_gradient: list[bool] = []
        self._vectors: list[_FlatGradient] = []

    def zero_grad(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def step(self) -> None:
        has_gradient = [weight.grad is not None for weight in self._weights]
        if has_gradient != self._has_gradient:
            self._has_gradient = has_gradient
            self._vectors = self._flat_gradients()
        norm = math.hypot(*(vector.gather() for vector in self._vectors))
        if not math.isfinite(norm):
            raise SetupError(
                "a gradient is not finite, so training stops to protect the weights. Look for"
                " NaN or inf in the env's observations and rewards, or lower `lr`."
            )
        for weight in self._decayed:
            weight.mul_(max(1 - self._options["lr"] * _WEIGHT_DECAY, 0))
        for vector in self._vectors:
            vector.step(_MAX_GRADIENT_NORM / (norm + 1e-6))

    def _flat_gradients(self) -> list["_FlatGradient"]:
        by_kind = defaultdict(list)
        for weight in self._weights:
            if weight.grad is not None:
                by_kind[weight.dtype, weight.device].append(weight)
        return [_FlatGradient(self._adam, weights) for weights in by_kind.values()]


class _FlatGradient:
    """Some weights' gradients as one vector: a call per weight is most of a small net's cost."""

    def __init__(self, adam: torch.optim.Adam, weights: list[Tensor]) -> None:
        self._weights = weights
        self._has_sparse = any(each.grad is not None and each.grad.is_sparse for each in weights)
        sizes = [weight.numel() for weight in weights]
        self._vector = weights[0].new_zeros(sum(sizes))
        # The fused step needs each gradient laid out as its weight is.
        self._pieces = [
            piece.as_strided(weight.shape, torch.empty_like(weight).stride())
            for weight, piece in zip(weights, self._vector.split(sizes), strict=True)
        ]
        self._step = bare_adam_step(adam, weights, self._pieces)

    def gather(self) -> float:
        """Fill the vector from each weight's `grad`, and return its norm."""
        gradients = [each.grad for each in self._weights if each.grad is not None]
        if self._has_sparse:
            gradients = [gradient.to_dense() for gradient in gradients]
        copy_all(self._pieces, gradients)
        return float(torch.linalg.vector_norm(self._vector))

    def step(self, scale: float) -> None:
        if scale < 1:
            self._vector.mul_(scale)
        self._step()
