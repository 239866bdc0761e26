"""Finds the masks and rules that a policy was built under, and that another env lacks."""

from collections.abc import Collection

from torchrl.envs import EnvBase

from torchspecs.policy.actor import Actor
from torchspecs.spec.native_form import NativeForm
from torchspecs.torchrl.masking.action_spec import RULE, mask_info
from torchspecs.torchrl.spec import tensor_spec_of


def missing_masks(
    before: NativeForm, now: NativeForm, env: EnvBase, needs: Collection[str]
) -> list[str]:
    """In words, the mask and the rules that a group had `before`, and lacks `now` in `env`.

    What a function does cannot be compared, so another rule is taken as the caller's word on what
    is legal. `needs` names the user's code that the run had, such as "rule" or "mask".
    """
    mask = [str(before.source)] if _has_lost_the_mask(before, now, env, needs) else []
    return mask + [f"the rule {name!r}" for name in _missing_rules(before, now)]


def _missing_rules(before: NativeForm, now: NativeForm) -> list[str]:
    # A mask that the simulator has gained since may be the rule, moved there.
    gained = now.source is not None and before.source is None and not before.set_aside
    if len(now.rules) + gained >= len(before.rules):
        return []
    return [name for name in before.rules if name not in now.rules] or [before.rules[-1]]


def _has_lost_the_mask(
    before: NativeForm, now: NativeForm, env: EnvBase, needs: Collection[str]
) -> bool:
    place = mask_info(env).search[0]
    if place is False or before.source is None or len(now.rules) > len(before.rules):
        return False
    if "mask" in needs:
        is_function = isinstance(place, int)  # Specs hold a function as its id.
        return now.source != before.source and not is_function
    return now.source is None


def has_fewer_rules(actor: Actor, env: EnvBase) -> bool:
    """Whether fewer rules that return a mask are on `env` than on the actor's own."""
    return len(tensor_spec_of(env).native[actor.group.name].rules) < len(actor.native.rules)


def lacks_a_rule(actor: Actor, env: EnvBase, needs: Collection[str]) -> bool:
    """Whether one of the actor's rules is gone, with nothing in its place."""
    if not actor.native.complete:  # The first release did not record its rules.
        has_any = any(RULE in sources for sources in mask_info(env).sources.values())
        return "rule" in needs and not has_any
    return bool(_missing_rules(actor.native, tensor_spec_of(env).native[actor.group.name]))


def lacks_the_mask(actor: Actor, env: EnvBase, needs: Collection[str]) -> bool:
    """Whether the simulator's own mask is gone, though it was not set aside or replaced."""
    group = actor.group
    if actor.native.complete:
        return _has_lost_the_mask(actor.native, tensor_spec_of(env).native[group.name], env, needs)
    info = mask_info(env)
    had_one = group.mask_key in actor.narrowing.env_keys and not actor.unmasked
    return had_one and info.search[0] is not False and not info.sources.get(group.name)


def lost_limit_key(actor: Actor, env: EnvBase) -> str | None:
    """The kind of rule, "Bounds" or "Joint", whose entry the actor reads and `env` lacks."""
    present = env.observation_spec.keys(True, True)
    kinds = {actor.group.bounds_key: "Bounds", actor.group.joint_key: "Joint"}
    for key, kind in kinds.items():
        if key in actor.narrowing.env_keys and key not in present:
            return kind
    return None
