"""Standardises a network's inputs by their running mean and standard deviation."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torchrl import data as specs

from torchspecs._compat.module_moves import Movable
from torchspecs._devices import moved
from torchspecs.errors import SetupError
from torchspecs.networks.inputs import as_dtype, category_sizes
from torchspecs.spec.batch import Batch, Key, as_path
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec

# In standard deviations. A value far outside what training saw would swamp the others.
CLIP = 10.0
# A spread of this many rounding errors is no signal.
_ROUNDING_ERRORS = 4
_LEAST_FLAG_SPREAD = 0.2


class Standardizer(Movable):
    """For one observation, entry by entry. An entry that has only been 0 or 1 is left as it is.

    Along `shared` axes, such as the rows of a table, the entries have the same statistics.

    Attributes:
        moments: Each entry's count, mean, sum of squared deviations, and count of values other than
            0 and 1. They stay on the CPU, since not every device has float64.
    """

    host_buffers = ("moments",)
    moments: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, spec: specs.TensorSpec, shared: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.shared = shared
        shape = [1 if axis in shared else size for axis, size in enumerate(spec.shape)]
        exact = torch.float64 if spec.dtype == torch.float64 else torch.float32
        self.register_buffer("moments", torch.zeros(4, *shape, dtype=torch.float64, device="cpu"))
        self.register_buffer("shift", torch.zeros(shape, dtype=exact))
        self.register_buffer("scale", torch.ones(shape))

    def forward(self, value: Tensor) -> Tensor:
        shift = self.shift
        scale = self.scale
        centred = as_dtype(as_dtype(value, shift.dtype) - shift, scale.dtype)
        result = (centred * scale).clamp(-CLIP, CLIP)
        return as_dtype(result, value.dtype) if value.is_floating_point() else result

    def samples(self, values: Tensor) -> Tensor:
        """Observations as `[samples, ...]`, where each place along the shared axes is a sample."""
        axes = self.shift.ndim
        values = values.reshape(-1, *values.shape[values.ndim - axes :])
        if not self.shared:
            return values
        shared = [1 + axis for axis in self.shared]
        return values.movedim(shared, list(range(1, 1 + len(shared)))).flatten(0, len(shared))

    @np.errstate(all="ignore")
    def update(self, values: Tensor) -> None:
        """Add `[rows, ...]` finite values. Workers share the buffers, so they change in place."""
        rows = len(values)
        shape = self.shift.shape
        # In NumPy: with a short batch, torch's calls would cost as much as a gradient step.
        seen = values.cpu().double().numpy(force=True).reshape(rows, *shape)
        count, mean, squares, others = self.moments.numpy()[:, None]
        others += ((seen != 0) & (seen != 1)).sum(0)
        own_mean = seen.sum(0) / rows
        change = own_mean - mean
        share = rows / (count + rows)
        deviations = seen - own_mean
        squares += np.einsum("i...,i...->...", deviations, deviations) + change**2 * count * share
        mean += change * share
        count += rows

        spread = np.sqrt(squares / count)
        size = np.abs(mean)
        noise = _ROUNDING_ERRORS * torch.finfo(self.shift.dtype).eps * size
        varies = spread > np.maximum(noise, torch.finfo(torch.float32).tiny)
        spread = np.where(varies, spread, np.maximum(size, 1))
        is_flag = others == 0
        if len(self.shared) > 1:
            # Most cells of a board are alike. Standardised, the flags of the pieces stand out.
            shift = mean
            scale = 1 / np.where(is_flag, np.maximum(spread, _LEAST_FLAG_SPREAD), spread)
        else:
            shift = np.where(is_flag, 0, mean)
            scale = np.where(is_flag, 1, 1 / spread)
        for buffer, value in ((self.shift, shift), (self.scale, scale)):
            buffer.copy_(moved(torch.from_numpy(value.reshape(shape)), buffer.device))


class RowStandardizer(Standardizer):
    """For a table. A column's statistics are those of the allowed rows, where it varies there.

    Masked rows often hold a filler such as 1e9. But a column such as "busy for" varies only there.
    """

    def __init__(self, spec: specs.TensorSpec, shared: tuple[int, ...]) -> None:
        super().__init__(spec, shared)
        self.of_all_rows = Standardizer(spec, shared)

    def update_rows(self, values: Tensor, allowed: Tensor) -> None:
        """Add `[rows, ...]` finite values, of which `allowed` marks the allowed rows."""
        wider = self.of_all_rows
        wider.update(values)
        if allowed.any():
            self.update(values[allowed])
        count, mean, squares, _ = self.moments
        noise = _ROUNDING_ERRORS * torch.finfo(self.shift.dtype).eps * mean
        varies = moved(squares > count * noise.square(), self.shift.device)
        self.shift.copy_(torch.where(varies, self.shift, wider.shift))
        self.scale.copy_(torch.where(varies, self.scale, wider.scale))


class Normalizer(nn.Module):
    """A group's `Standardizer`s. Its agents share them.

    `shared_axes` are a `ShapedNet`'s. One axis is a table's rows, and two are a board.
    """

    def __init__(
        self,
        readings: Mapping[Key, specs.TensorSpec],
        group: Group,
        shared_axes: Mapping[Key, tuple[int, ...]] | None = None,
    ) -> None:
        super().__init__()
        self.keys = list(readings)
        self._group = group
        self._by_key: dict[Key, Standardizer] = {}
        for key, spec in readings.items():
            shared = (shared_axes or {}).get(key, ())
            kind = RowStandardizer if len(shared) == 1 else Standardizer
            self._by_key[key] = kind(spec, shared)
        self.entries = nn.ModuleList(self._by_key.values())

    def of(self, key: Key) -> Standardizer | None:
        """None for an entry that is left as it is."""
        return self._by_key.get(key)

    def forward(self, state: Batch) -> Batch:
        """A copy of `state`, with the entries that it has standardised."""
        seen = state.copy()
        for key, entry in self._by_key.items():
            value = state.get(key, None)
            if value is not None:
                seen[key] = entry(value)
        return seen

    def each(self, keys: Iterable[Key], values: Iterable[Tensor]) -> list[Tensor]:
        """`forward` on one tensor per key."""
        pairs = zip(map(self._by_key.get, keys), values, strict=True)
        return [value if entry is None else entry.forward(value) for entry, value in pairs]

    @torch.no_grad()
    def update(
        self,
        batch: Batch,
        counted_rows: Mapping[Key, tuple[Tensor, Tensor]] | None = None,
    ) -> None:
        """Add the states that the group acted in. A waiting agent's observation may be blank.

        `counted_rows` are a `ShapedNet`'s.
        """
        # Every entry is checked before any is changed.
        counted = {
            key: self._counted(batch, key, *(counted_rows or {}).get(key, (None, None)))
            for key in self.keys
        }
        for key, (values, allowed) in counted.items():
            entry = self._by_key[key]
            if not len(values):
                continue
            if allowed is not None and isinstance(entry, RowStandardizer):
                entry.update_rows(values, allowed)
            else:
                entry.update(values)

    def _counted(
        self, batch: Batch, key: Key, allowed: Tensor | None, kept: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """An observation's samples that count, and which of those are allowed rows of a table."""
        entry = self._by_key[key]
        observed = batch[key]
        states = observed.shape[: observed.ndim - entry.shift.ndim].numel()
        values = entry.samples(observed)
        active = batch.get(self._group.active_key, None)
        if active is not None:
            acts = active.reshape(states, -1).any(-1, keepdim=True)
            kept = acts.expand(-1, len(values) // states) if kept is None else kept & acts
        if kept is not None:
            values = values[kept.flatten()]
            allowed = None if allowed is None else allowed[kept]
        # The sum is the quicker test, but it may overflow.
        is_suspect = values.is_floating_point() and not math.isfinite(values.sum().item())
        if is_suspect and not values.isfinite().all():
            raise SetupError(
                f"the observation {key!r} holds {values[~values.isfinite()][0].item()}, which"
                " cannot be normalised. Make the env give finite numbers."
            )
        return values, allowed


def state_specs(spec: Spec) -> dict[Key, specs.TensorSpec]:
    """The env's global state: a root "state", or the entries under it, with one env's specs."""
    keys = [key for key in spec.observation_keys(()) if as_path(key)[0] == "state"]
    return {k: spec.observation(k, None) for k in keys if -1 not in spec.observation_spec[k].shape}


def readings_of(
    spec: Spec, group: Group, keys: Sequence[Key], *, integers: bool
) -> dict[Key, specs.TensorSpec]:
    """Which of `keys`, and of the global state, are measurements: not images, flags or categories.

    Without `integers`, whole numbers in `keys` are left out, since a net may look them up.
    """
    own = spec.offered_keys(group.prefix)
    selection = spec.selection
    own = [key for key in own if -1 not in spec.observation_spec[key].shape]
    found = {key: spec.observation(key, group) for key in keys if key in own} | state_specs(spec)
    return {
        key: leaf
        for key, leaf in found.items()
        if _is_measured(leaf)
        and not selection.image_layout(key, leaf)
        and (integers or leaf.dtype.is_floating_point or key not in keys)
    }


def _is_measured(spec: specs.TensorSpec) -> bool:
    coded = isinstance(spec, specs.Binary | specs.OneHot) or category_sizes(spec)
    if coded or spec.dtype == torch.bool or not spec.shape.numel():
        return False
    if spec.dtype.is_floating_point or not isinstance(spec, specs.Bounded):
        return True
    return bool(spec.low.min() < 0 or spec.high.max() > 1)
