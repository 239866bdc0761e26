"""Shows a central critic the observations of teammates that are in other groups."""

from collections.abc import Mapping
from typing import Any

from torchspecs.errors import SetupError
from torchspecs.policy.actor import Actor
from torchspecs.policy.inference.entries import find
from torchspecs.policy.inference.player import player_of
from torchspecs.policy.inference.rows import Given
from torchspecs.spec.batch import as_path


def with_teammates(actors: Mapping[str, Actor], actor: Actor, given: Given) -> Given:
    """`given`, with what `actor`'s critic reads of its teammates moved into `state`."""
    if actor.native.team is None or actor.critic is None:
        return given
    entries: dict[str, Any] = {}
    for name, other in actors.items():
        keys = [key for key in actor.critic.in_keys if as_path(key)[0] == name]
        if other is actor or not keys or find(given.state, [name]) is not None:
            continue
        observation = find(given.observation, [name])  # Such a group is named after its one agent.
        if observation is None:
            raise SetupError(
                f"the critic of {actor.group} also reads what {name!r} observes. Pass the whole"
                " team's observations by agent, as in value({agent: observation, ...})."
            )
        mission = given.mission.get(name) if isinstance(given.mission, Mapping) else given.mission
        reader = player_of(other).reader.observations
        arrays, leading = reader.read(observation, mission, keys, others=False)
        for key, array in arrays.items():
            *parents, last = as_path(key)
            holder = entries
            for parent in parents:
                holder = holder.setdefault(parent, {})
            holder[last] = array.reshape(*leading, 1, *array.shape[1:])
    if not entries:
        return given
    state = given.state if isinstance(given.state, Mapping) else {"state": given.state}
    return given._replace(state={**state, **entries})
