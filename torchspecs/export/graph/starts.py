"""Discrete values that a simulator does not count from 0, though every env's specs do."""

from torchrl.data import MultiOneHot, OneHot

from torchspecs.networks.inputs import category_sizes
from torchspecs.observations.selection import raw_key
from torchspecs.policy.actor import Actor
from torchspecs.spec.batch import Key

# One number, or one for each entry of a `MultiDiscrete`.
Start = int | list["Start"]


def observation_starts(actor: Actor) -> dict[Key, Start]:
    """The simulator's value for category 0, by the key of each observation where that is not 0."""
    spec = actor.spec
    starts = {}
    for group in spec.groups.values():
        own = spec.observation_keys(group.prefix)
        for path, start in spec.form(group).starts.items():
            keys = [group.key(*path)]
            if keys[0] not in own and path == ("observation",):  # A selection has named it.
                keys += spec.selection.vectors
            for key in own:
                if key not in (*keys, *map(raw_key, keys)):
                    continue
                leaf = spec.observation(key, group)
                if category_sizes(leaf) and not isinstance(leaf, OneHot | MultiOneHot):
                    starts[key] = start
    return starts


def action_starts(actor: Actor) -> list[int]:
    """The simulator's value for choice 0 of each branch; empty if all of them are 0."""
    starts: list[int] = []
    for part in actor.native.parts:
        starts += part.start or [0] * len(part.branches)
    return starts if any(starts) else []
