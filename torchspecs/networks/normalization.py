"""Standardises a network's inputs by their running mean and standard deviation."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
from numpy import ndarray
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl import data as specs
from torchrl.envs import EnvBase

from torchspecs.actions.groups import Group, as_path
from torchspecs.errors import SetupError
from torchspecs.networks.inputs import category_sizes
from torchspecs.observations.selection import observation_keys, offered_keys, one_spec, selection_of

# In standard deviations. A value far outside what training saw would swamp the others.
CLIP = 10.0
# A spread of this many rounding errors is no signal.
_ROUNDING_ERRORS = 4


class Standardizer(nn.Module):
    """For one observation, entry by entry. An entry that has only been 0 or 1 is left as it is.

    Attributes:
        moments: Each entry's count, mean, sum of squared deviations, and count of values other than
            0 and 1.
    """

    moments: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, spec: specs.TensorSpec) -> None:
        super().__init__()
        exact = torch.float64 if spec.dtype == torch.float64 else torch.float32
        self.register_buffer("moments", torch.zeros(4, *spec.shape, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(spec.shape, dtype=exact))
        self.register_buffer("scale", torch.ones(spec.shape))

    def forward(self, value: Tensor) -> Tensor:
        centred = (value.to(self.shift.dtype) - self.shift).to(self.scale.dtype)
        result = (centred * self.scale).clamp(-CLIP, CLIP)
        return result.to(value.dtype) if value.is_floating_point() else result

    def on_arrays(self) -> Callable[[ndarray], ndarray]:
        """`forward` in NumPy, on the same memory."""
        shift, scale = self.shift.numpy(), self.scale.numpy()
        low, high = np.float32(-CLIP), np.float32(CLIP)

        def standardize(value: ndarray) -> ndarray:
            result = np.asarray(np.subtract(value, shift, dtype=shift.dtype), np.float32)
            result *= scale
            return np.minimum(np.maximum(result, low, out=result), high, out=result)

        return standardize

    def update(self, values: Tensor) -> None:
        """Add `[rows, ...]` finite values. Workers share the buffers, so they change in place."""
        moments, seen = self.moments.numpy(force=True), values.double().numpy(force=True)
        count, mean, squares, others = moments.reshape(4, -1)
        seen = seen.reshape(rows := len(seen), -1)
        others += ((seen != 0) & (seen != 1)).sum(0)
        own_mean = seen.sum(0) / rows
        change = own_mean - mean
        squares += np.square(seen - own_mean).sum(0) + change**2 * count * rows / (count + rows)
        count += rows
        mean += change * rows / count
        spread, size = np.sqrt(squares / count), np.abs(mean)
        noise = _ROUNDING_ERRORS * torch.finfo(self.shift.dtype).eps * size
        varies = spread > np.maximum(noise, np.finfo(np.float32).tiny)
        spread = np.where(varies, spread, np.maximum(size, 1))
        shift, scale = np.where(others > 0, mean, 0), np.where(others > 0, 1 / spread, 1)
        for buffer, value in ((self.moments, moments), (self.shift, shift), (self.scale, scale)):
            buffer.copy_(torch.from_numpy(value.reshape(buffer.shape)))


class Normalizer(nn.Module):
    """A group's `Standardizer`s. Its agents share them."""

    def __init__(self, readings: Mapping[NestedKey, specs.TensorSpec], group: Group) -> None:
        super().__init__()
        self.keys, self._group = list(readings), group
        self.entries = nn.ModuleList(map(Standardizer, readings.values()))

    def of(self, key: NestedKey) -> Standardizer | None:
        """None for an entry that is left as it is."""
        return self.entries[self.keys.index(key)] if key in self.keys else None  # type: ignore[return-value]

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        """A shallow copy of a root tensordict, with the entries that it has standardised."""
        seen = td.copy()
        for key, entry in zip(self.keys, self.entries, strict=True):
            if (value := td.get(key, None)) is not None:
                seen.set(key, entry(value))
        return seen

    def on_arrays(self, keys: Iterable[NestedKey]) -> list[Callable[[ndarray], ndarray] | None]:
        """A function, or None, for each of these keys."""
        return [entry and entry.on_arrays() for entry in map(self.of, keys)]

    @torch.no_grad()
    def update(self, batch: TensorDictBase) -> None:
        """Add the states that the group acted in. A waiting agent's observation may be blank."""
        active, samples = batch.get(self._group.active_key, None), []
        for key in self.keys:
            entry, values = self.of(key), batch.get(key)
            assert entry is not None
            leading = values.shape[: values.ndim - entry.shift.ndim]
            values = values.reshape(leading.numel(), *entry.shift.shape)
            if active is not None:
                values = values[active.reshape(len(values), -1).any(-1)]
            if values.is_floating_point() and not values.isfinite().all():
                raise SetupError(
                    f"the observation {key!r} holds {values[~values.isfinite()][0].item()}, which"
                    " cannot be normalised. Make the env give finite numbers."
                )
            samples += [(entry, values)] if len(values) else []
        for entry, values in samples:
            entry.update(values)


def state_specs(env: EnvBase) -> dict[NestedKey, specs.TensorSpec]:
    """The env's global state: a root "state", or the entries under it, with one env's specs."""
    keys = [key for key in observation_keys(env, ()) if as_path(key)[0] == "state"]
    return {k: one_spec(env, k, None) for k in keys if -1 not in env.observation_spec[k].shape}


def readings_of(
    env: EnvBase, group: Group, keys: Sequence[NestedKey], *, integers: bool
) -> dict[NestedKey, specs.TensorSpec]:
    """Which of `keys`, and of the global state, are measurements: not images, flags or categories.

    Without `integers`, whole numbers in `keys` are left out, since a net may look them up.
    """
    own, selection = offered_keys(env, group.prefix), selection_of(env)
    own = [key for key in own if -1 not in env.observation_spec[key].shape]
    found = {key: one_spec(env, key, group) for key in keys if key in own} | state_specs(env)
    return {
        key: spec
        for key, spec in found.items()
        if _is_measured(spec)
        and not selection.image_layout(key, spec)
        and (integers or spec.dtype.is_floating_point or key not in keys)
    }


def _is_measured(spec: specs.TensorSpec) -> bool:
    coded = isinstance(spec, specs.Binary | specs.OneHot) or category_sizes(spec)
    if coded or spec.dtype == torch.bool or not spec.shape.numel():
        return False
    if spec.dtype.is_floating_point or not isinstance(spec, specs.Bounded):
        return True
    return bool(spec.low.min() < 0 or spec.high.max() > 1)
