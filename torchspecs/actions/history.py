"""Records in the tensordict who narrowed a limit, so that a second call can undo it.

A model overwrites the env's mask with the one that it acted under. Beside it, it writes:

- `"action_mask_history"`: the mask at each `Stage`;
- `"action_mask_stamp"`: a checksum of the observations, and the id of the first `MaskHook` whose
  result still awaits a policy, or 0;
- an empty `"next"` at the root. TorchRL carries every other entry into the following state and
  drops this one, which tells a second call from a new state that looks the same.

A history is used only where all three still fit. Otherwise the mask is taken as it stands, so a
doubtful case can keep a mask too narrow but cannot widen it. Joint masks and bounds work alike.
"""

from collections.abc import Collection, Iterable, Sequence
from enum import IntEnum
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from torchspecs._compat.torchrl import let_parallel_envs_take_an_empty_next
from torchspecs.actions.groups import Group, as_key, as_path
from torchspecs.actions.limits import Limits, limit_keys, read_limits, spec_bounds, where_rows

_MOST_VALUES_SUMMED = 4096
_GOLDEN_RATIO = 0x1E3779B97F4A7C15

let_parallel_envs_take_an_empty_next()


class Stage(IntEnum):
    """A limit as the env gave it, and after the `MaskHook`s, the policy's hooks and its draw."""

    STATE = 0
    MASK_HOOKS = 1
    POLICY_HOOKS = 2
    DRAW = 3


def history_keys(key: NestedKey) -> tuple[NestedKey, NestedKey]:
    """The keys of a limit's history and of its stamp."""
    *prefix, name = as_path(key)
    return as_key([*prefix, f"{name}_history"]), as_key([*prefix, f"{name}_stamp"])


def was_acted_on(td: TensorDictBase) -> bool:
    """Whether a model has seen this very state."""
    return "next" in td.keys()


def rewound(
    group: Group, td: TensorDictBase, key: NestedKey, value: Tensor, stage: Stage
) -> tuple[Tensor, Tensor | None]:
    """A limit as it was at `stage`, and the rows whose history, if any, ends in `value`."""
    history, rows = td.get(history_keys(key)[0], None), len(group.leading_shape(td))
    if history is None:
        return value, None
    fits = (history.select(rows, Stage.DRAW.value) == value).flatten(rows).all(-1)
    return where_rows(fits, history.select(rows, stage.value), value), fits


def limits_at(
    group: Group, td: TensorDictBase, stage: Stage, keys: Collection[NestedKey]
) -> Limits:
    """The limits under `keys` as they were at `stage`, for an env that gets `td` from a model."""
    limits = read_limits(group, td, keys)
    if not was_acted_on(td):
        return limits
    pairs = zip(limit_keys(group), limits, strict=True)
    return Limits(*(v if v is None else rewound(group, td, k, v, stage)[0] for k, v in pairs))


class History:
    """One module's access to the histories.

    Args:
        groups: All groups of the env.
        observed: The keys of its observation spec.
        hook_id: A number that identifies a `MaskHook`; 0 for a policy.
    """

    def __init__(
        self, groups: Iterable[Group], observed: Collection[NestedKey], hook_id: int = 0
    ) -> None:
        limits = [key for group in groups for key in limit_keys(group)]
        self._stamp_keys = {key: history_keys(key)[1] for key in limits}
        self._observed = [key for key in observed if key not in limits]
        self._env_keys = [key for key in observed if key in limits]
        self._hook_id = hook_id

    def begin_state(self, td: TensorDictBase) -> None:
        """Mark a new state as acted on, and void the checksums that the last one left behind."""
        td.set("next", TensorDict(batch_size=td.batch_size, device=td.device))
        for key in self._stamp_keys.values():
            if (stamp := td.get(key, None)) is not None:
                td.set(key, torch.nn.functional.pad(stamp[..., 1:], (1, 0)))

    def read(
        self, group: Group, td: TensorDictBase, stale: Collection[NestedKey], *, again: bool
    ) -> tuple[Limits, Limits]:
        """The state's own limits, and those that this module starts from.

        The env does not refresh the `stale` keys, so they count only if written for this state.
        `again` is what `was_acted_on` said before this call of the module.
        """
        if not (stale or again or self._hook_id):
            limits = read_limits(group, td)
            return limits, limits
        keys = limit_keys(group)
        wanted = [k for k in keys if k not in stale or self._stamp_keys[k] in td.keys(True)]
        values = zip(keys, read_limits(group, td, wanted), strict=True)
        pairs = [self._undone(group, td, key, value, key in stale, again) for key, value in values]
        return Limits(*(own for own, _ in pairs)), Limits(*(given for _, given in pairs))

    def _undone(
        self, group: Group, td: TensorDictBase, key: NestedKey, value: Any, stale: bool, again: bool
    ) -> tuple[Any, Any]:
        """`read` for one limit."""
        own, stamp = value, td.get(self._stamp_keys[key], None)
        if value is None or stamp is None:
            return value, value
        if stale or (self._hook_id and key not in self._env_keys):
            own = _unlimited(group, td, value)
        given = own
        earlier, fits = rewound(group, td, key, value, Stage.STATE) if again else (value, None)
        if fits is not None:
            fits = fits & (stamp[..., 0] == self._checksum(group, td, stamp))
            own = given = where_rows(fits, earlier, own)
            if not self._hook_id:
                given = where_rows(fits, rewound(group, td, key, value, Stage.MASK_HOOKS)[0], own)
        return own, where_rows(self._follows_a_hook(stamp, again), value, given)

    def _follows_a_hook(self, stamp: Tensor, again: bool) -> Tensor:
        """The rows whose limit an earlier `MaskHook` of this pass has written."""
        first = stamp[..., 1]
        return (first != 0) & (first != self._hook_id) & (again or not self._hook_id)

    def write(
        self, group: Group, td: TensorDictBase, keys: Any, stages: Sequence[Limits], again: bool
    ) -> None:
        """Record the limits at each `Stage`: those under `keys`, and any that has a stamp."""
        if torch.jit.is_tracing():
            return
        leading, checksum = group.leading_shape(td), None
        for key, values in zip(limit_keys(group), zip(*stages, strict=True), strict=True):
            history_key, stamp_key = history_keys(key)
            last, before = values[-1], td.get(stamp_key, None)
            if last is None or (key not in keys and before is None):
                continue
            filled = [_unlimited(group, td, last) if value is None else value for value in values]
            td.set(history_key, torch.stack(filled, len(leading)))
            checksum = self._checksum(group, td, last) if checksum is None else checksum
            first = torch.full_like(checksum, self._hook_id)
            if self._hook_id and before is not None:
                first = torch.where(self._follows_a_hook(before, again), before[..., 1], first)
            td.set(stamp_key, torch.stack([checksum, first], -1))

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
