"""Layers with separate weights for each row's place, which still take any number of rows."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

# A place's vector has one weight per feature, where a layer has many that move together.
_EMBEDDING_SPEED = 5.0


class ByPlace(nn.Module):
    """Weights for each row that the net was built for. Any further row has zeros."""

    def __init__(self, rows: int, size: int, features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(rows, size, features))
        self.register_load_state_dict_pre_hook(_fit_the_rows)


def _resized(value: Tensor, axis: int, rows: int) -> Tensor:
    """Cut a tensor of three axes to this many rows, or fill it with zeros."""
    missing = rows - int(value.shape[axis])
    if missing <= 0:
        return value.narrow(axis, 0, rows) if missing else value
    return pad(value, (0, 0) * (2 - axis) + (0, missing))


def _fit_the_rows(module: ByPlace, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
    stored = weights.get(f"{prefix}weight")
    if isinstance(stored, Tensor) and stored.ndim == 3:
        weights[f"{prefix}weight"] = _resized(stored, 0, len(module.weight))


class FromPlaces(ByPlace):
    """A linear layer from `[states, rows, size]` to `[states, features]`."""

    def __init__(self, rows: int, size: int, features: int) -> None:
        super().__init__(rows, size, features)
        nn.init.normal_(self.weight, std=1 / math.sqrt(rows * size))

    def forward(self, rows: Tensor) -> Tensor:
        own = _resized(rows, 1, int(self.weight.shape[0]))
        return own.flatten(1) @ self.weight.flatten(0, 1)


class ToPlaces(ByPlace):
    """A linear layer from `[states, features]` to `[states, rows, size]`."""

    def forward(self, summary: Tensor, rows: int) -> Tensor:
        scores = summary @ self.weight.flatten(0, 1).T
        return _resized(scores.reshape(-1, *self.weight.shape[:2]), 1, rows)


class PlaceEmbedding(ByPlace):
    """Adds a learned vector to each of `[states, rows, features]`."""

    def __init__(self, rows: int, features: int) -> None:
        super().__init__(rows, 1, features)

    def forward(self, rows: Tensor) -> Tensor:
        return (
            rows + _resized(self.weight, 0, int(rows.shape[1])).transpose(0, 1) * _EMBEDDING_SPEED
        )
