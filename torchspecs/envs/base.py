"""The two interfaces between a simulator and a policy: an env, and a layer around one."""

import copy
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, Self

import torch
from torch import Tensor
from torchrl.data import Composite
from torchrl.envs import EnvBase

from torchspecs.spec.batch import Batch, Key

# The `options` of a reset, which go to the simulator.
ResetOptions = dict[str, object] | None


class Env(Protocol):
    """A simulator's adapter, a user's TorchRL env, or either under layers.

    The caller owns each batch that it gets, and the env never changes those tensors afterwards.
    Several batches may share a tensor of done flags.
    """

    @property
    def batch_size(self) -> tuple[int, ...]: ...

    @property
    def transient_keys(self) -> Collection[Key]:
        """What a step gives that is no part of the next state: its rewards. Steps may add more."""

    def reset(self, which: Tensor | None = None, **keywords: object) -> Batch:
        """Start an episode where the `batch_size` bools of `which` say, by default everywhere.

        The other rows of the result are those of the newest state. The `keywords` are TorchRL's:
        `seed`, `options`, and over a batch of workers `list_of_kwargs`.
        """

    def step(self, actions: Batch) -> Batch:
        """The next state, with its rewards and done flags. An env that is done is not reset.

        `actions` is the state that was acted in, with the actions added.
        """


class Layer:
    """A wrapper, written once: `Layered` puts it around an `Env`, `LayerTransform` in TorchRL's."""

    def transform_observation_spec(self, spec: Composite) -> Composite:
        return spec

    def transform_action_spec(self, spec: Composite) -> Composite:
        return spec

    def attach(self, env: EnvBase) -> None:
        """Learn which TorchRL env holds this layer. It is told before a reset."""

    def seed(self, seed: int | None) -> None:
        """The env has been given this seed."""

    def copy(self) -> Self:
        """The layer for a clone of its transform, which may go around another env."""
        return copy.copy(self)

    def resetting(
        self, which: Tensor | None, keywords: dict[str, object]
    ) -> AbstractContextManager[None]:
        """Surrounds the reset of the env below, and `after_reset`. It may edit `keywords`."""
        return nullcontext()

    def before_step(self, actions: Batch) -> Batch:
        """What the env below is to step with. It must leave `actions` as it is."""
        return actions

    def after_reset(self, state: Batch, which: Tensor | None) -> Batch:
        """What to show of `state`, whose entries it may replace.

        In the rows that `which` leaves out, an env that is not ours may have put zeros.
        """
        return state

    def after_step(self, state: Batch, which: Tensor | None) -> Batch:
        """The same after a step. `which` marks the envs that moved, if TorchRL held some back."""
        return state


class Layered:
    """An env under one more layer."""

    def __init__(self, env: Env, layer: Layer) -> None:
        self.env = env
        self.layer = layer
        self.batch_size = env.batch_size
        self.transient_keys = env.transient_keys

    def reset(self, which: Tensor | None = None, **keywords: object) -> Batch:
        with self.layer.resetting(which, keywords):
            return self.layer.after_reset(self.env.reset(which, **keywords), which)

    def step(self, actions: Batch) -> Batch:
        return self.layer.after_step(self.env.step(self.layer.before_step(actions)), None)


def with_rows(old: Batch, new: Batch, which: Tensor) -> Batch:
    """The entries of `new`, with the rows of `old` for the envs that `which` leaves out."""
    if which.ndim != 1:
        count = which.numel()
        flat = with_rows(old.reshape(count), new.reshape(count), which.reshape(count))
        return flat.reshape(*which.shape)
    rows = which.nonzero().flatten()
    merged = new.copy()
    for key, value in new.items():
        kept = old.get(key)
        if not (isinstance(kept, Tensor) and isinstance(value, Tensor)):
            continue
        if kept is value:
            continue
        if kept.dtype != value.dtype:
            common = torch.promote_types(kept.dtype, value.dtype)
            kept = kept.to(common)
            value = value.to(common)
        merged[key] = kept.index_copy(0, rows, value.index_select(0, rows))
    return merged
