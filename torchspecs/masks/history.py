"""Records in the tensordict who narrowed a limit, so that a second call can undo it.

A model overwrites the env's mask with the one that it acted under. Beside it, it writes:

- `"action_mask_history"`: the mask at each `Stage`;
- `"action_mask_stamp"`: a checksum of the observations, and the `MaskHook` whose result awaits a
  policy: its id, 0 for none, or -1 for several;
- the same stamp under `"next"`, as zeros. TorchRL carries other entries into the following state
  but drops `"next"`, so this one tells a second call from a new state that looks the same.

A history is used only where all three still fit. Otherwise the mask is taken as it stands, which
can keep it too narrow but cannot widen it. Joint masks and bounds work alike.
"""

from collections.abc import Collection, Iterable
from enum import IntEnum

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchspecs.masks.constraints import Constraints, read_constraints, spec_bounds, where_rows
from torchspecs.spec.batch import as_key, as_path
from torchspecs.spec.groups import Group
from torchspecs.torchrl.internals.core import keep_from_parallel_workers

_MOST_VALUES_SUMMED = 4096
_GOLDEN_RATIO = 0x1E3779B97F4A7C15
_SEVERAL_HOOKS = -1

keep_from_parallel_workers("_mask_stamp", "_bounds_stamp")


class Stage(IntEnum):
    """A limit as the env gave it, and after the `MaskHook`s, the policy's hooks and its draw."""

    STATE = 0
    MASK_HOOKS = 1
    POLICY_HOOKS = 2
    DRAW = 3


def history_keys(key: NestedKey) -> tuple[NestedKey, NestedKey, NestedKey]:
    """The keys of a limit's history, of its stamp, and of the stamp under "next"."""
    *prefix, name = as_path(key)
    stamp = (*prefix, f"{name}_stamp")
    return as_key([*prefix, f"{name}_history"]), as_key(stamp), ("next", *stamp)


def _was_acted_on(td: TensorDictBase, key: NestedKey) -> bool:
    """Whether a model has written this limit for this very state."""
    return td.get(history_keys(key)[2], None) is not None


def rewound(
    group: Group, td: TensorDictBase, key: NestedKey, value: Tensor, stage: Stage
) -> tuple[Tensor, Tensor | None]:
    """A limit as it was at `stage`, and the rows whose history, if any, ends in `value`."""
    history, rows = td.get(history_keys(key)[0], None), len(group.leading_shape(td))
    if history is None:
        return value, None
    fits = (history.select(rows, Stage.DRAW.value) == value).flatten(rows).all(-1)
    return where_rows(fits, history.select(rows, stage.value), value), fits


def constraints_at(
    group: Group, td: TensorDictBase, stage: Stage, keys: Collection[NestedKey]
) -> Constraints:
    """The limits under `keys` as they were at `stage`, for an env that gets `td` from a model."""
    pairs = zip(group.limit_keys, read_constraints(group, td, keys), strict=True)
    earlier = (
        rewound(group, td, k, v, stage)[0] if v is not None and _was_acted_on(td, k) else v
        for k, v in pairs
    )
    return Constraints(*earlier)


class History:
    """One module's access to the histories.

    Args:
        groups: All groups of the env.
        observed: The keys of its observation spec.
        hook_id: A positive number that identifies a `MaskHook`; 0 for a policy.
    """

    def __init__(
        self, groups: Iterable[Group], observed: Collection[NestedKey], hook_id: int = 0
    ) -> None:
        constraints = [key for group in groups for key in group.limit_keys]
        self._observed = [key for key in observed if key not in constraints]
        self._env_keys = [key for key in observed if key in constraints]
        self._hook_id = hook_id

    def read(
        self, group: Group, td: TensorDictBase, stale: Collection[NestedKey]
    ) -> tuple[Constraints, Constraints]:
        """The state's own limits, and those that this module starts from.

        The env does not refresh the `stale` keys, so they count only if written for this state.
        """
        if not (stale or self._hook_id or "next" in td.keys()):
            constraints = read_constraints(group, td)
            return constraints, constraints
        keys = group.limit_keys
        wanted = [k for k in keys if k not in stale or history_keys(k)[1] in td.keys(True)]
        values = zip(keys, read_constraints(group, td, wanted), strict=True)
        pairs = [self._undone(group, td, key, value, key in stale) for key, value in values]
        return Constraints(*(own for own, _ in pairs)), Constraints(*(given for _, given in pairs))

    def _undone(
        self, group: Group, td: TensorDictBase, key: NestedKey, value: Tensor | None, stale: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """`read` for one limit."""
        if value is None or (stamp := td.get(history_keys(key)[1], None)) is None:
            return value, value
        unlimited = stale or (self._hook_id and key not in self._env_keys)
        own = given = _unlimited(group, td, value) if unlimited else value
        again = _was_acted_on(td, key)
        earlier, fits = rewound(group, td, key, value, Stage.STATE) if again else (value, None)
        if fits is not None:
            fits = fits & (stamp[..., 0] == self._checksum(group, td, stamp))
            own = given = where_rows(fits, earlier, own)
            if not self._hook_id:
                given = where_rows(fits, rewound(group, td, key, value, Stage.MASK_HOOKS)[0], own)
        if self._hook_id and not again:
            return own, given
        return own, where_rows(self._follows_a_hook(stamp), value, given)

    def _follows_a_hook(self, stamp: Tensor) -> Tensor:
        """The rows whose limit another `MaskHook` has narrowed, with no policy since."""
        return (stamp[..., 1] != 0) & (stamp[..., 1] != self._hook_id)

    def write(
        self, group: Group, td: TensorDictBase, keys: Collection[NestedKey], *stages: Constraints
    ) -> None:
        """Record the limits at each `Stage`: those under `keys`, and any that has a stamp."""
        leading, checksum = group.leading_shape(td), None
        for key, values in zip(group.limit_keys, zip(*stages, strict=True), strict=True):
            if (last := values[-1]) is None or torch.jit.is_tracing():
                continue
            history_key, stamp_key, next_key = history_keys(key)
            if (before := td.get(stamp_key, None)) is None and key not in keys:
                continue
            filled = [_unlimited(group, td, last) if value is None else value for value in values]
            td.set(history_key, torch.stack(filled, len(leading)))
            checksum = self._checksum(group, td, last) if checksum is None else checksum
            hook = torch.full_like(checksum, self._hook_id)
            if self._hook_id and before is not None and _was_acted_on(td, key):
                hook = hook.masked_fill(self._follows_a_hook(before), _SEVERAL_HOOKS)
            stamp = torch.stack([checksum, hook], -1)
            td.set(stamp_key, stamp).set(next_key, torch.zeros_like(stamp))

    def _checksum(self, group: Group, td: TensorDictBase, like: Tensor) -> Tensor:
        """An odd `[*batch, n_agents]` int64 that changes with the env's observations."""
        parts = [torch.zeros(*td.batch_size, 1, dtype=torch.float32, device=like.device)]
        for value in (td.get(key, None) for key in self._observed):
            if isinstance(value, Tensor):
                flat = value.detach().unsqueeze(-1).flatten(td.ndim)
                # An image is sampled: summing all of it would take as long as the network.
                parts.append(flat[..., :: flat.shape[-1] // _MOST_VALUES_SUMMED + 1].to(parts[0]))
        # Integers, whose sum does not depend on the order or on the batch's shape.
        bits = torch.cat(parts, -1).view(torch.int32)
        weights = torch.arange(bits.shape[-1], device=like.device) * _GOLDEN_RATIO
        total = (bits * (weights ^ (weights >> 31))).sum(-1) * 2 + 1
        shape = (*td.batch_size, *(1,) * len(group.agent_shape))
        return total.reshape(shape).expand(group.leading_shape(td))


def _unlimited(group: Group, td: TensorDictBase, like: Tensor) -> Tensor:
    return torch.ones_like(like) if like.dtype == torch.bool else spec_bounds(group, td)
