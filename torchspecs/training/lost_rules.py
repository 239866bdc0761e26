"""Finds the masks and rules that a policy was built under, and that another env lacks."""

from collections.abc import Collection

from torchrl.envs import EnvBase

from torchspecs.masking.action_spec import RULE, mask_info
from torchspecs.policies.actor import Actor
from torchspecs.policies.env_specs import native_forms


def lacks_a_rule(actor: Actor, env: EnvBase, needs: Collection[str]) -> bool:
    """Whether `env` has fewer rules that return a mask. What a function does cannot be compared.

    `needs` names the user's code that the policy's run had, such as "rule".
    """
    name = actor.group.name
    if not actor.native.complete:  # The first release did not record its rules.
        has_any = any(RULE in sources for sources in mask_info(env).sources.values())
        return "rule" in needs and not has_any
    return len(native_forms(env)[name].rules) < len(actor.native.rules)


def lacks_the_mask(actor: Actor, env: EnvBase, needs: Collection[str]) -> bool:
    """Whether the simulator's own mask is gone, though it was not set aside or replaced."""
    info = mask_info(env)
    group = actor.group
    place = info.search[0]
    if place is False:
        return False
    if not actor.native.complete:
        had_one = group.mask_key in actor.narrowing.env_keys and not actor.unmasked
        return had_one and not info.sources.get(group.name)
    before = actor.native
    now = native_forms(env)[group.name]
    if before.source is None or len(now.rules) > len(before.rules):
        return False
    if "mask" in needs:
        is_function = isinstance(place, int)  # Specs hold a function as its id.
        return now.source != before.source and not is_function
    return now.source is None


def lost_limit_key(actor: Actor, env: EnvBase) -> str | None:
    """The kind of rule, "Bounds" or "Joint", whose entry the actor reads and `env` lacks."""
    present = env.observation_spec.keys(True, True)
    kinds = {actor.group.bounds_key: "Bounds", actor.group.joint_key: "Joint"}
    for key, kind in kinds.items():
        if key in actor.narrowing.env_keys and key not in present:
            return kind
    return None
