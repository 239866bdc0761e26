"""Old import paths."""  # TRANSITION

from torchspecs.torchrl.policies.base import (
    PolicyBase as PolicyBase,
    actor_of as actor_of,
    actors_by_group as actors_by_group,
    actors_of as actors_of,
    hooked_groups as hooked_groups,
    is_greedy as is_greedy,
    mask_source as mask_source,
    with_actor as with_actor,
)
