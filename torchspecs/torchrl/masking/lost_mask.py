"""Finds the transform that keeps a mask from the policy."""

from collections.abc import Iterable

from torchrl.envs import EnvBase

from torchspecs.spec.groups import Group
from torchspecs.torchrl.envs.wrapped import each_transform, innermost
from torchspecs.torchrl.masking.action_spec import MaskedActionSpec


def transform_that_loses(env: EnvBase, group: Group) -> str | None:
    """The name of the transform that takes a group's mask out of `env`, if one does."""
    base = innermost(env)
    had_one = isinstance(env.full_action_spec, MaskedActionSpec) or _has_mask(base, group)
    if not had_one or _has_mask(env, group):  # Asked first, since `parent` is costly.
        return None
    culprits = (one for one in each_transform(env) if _has_mask(one.parent, group))
    return next((type(one).__name__ for one in culprits), None)


def lost_mask(envs: Iterable[EnvBase], group: Group) -> str | None:
    """The cause and the fix, if a transform in one of `envs` removes or renames a group's mask."""
    for env in envs:
        # A group that is renamed as a whole takes its mask along.
        has_group = group.action_keys[0] in env.action_keys
        name = transform_that_loses(env, group) if has_group else None
        if name:
            return (
                f"{name} removes or renames the mask {group.mask_key!r}, so the policy does not"
                " get it. Keep that entry under its name, or choose observations with"
                " ts.select_observations, which keeps the mask."
            )
    return None


def _has_mask(env: EnvBase | None, group: Group) -> bool:
    return env is not None and group.mask_key in env.observation_spec.keys(True, True)
