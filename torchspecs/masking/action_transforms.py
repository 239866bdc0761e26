"""Finds a user's TorchRL transform that gives the env other actions than were chosen."""

import torch
from torchrl.envs import EnvBase, Transform

from torchspecs.actions.groups import Group, as_path
from torchspecs.actions.spec import Actions
from torchspecs.envs.wrapped import each_transform

_MOST_CHOICES_TRIED = 256


def renumbering_transform(env: EnvBase, group: Group) -> Transform | None:
    """The outermost such transform, other than TorchRL's own casts and renames."""
    for transform in each_transform(env):
        is_torchrls = type(transform).__module__.startswith("torchrl.")
        rewrites = {*(transform.in_keys_inv or ())} & {*group.action_keys}
        if rewrites and not is_torchrls and not _keeps_choices(transform, env, group):
            return transform
    return None


def passes_mask_unchanged(transform: Transform, group: Group) -> bool:
    """Whether the env below a transform has the group's mask, which the transform leaves alone."""
    below = transform.parent
    if below is None or group.mask_key not in below.observation_spec.keys(True):
        return False
    if as_path(group.mask_key) in map(as_path, transform.out_keys or ()):
        return False
    kind = type(transform)
    return kind._call is Transform._call and kind._step is Transform._step


def _keeps_choices(transform: Transform, env: EnvBase, group: Group) -> bool:
    td = env.fake_tensordict()
    continuous, discrete = group.read_actions(td)
    last = discrete.new_tensor(group.branches) - 1
    for choice in range(min(max(group.branches), _MOST_CHOICES_TRIED)):
        chosen = last.clamp(max=choice).expand_as(discrete)
        group.write_actions(td, Actions(continuous, chosen))
        try:
            given = group.read_actions(transform.inv(td.clone())).discrete
        except Exception:  # Its result is no action of this group.
            return False
        if not torch.equal(given, chosen):
            return False
    return True
