"""What a net writes beside its scores. Constraints are obeyed, and what would be lost refused."""

from collections.abc import Collection, Iterable, Mapping

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchspecs._compat.torch import is_eager
from torchspecs.errors import MaskValueError, SetupError
from torchspecs.masks.constraints import (
    CONSTRAINT_NAMES,
    Constraints,
    all_allowed,
    narrow_joint,
    spec_bounds,
)
from torchspecs.masks.discovery.names import may_name_a_mask
from torchspecs.masks.values import Axes, as_bool, as_tensor, fit_shape, read_mask, require_names
from torchspecs.spec.batch import Batch, Key, as_path
from torchspecs.spec.groups import Group


def usable_limit_keys(group: Group) -> list[Key]:
    """The constraints that apply to the group's kind of action."""
    keys = [group.mask_key, group.joint_key] if group.branches else []
    return [*keys, group.bounds_key] if group.spec.continuous_size else keys


def reserved_keys(groups: Iterable[Group], served: Iterable[Group]) -> list[Key]:
    """The entries that a policy overwrites or ignores, if the net of `served` writes them."""
    names = ["action", *sorted(CONSTRAINT_NAMES)]
    keys: list[Key] = list(names)
    for group in groups:
        keys += [*map(group.key, names), *group.action_keys]
    usable = {key for group in served for key in usable_limit_keys(group)}
    return [key for key in dict.fromkeys(keys) if key not in usable]


def check_out_keys(
    net: nn.Module, group: Group, served: Iterable[Group], reserved: Collection[Key]
) -> None:
    """Raise for an out key that is, or looks like, an action or a constraint that nothing reads."""
    usable = {key for each in served for key in usable_limit_keys(each)}
    out_keys = getattr(net, "out_keys", ())
    read = {key for part in net.modules() for key in getattr(part, "in_keys", ())}
    for key in out_keys:
        name = as_path(key)[-1]
        if key in reserved or (name in CONSTRAINT_NAMES and key not in usable):
            raise dropped_entry(key, group)
        lacks_mask = group.branches and usable.isdisjoint(out_keys)
        if lacks_mask and key not in read and may_name_a_mask(name):
            raise SetupError(
                f"the net writes {key!r}, which sounds like a mask, and nothing reads it. To have"
                f" it obeyed, name it {group.mask_key!r} in out_keys, with True for allowed. If it"
                " is something else, give it another name."
            )


def dropped_entry(key: Key, group: Group) -> SetupError:
    """The error for a reserved entry that the net of `group` writes."""
    name = as_path(key)[-1]
    if name not in CONSTRAINT_NAMES:
        return SetupError(
            f"the net writes the action {key!r}, which the policy would overwrite with its own"
            " choice. Pass a net that gives scores alone: of one of TorchRL's actors, the module"
            f" inside. To force a choice, write a mask that allows only it to {group.mask_key!r}."
        )
    usable = usable_limit_keys(group)
    if group.key(name) in usable:
        return SetupError(
            f"the net of {group} writes {key!r}, where the policy would not read it. Write"
            f" {group.key(name)!r}, beside that group's action, and name it so in out_keys."
        )
    return SetupError(
        f"the net writes {key!r}, which does not apply to the action of {group}. Write"
        f" {' or '.join(map(repr, usable))}, or give that entry another name."
    )


def entries(td: TensorDictBase, keys: Iterable[Key]) -> dict[Key, object]:
    """What `first_rewritten` compares with. A missing entry is None."""
    return {key: td.get(key, None) for key in keys}


def first_rewritten(before: Mapping[Key, object], td: TensorDictBase) -> Key | None:
    """The first of these entries that `td` has gained, or holds with other values."""
    for key, old in before.items():
        new = td.get(key, None)
        if new is None or new is old:
            continue
        if old is None:
            return key
        if not (isinstance(old, Tensor) and isinstance(new, Tensor) and is_eager()):
            continue
        # Values on an accelerator are left alone, since reading them makes the host wait.
        if new.is_cpu and not torch.equal(old, new):
            return key
    return None


def offered_constraints(
    group: Group, state: Batch, constraints: Constraints, declared: Collection[Key]
) -> Constraints:
    """What a net finds: `constraints`, and open ones in place of those that only it writes."""
    mask, joint, bounds = constraints
    if mask is None and group.branches:
        mask = all_allowed(group, state)
    if joint is None and mask is not None and group.joint_key in declared:
        joint = mask.new_ones(*group.leading_shape(state), *group.branches)
    if bounds is None and group.bounds_key in declared:
        bounds = spec_bounds(group, state)
    return Constraints(mask, joint, bounds)


def narrowed_by_net(group: Group, td: TensorDictBase, offered: Constraints) -> Constraints:
    """`offered`, narrowed by the constraints that a net has left in `td`. A row may be empty."""
    mask, joint, bounds = offered
    for key, limit in zip(group.limit_keys, offered, strict=True):
        if limit is None and td.get(key, None) is not None:
            raise SetupError(
                f"the net writes {key!r}, and its out_keys leave that out, so the policy is not"
                f" set up for it. Add {key!r} to the net's out_keys."
            )
    axes = {"envs": tuple(td.batch_size), "agents": group.agent_shape}
    if mask is not None:
        subject = f"the net wrote {group.mask_key!r} with"
        value = td.get(group.mask_key, mask)
        own = read_mask(value, group.parts, axes, subject)
        if group.needs_names and is_eager() and not own.equal(mask):
            require_names(value, own, group.parts, subject)
        mask = mask & own
    if mask is not None and joint is not None:
        subject = f"the net wrote {group.joint_key!r} with"
        written = as_bool(td.get(group.joint_key, joint), subject)
        advice = "A joint mask has one axis per branch."
        joint = joint & fit_shape(written, axes, group.branches, subject, advice)
        mask, joint = narrow_joint(mask, joint, group.branches)
    if bounds is not None:
        bounds = _narrowed_bounds(group, td, axes, bounds)
    return Constraints(mask, joint, bounds)


def _narrowed_bounds(group: Group, td: TensorDictBase, axes: Axes, bounds: Tensor) -> Tensor:
    subject = f"the net wrote {group.bounds_key!r} with"
    written = as_tensor(td.get(group.bounds_key, bounds), subject).detach().to(bounds)
    advice = "Bounds have a pair per continuous dimension: torch.stack([low, high], -1)."
    written = fit_shape(written, axes, (group.spec.continuous_size, 2), subject, advice)
    if is_eager() and written.is_cpu and written.isnan().any():
        raise MaskValueError(f"{subject} a bound that is NaN. Use inf for an open end.")
    low = torch.maximum(bounds[..., 0], written[..., 0])
    high = torch.minimum(bounds[..., 1], written[..., 1])
    return torch.stack([low, high], dim=-1)


def standardised_constraints() -> SetupError:
    """The error for a net that would compute constraints from standardised observations."""
    return SetupError(
        "the net writes the mask or the bounds, so it counts as a hook, and hooks see raw"
        " observations. Leave `normalize` out, or compute them in `mask_hook`."
    )
