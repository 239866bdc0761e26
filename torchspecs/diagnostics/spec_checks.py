"""Where an env keeps its masks, and whether their specs follow from its action spec."""

from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Composite, TensorSpec
from torchrl.envs import ActionMask, EnvBase

from torchspecs.diagnostics.report import Findings
from torchspecs.masks.history import history_key
from torchspecs.spec.batch import as_key, as_path
from torchspecs.spec.groups import Group, groups_in, groups_of
from torchspecs.torchrl.envs.wrapped import transforms_in

DERIVE_SPEC = (
    "Remove the hand-written spec. env = ts.with_mask(env, rule) builds it, and"
    " ts.action_mask_spec(env) gives it without batch dimensions, for BenchMARL."
)
_OTHER_NAMES = {"avail_actions", "available_actions", "legal_actions", "valid_actions"}


def masked_groups(env: EnvBase) -> list[Group]:
    """The env's groups, with the mask keys that TorchRL's `ActionMask` or its own envs use."""
    actions = env.full_action_spec
    groups = groups_of(env)
    named = {}
    for transform in transforms_in(env, ActionMask):
        if transform.in_keys[0] in env.action_keys:
            action_key, mask_key = transform.in_keys
            (group,) = groups_in(_only(actions, action_key), env.observation_spec).values()
            group.mask_key = as_key(as_path(mask_key))
            named[action_key] = group
    others = [group for group in groups.values() if not named.keys() & set(group.action_keys)]
    specs = dict(env.observation_spec.items(True, True))
    for group in others:
        bare = specs.get(group.key("mask"))
        if group.mask_key not in specs and getattr(bare, "shape", None) == group.mask_shape(env):
            group.mask_key = group.key("mask")
    return [*others, *named.values()]


def _only(actions: Composite, key: NestedKey) -> Composite:
    kept = actions.clone()
    for other in set(kept.keys(True, True)) - {key}:
        del kept[other]
    return kept


def specified_keys(env: EnvBase) -> set[NestedKey]:
    """The keys of the leaves of the env's observation spec."""
    return set(env.observation_spec.keys(True, True))


def is_mask_name(key: NestedKey) -> bool:
    """Whether an entry's name says that it is an action mask."""
    name = as_path(key)[-1].lower()
    return ("action" in name and "mask" in name) or name in _OTHER_NAMES


def stray_keys(
    env: EnvBase, groups: Sequence[Group], entries: Composite | TensorDictBase
) -> list[NestedKey]:
    """The keys of a spec or tensordict that look like masks, and sit beside no action."""
    known = {group.mask_key for group in groups if group.branches}
    known |= {group.joint_key for group in groups}
    known |= {history_key(group) for group in groups}
    shapes = [group.mask_shape(env) for group in groups if group.branches]

    def stands_in(key: NestedKey) -> bool:
        # A bare "mask" may as well say which agents are alive, so its shape has to tell.
        return "mask" in as_path(key)[-1] and tuple(entries[key].shape) in shapes

    unknown = (key for key in entries.keys(True, True) if key not in known)
    return [key for key in unknown if is_mask_name(key) or stands_in(key)]


def note_stray_key(key: NestedKey, groups: Sequence[Group], found: Findings) -> None:
    """Report a mask that nothing will read."""
    homes = " or ".join(repr(group.mask_key) for group in groups if group.branches)
    cause = f"a mask sits beside its action, at {homes}" if homes else "no action is discrete"
    if as_path(key)[0] == "group" and all(group.name != "group" for group in groups):
        cause += ". The literal 'group' stands where the group's name belongs"
    rule = "rule" if len(groups) == 1 else f"{{{groups[0].name!r}: rule}}"
    found.fault(
        "wrong-key",
        key,
        f"The mask has the key {key!r}, where nothing reads it: {cause}.",
        f"Remove that entry, and write env = ts.with_mask(env, {rule})."
        if homes
        else "Create the env with discrete actions, or limit these with ts.Bounds(fn).",
    )


def check_form(
    env: EnvBase, group: Group, entry: Tensor | TensorSpec, what: str, found: Findings
) -> bool:
    """Report a mask, or its spec, of the wrong dtype or shape. Return whether the shape fits."""
    key = group.mask_key
    shape = tuple(entry.shape)
    expected = group.mask_shape(env)
    if entry.dtype != torch.bool:
        problem = f"{what} {key!r} has dtype {entry.dtype}; expected torch.bool."
        if entry.dtype == torch.int8:
            problem += " TorchRL's Binary is int8 unless it is given dtype=torch.bool."
        found.fault("wrong-dtype", key, problem, DERIVE_SPEC)
    start = f"{what} {key!r} has shape {list(shape)}; expected {list(expected)}."
    if shape[-1:] != expected[-1:]:
        cause = f"Its n is {shape[-1] if shape else 1}, and there are {expected[-1]} actions."
        if shape[-1:] == (2,):
            cause += " Binary's n counts actions, not the two values of a bool."
        found.fault("wrong-size", key, f"{start} {cause}", DERIVE_SPEC)
    if shape[:-1] != expected[:-1]:
        cause = "Its leading axes must be the env's batch axes, then the agent axis."
        if len(shape) > len(expected):
            cause = "It has a batch axis (num_envs) too many: TorchRL adds the env's own."
        found.fault("wrong-axes", key, f"{start} {cause}", DERIVE_SPEC)
    return shape == expected
