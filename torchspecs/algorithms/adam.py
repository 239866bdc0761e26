"""Adam with gradient clipping."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from torchspecs._compat.torch import bare_adam_step, copy_all
from torchspecs._devices import HOST, moved_together
from torchspecs.algorithms.gradient import Figures
from torchspecs.errors import SetupError

_MAX_GRADIENT_NORM = 0.5
_WEIGHT_DECAY = 0.2
# On the first a read costs nothing. On the second, torch's Adam is not known to skip a step.
_READ_AT_ONCE = ("cpu", "mps")


class ClippedAdam:
    """Clips the joint norm of the gradients, and takes the steps of a fused `adam`.

    It holds on to the weights' memory and to Adam's state: build another once either is replaced.
    A weight without a gradient stays as it is. The `decayed` ones have weight decay, as in AdamW.

    On an accelerator, the host does not wait to learn that the steps must stop. The device skips
    them by itself, which leaves the same weights, and the host hears of it in `finish`.
    """

    def __init__(self, adam: torch.optim.Adam, *, decayed: Iterable[nn.Parameter] = ()) -> None:
        self._adam = adam
        (self._options,) = adam.param_groups
        self._weights: list[Tensor] = self._options["params"]
        self._decayed = [weight.data for weight in decayed if weight.requires_grad]
        self._has_gradient: list[bool] = []
        self._vectors: list[_FlatGradient] = []
        device, *others = {weight.device for weight in self._weights}
        self._reads_at_once = bool(others) or device.type in _READ_AT_ONCE
        self._figures: Sequence[Figures] = ()
        # Flags on the device, from the first time that they could be set.
        self._is_stopped: Tensor | None = None
        self._is_broken: Tensor | None = None

    def zero_grad(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def note(self, figures: Sequence[Figures]) -> None:
        """Keep a minibatch's scalars for `finish`, unless the steps have stopped before it."""
        if self._is_stopped is not None:
            figures = [
                {name: torch.where(self._is_stopped, old[name], new[name]) for name in new}
                for old, new in zip(self._figures, figures, strict=True)
            ]
        self._figures = figures

    def stop_above(self, limit: float, values: Sequence[Tensor]) -> bool:
        """Take no more steps if a scalar is above `limit`. True if the host knows that by now."""
        if self._reads_at_once:
            return max(map(float, values)) > limit
        self._is_stopped = _either(self._is_stopped, torch.stack(list(values)).max() > limit)
        return False

    def step(self) -> None:
        has_gradient = [weight.grad is not None for weight in self._weights]
        if has_gradient != self._has_gradient:
            self._has_gradient = has_gradient
            self._vectors = self._flat_gradients()
        norms = [vector.gather() for vector in self._vectors]
        decay: Tensor | float = max(1 - self._options["lr"] * _WEIGHT_DECAY, 0)
        norm: Tensor | float
        skip = None
        if self._reads_at_once or not norms:
            norm = math.hypot(*map(float, norms))
            if not math.isfinite(norm):
                raise _not_finite()
        else:
            norm = joint = torch.linalg.vector_norm(torch.stack(norms))
            is_skipped = self._skips(joint)
            decay = torch.where(is_skipped, 1.0, decay)
            skip = is_skipped.float()
        for weight in self._decayed:
            weight.mul_(decay)
        for vector in self._vectors:
            vector.step(_MAX_GRADIENT_NORM / (norm + 1e-6), skip)

    def finish(self) -> list[dict[str, float]]:
        """End an update with its one wait: raise if a gradient was not finite, or give the figures.

        Those are the ones that were noted last before the steps stopped.
        """
        flags = [] if self._is_broken is None else [self._is_broken]
        scalars = [value for figures in self._figures for value in figures.values()]
        numbers = map(float, moved_together([*scalars, *flags], HOST))
        results = [{name: next(numbers) for name in figures} for figures in self._figures]
        self._is_stopped = self._is_broken = None
        if any(numbers):
            raise _not_finite()
        return results

    def _skips(self, norm: Tensor) -> Tensor:
        """Whether this step is skipped. If so, all the later ones are too."""
        breaks = ~norm.isfinite()
        if self._is_stopped is not None:
            breaks = breaks & ~self._is_stopped
        self._is_broken = _either(self._is_broken, breaks)
        return _either(self._is_stopped, self._is_broken)

    def _flat_gradients(self) -> list["_FlatGradient"]:
        by_kind = defaultdict(list)
        for weight in self._weights:
            if weight.grad is not None:
                by_kind[weight.dtype, weight.device].append(weight)
        return [_FlatGradient(self._adam, weights) for weights in by_kind.values()]


def _either(flag: Tensor | None, other: Tensor) -> Tensor:
    return other if flag is None else flag | other


def _not_finite() -> SetupError:
    return SetupError(
        "a gradient is not finite, so training stops to protect the weights. Look for NaN or inf in"
        " the env's observations and rewards, or lower `lr`."
    )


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

    def gather(self) -> Tensor:
        """Fill the vector from each weight's `grad`, and return its norm."""
        gradients = [each.grad for each in self._weights if each.grad is not None]
        if self._has_sparse:
            gradients = [gradient.to_dense() for gradient in gradients]
        copy_all(self._pieces, gradients)
        return torch.linalg.vector_norm(self._vector)

    def step(self, scale: Tensor | float, skip: Tensor | None) -> None:
        if isinstance(scale, Tensor):
            self._vector.mul_(scale.clamp(max=1))
        elif scale < 1:
            self._vector.mul_(scale)
        self._step(skip)
