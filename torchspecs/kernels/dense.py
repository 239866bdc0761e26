"""Runs an MLP on arrays, forward and backward, without modules or autograd.

For a small net, those two cost several times as much as the arithmetic. NumPy's tanh is also about
ten times as fast as torch's.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from numpy import ndarray
from tensordict import NestedKey
from torch import Tensor, nn

from torchspecs._compat.torch import fast_linear, has_fast_linear
from torchspecs._compat.torch_modules import is_unaltered
from torchspecs.networks.inputs import VectorFeatures
from torchspecs.networks.normalization import Normalizer

# NumPy multiplies up to this many pairs, and stays on one thread for those. Larger products go to
# torch, so that only torch's thread count matters.
_MAX_NUMPY_PRODUCT = 2**17
_MIN_ONEDNN_PRODUCT = 2**22
Encoder = Callable[..., Tensor]


class _Linear:
    def __init__(self, layer: nn.Linear) -> None:
        self._parameters = layer.weight, layer.bias
        self._weight, self._bias = layer.weight.detach(), layer.bias.detach()
        self._transposed, self._offsets = self._weight.numpy().T, self._bias.numpy()[None]
        self._reversed = self._weight.T
        self._max_numpy_rows = _MAX_NUMPY_PRODUCT // self._weight.numel()
        self._min_onednn_rows = math.inf

    def use_onednn(self, use: bool) -> None:
        self._min_onednn_rows = _MIN_ONEDNN_PRODUCT / self._weight.numel() if use else math.inf

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> ndarray:
        linear = fast_linear if len(x) >= self._min_onednn_rows else nn.functional.linear
        return linear(x, weight, bias).numpy()

    def forward(self, x: ndarray) -> ndarray:
        if len(x) > self._max_numpy_rows:
            return self._linear(torch.from_numpy(x), self._weight, self._bias)
        y = x.dot(self._transposed)
        y += self._offsets
        return y

    def backward(self, x: ndarray, y: ndarray, of_y: ndarray, *, passes_on: bool) -> Any:
        weight, bias = self._parameters
        _gradient_of(weight).addmm_(torch.from_numpy(of_y.T), torch.from_numpy(x))
        of_bias = _gradient_of(bias).numpy()
        of_bias += np.einsum("ij->j", of_y)
        return self._linear(torch.from_numpy(of_y), self._reversed, None) if passes_on else None


class _Tanh:
    """Like `_ReLU`, it overwrites its input in both directions, which keeps that in the cache."""

    def forward(self, x: ndarray) -> ndarray:
        return np.tanh(x, x)

    def backward(self, x: ndarray, y: ndarray, of_y: ndarray, *, passes_on: bool) -> ndarray:
        slope = np.square(y)
        of_y *= np.subtract(1, slope, slope)
        return of_y


class _ReLU:
    def forward(self, x: ndarray) -> ndarray:
        return np.maximum(x, 0, out=x)

    def backward(self, x: ndarray, y: ndarray, of_y: ndarray, *, passes_on: bool) -> ndarray:
        of_y *= y > 0
        return of_y


def _gradient_of(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def _on_arrays(layer: nn.Module) -> Any:
    if type(layer) is not nn.Linear:
        return {nn.Tanh: _Tanh(), nn.ReLU: _ReLU()}.get(type(layer))
    usable = all(
        type(p) is nn.Parameter and p.is_cpu and p.dtype == torch.float32 and p.requires_grad
        for p in (layer.weight, layer.bias)
    )
    return _Linear(layer) if usable and layer.weight.numel() else None


class DenseNet:
    """Any encoder, then a head of `Linear`, `Tanh` and `ReLU` layers.

    It shares the modules' memory, so it sees an optimiser's steps but not weights that were moved.
    Build one for each batch.

    Attributes:
        sizes: The head's numbers of inputs and outputs.
    """

    def __init__(self, encoder: Encoder, layers: list[Any], sizes: tuple[int, int]) -> None:
        self._encoder, self._layers, self.sizes = encoder, layers, sizes
        self._only_concatenates = type(encoder) is VectorFeatures and not encoder.has_categories
        self._widths = encoder.widths if isinstance(encoder, VectorFeatures) else []
        self._encoded: Tensor | None = None
        self._activations: list[ndarray] = []
        self._standardizers: list[Any] = []

    @classmethod
    def of(cls, encoder: Encoder, head: nn.Module, *owners: nn.Module) -> Self | None:
        """None if the head holds anything else, it or its `owners` have hooks, or in autocast."""
        if torch.is_autocast_enabled("cpu"):
            return None
        modules = list(head) if type(head) is nn.Sequential else [head]
        layers = [_on_arrays(module) for module in modules]
        linear = [module for module in modules if isinstance(module, nn.Linear)]
        parts = [part for part in (encoder, head, *owners, *modules) if isinstance(part, nn.Module)]
        if not (linear and all(layers) and all(map(is_unaltered, parts))):
            return None
        # An activation overwrites its input, which another activation would still need.
        if any(
            not isinstance(a, _Linear) and not isinstance(b, _Linear) for a, b in pairwise(layers)
        ):
            return None
        if [each.out_features for each in linear[:-1]] != [each.in_features for each in linear[1:]]:
            return None
        return cls(encoder, layers, (linear[0].in_features, linear[-1].out_features))

    def normalizing(self, normalizer: Normalizer | None, keys: Sequence[NestedKey]) -> Self:
        """Have `forward` standardise its inputs, which are those of `keys`."""
        self._standardizers = normalizer.on_arrays(keys) if normalizer else []
        return self

    def expect_few_shapes(self, few: bool) -> None:
        """Say whether the number of rows will hardly vary, so that kernels may be made for it."""
        for layer in self._layers:
            if isinstance(layer, _Linear):
                layer.use_onednn(few and has_fast_linear())

    @np.errstate(all="ignore")
    def forward(self, inputs: Sequence[ndarray], *, learning: bool = False) -> ndarray:
        """`[rows, outputs]` from one array per input. With `learning`, `backward` may follow."""
        if self._standardizers:
            inputs = [f(v) if f else v for f, v in zip(self._standardizers, inputs, strict=True)]
        if not self._only_concatenates:
            encoded = self._encoder(*map(torch.from_numpy, inputs)).reshape(-1, self.sizes[0])
            self._encoded = encoded if learning and encoded.requires_grad else None
            x = encoded.detach().numpy()
        elif len(inputs) == 1:
            x = inputs[0].reshape(-1, self.sizes[0]).astype(np.float32, copy=False)
        else:
            pairs = zip(inputs, self._widths, strict=True)
            x = np.concatenate([v.reshape(-1, width) for v, width in pairs], 1, dtype=np.float32)
            x = x.reshape(-1, self.sizes[0])
        x = x if isinstance(self._layers[0], _Linear) else x.copy()
        self._activations = seen = [x] if learning else []
        for layer in self._layers:
            x = layer.forward(x)
            if learning:
                seen.append(x)
        return x

    def backward(self, gradient: ndarray) -> None:
        """Add to each parameter's `grad`, from a loss's gradient for the last `forward`.

        `gradient` may be overwritten.
        """
        seen, self._activations = self._activations, []
        gradient = gradient.reshape(seen[-1].shape)
        for number in reversed(range(len(self._layers))):
            passes_on = number > 0 or self._encoded is not None
            pair = seen[number], seen[number + 1]
            gradient = self._layers[number].backward(*pair, gradient, passes_on=passes_on)
        if self._encoded is not None:
            self._encoded.backward(torch.from_numpy(gradient))
            self._encoded = None
