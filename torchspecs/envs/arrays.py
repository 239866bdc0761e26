"""An env as dicts of arrays, for loops in which a tensordict per step would be most of the cost."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchspecs.envs.codecs import Arrays
from torchspecs.torchrl.internals.core import unchecked_tensordict


class ArrayLayout:
    """Converts between `[num_envs, ...]` arrays by root key, and an env's tensordicts.

    The two share memory. Arrays have the env axis even where the env has no batch dimension.
    """

    def __init__(self, batch_size: torch.Size, agents: Mapping[str, int]) -> None:
        self.num_envs, self._batch_size, self._agents = batch_size.numel(), batch_size, agents

    def batched(self, count: int) -> "ArrayLayout":
        """That of a batch of such envs."""
        return ArrayLayout(torch.Size([count]), self._agents)

    def tensor(self, array: Any) -> Tensor:
        """One entry, in the env's batch size."""
        array = array if self._batch_size else array[0, ...]
        return torch.from_numpy(array) if isinstance(array, np.ndarray) else array

    def array(self, tensor: Tensor) -> np.ndarray:
        """The inverse of `tensor`."""
        array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
        return array if self._batch_size else array[None]

    def tensordict(self, arrays: Arrays) -> TensorDictBase:
        """One step."""
        return self._nested(
            {key: self.tensor(one) for key, one in arrays.items()}, self._batch_size
        )

    def arrays(self, td: TensorDictBase) -> Arrays:
        """The inverse of `tensordict`."""
        entries = td.items(include_nested=True, leaves_only=True)
        return {key: self.array(value) for key, value in entries if isinstance(value, Tensor)}

    def batch(self, arrays: Arrays, steps: int) -> TensorDictBase:
        """An `[envs, time]` tensordict, from arrays that have those two axes."""
        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
        return self._nested(tensors, torch.Size([self.num_envs, steps]))

    def _nested(
        self, tensors: dict[Any, Any], shape: torch.Size, top: bool = True
    ) -> TensorDictBase:
        entries: dict[str, Any] = {}
        inner: dict[str, dict[Any, Any]] = {}
        for key, tensor in tensors.items():
            if isinstance(key, str):
                entries[key] = tensor
            else:
                inner.setdefault(key[0], {})[key[1] if len(key) == 2 else key[1:]] = tensor
        for name, some in inner.items():
            own = (
                torch.Size([*shape, self._agents[name]]) if top and name in self._agents else shape
            )
            entries[name] = self._nested(some, own, top and name == "next")
        return unchecked_tensordict(entries, shape)


class ArrayEnv(ABC):
    """What an env's `reset` and `step` do, on arrays by root key. It drives the env's own parts."""

    layout: ArrayLayout

    @abstractmethod
    def reset(self, envs: list[int] | None, **kwargs: Any) -> Arrays:
        """Start an episode in `envs`, by default in all. Only their rows of the result count."""

    @abstractmethod
    def step(self, actions: Arrays) -> Arrays:
        """The entries of "next". `actions` may hold other entries too."""

    def hand_back(self) -> None:  # noqa: B027
        """Leave the TorchRL env ready to go on from the newest state."""


class ArrayLayer(ArrayEnv):
    """A wrapper's share of an `ArrayEnv`."""

    def __init__(self, inner: ArrayEnv) -> None:
        self.inner, self.layout = inner, inner.layout

    def hand_back(self) -> None:
        self.inner.hand_back()


def with_rows(old: np.ndarray, new: np.ndarray, envs: list[int]) -> np.ndarray:
    """A copy of `old` that has `new`'s rows for these envs."""
    merged = old.copy()
    merged[envs] = new[envs]
    return merged
