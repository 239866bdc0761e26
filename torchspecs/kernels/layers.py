"""Runs `Linear`, `Tanh` and `ReLU` layers in NumPy, on the CPU and without gradients.

On a few rows, calling the modules costs three times as much as their arithmetic. NumPy's tanh is
also about ten times as fast as torch's.
"""

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from torchspecs._compat.torch import is_plain_cpu
from torchspecs._compat.torch_modules import layer_addresses
from torchspecs.kernels.steps.products import MAX_NUMPY_PRODUCT
from torchspecs.kernels.tanh import tanh_steps

Step = Callable[[ndarray], ndarray]


class _Views(NamedTuple):
    """Functions on arrays that share the layers' weights, for as long as those do not move."""

    addresses: list[object]
    steps: list[Step]


_views: WeakKeyDictionary[nn.Module, _Views] = WeakKeyDictionary()


def run_layers(layers: nn.Module, inputs: Tensor) -> Tensor:
    """`layers(inputs)`, up to rounding."""
    if type(layers) is not nn.Sequential or torch.is_grad_enabled() or not is_plain_cpu(inputs):
        return layers(inputs)
    addresses = layer_addresses(layers)
    if addresses is None:
        return layers(inputs)
    views = _views.get(layers)
    if views is None or views.addresses != addresses:
        views = _views[layers] = _Views(addresses, _steps(list(layers)))
    if not views.steps or inputs.requires_grad or inputs.dtype != torch.float32:
        return layers(inputs)
    try:
        return torch.from_numpy(_run(views.steps, inputs.numpy()))
    except ValueError:  # The shapes do not fit, and torch says so more clearly.
        return layers(inputs)


@np.errstate(all="ignore")
def _run(steps: list[Step], inputs: ndarray) -> ndarray:
    rows = inputs if inputs.ndim == 2 else inputs.reshape(-1, *inputs.shape[-1:])
    for step in steps:
        rows = step(rows)
    return rows if inputs.ndim == 2 else rows.reshape(*inputs.shape[:-1], rows.shape[-1])


def _steps(layers: list[nn.Module]) -> list[Step]:
    """One per layer, or none if a weight is not a float32 on the CPU."""
    weights = [weight for layer in layers for weight in layer.parameters()]
    if not all(each.is_cpu and each.dtype == torch.float32 and each.numel() for each in weights):
        return []
    activations: dict[type, Step] = {nn.Tanh: _tanh, nn.ReLU: _relu}
    return [
        _linear(layer) if isinstance(layer, nn.Linear) else activations[type(layer)]
        for layer in layers
    ]


def _tanh(rows: ndarray) -> ndarray:
    out = np.empty_like(rows)
    for step in tanh_steps(rows, out):
        step()
    return out


def _relu(rows: ndarray) -> ndarray:
    return np.maximum(rows, 0)


def _linear(layer: nn.Linear) -> Step:
    weight = layer.weight.detach()
    bias = layer.bias.detach()
    transposed = weight.numpy().T
    offsets = bias.numpy()[None]
    max_rows = MAX_NUMPY_PRODUCT // weight.numel()

    def linear(rows: ndarray) -> ndarray:
        if len(rows) > max_rows:
            return nn.functional.linear(torch.from_numpy(rows), weight, bias).numpy()
        outputs = rows.dot(transposed)
        outputs += offsets
        return outputs

    return linear
