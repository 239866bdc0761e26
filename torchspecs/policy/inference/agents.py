"""Works out whose observations `act` and `value` were given, and answers in the same form."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np
from numpy import ndarray
from tensordict import NestedKey

from torchspecs.errors import SetupError, UnknownNameError, unknown_name
from torchspecs.policy.actor import Actor
from torchspecs.policy.inference.entries import Shape
from torchspecs.policy.inference.player import Chooser, LimitsNeededError, player_of
from torchspecs.policy.inference.rows import Given, Rows, joined
from torchspecs.policy.inference.teammates import with_teammates
from torchspecs.spec.batch import as_path
from torchspecs.spec.groups import pick_group

Actors = Mapping[str, Actor]
# Gives the caller's form of some rows, which have these leading axes.
Answer = Callable[[slice, Shape], Any]


def act(
    chooser: Chooser,
    actors: Actors,
    given: Given,
    group: NestedKey | None,
    agent: Any,
    *,
    greedy: bool,
) -> Any:
    """`policy.act`."""
    if getattr(greedy, "ndim", 0) or greedy not in (True, False):
        raise SetupError(f"greedy is {greedy!r:.60}; expected True or False.")

    def read(actor: Actor, own: Given, seat: int | None) -> Rows:
        player = player_of(actor)
        return player.reader.read(own, seat, player.needed, others=player.has_functions)

    def answer(actor: Actor, rows: Rows) -> Answer:
        player = player_of(actor)
        continuous, discrete = player.act(chooser, rows, given, greedy=greedy)
        return lambda some, leading: player.writer.write(
            None if continuous is None else continuous[some], discrete[some], leading
        )

    return _asked(actors, given, group, agent, read, answer)


def chances(actors: Actors, given: Given, agent: Any) -> ndarray:
    """The softmax of one agent's scores over the allowed actions of its one branch, in float64."""
    actor, seat = seat_of(actors, agent)
    player = player_of(actor)
    rows = player.reader.read(given, seat, player.needed, others=player.has_functions)
    scores, mask = player.scores(rows, given)
    scores = np.where(mask, scores.astype(np.float64), -np.inf)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return (weights / weights.sum(1, keepdims=True)).reshape(*rows.leading, -1)


def allowed(actors: Actors, given: Given, agent: Any) -> ndarray:
    """One agent's mask as it was given, as bools."""
    actor, seat = seat_of(actors, agent)
    player = player_of(actor)
    return player.reader.read(given, seat, player.needed, others=False).arrays[actor.group.mask_key]


def value(actors: Actors, given: Given, group: NestedKey | None, agent: Any) -> Any:
    """`policy.value`. A mask is read only for a critic that asks for it."""
    with suppress(LimitsNeededError):
        return _value(actors, given, group, agent, constraints=False)
    return _value(actors, given, group, agent, constraints=True)


def _value(
    actors: Actors, given: Given, group: NestedKey | None, agent: Any, *, constraints: bool
) -> Any:
    def read(actor: Actor, own: Given, seat: int | None) -> Rows:
        player = player_of(actor)
        keys = player.value_keys(actor, constraints=constraints)
        return player.reader.read(own, seat, keys, others=constraints and player.has_functions)

    def answer(actor: Actor, rows: Rows) -> Answer:
        player = player_of(actor)
        seen = with_teammates(actors, actor, given)
        values = player.value(
            actor.critic, rows, seen, player.value_keys(actor, constraints=constraints)
        )
        return lambda some, shape: values[some].reshape(shape) if shape else values[some].item()

    return _asked(actors, given, group, agent, read, answer)


def _asked(
    actors: Actors,
    given: Given,
    group: NestedKey | None,
    agent: Any,
    read: Callable[[Actor, Given, int | None], Rows],
    answer: Callable[[Actor, Rows], Answer],
) -> Any:
    if group is not None:
        name = pick_group({name: actor.group for name, actor in actors.items()}, group).name
        actors = {name: actors[name]}
    if not _is_by_agent(actors, given.observation, agent):
        actor, seat = seat_of(actors, agent)
        rows = read(actor, given, seat)
        return answer(actor, rows)(slice(None), rows.leading)
    if agent is not None:
        raise SetupError(
            "the observations are given by agent, so each gets an answer. Leave out `agent`, or"
            " pass that agent's observation alone."
        )
    members: dict[Actor, dict[Any, Rows]] = {}
    for name in given.observation:
        actor, seat = seat_of(actors, name)
        members.setdefault(actor, {})[name] = read(actor, _share(given, name), seat)
    answers = {}
    for actor, each in members.items():
        rows = joined(list(each.values()), list(each))
        of_rows = answer(actor, rows)
        for place, name in enumerate(each):
            answers[name] = of_rows(slice(place, None, len(each)), rows.batch)
    return {name: answers[name] for name in given.observation}


def _is_by_agent(actors: Actors, observation: Any, agent: Any) -> bool:
    if not isinstance(observation, dict):
        return False
    names = [
        name for actor in actors.values() if actor.group.prefix for name in actor.native.agents
    ]
    if agent is not None:  # One agent's own entries may be named after the agents.
        keys = (key for actor in actors.values() for key in actor.net.in_keys)
        names = [*set(names).difference(*(as_path(key)[1:] for key in keys))]
    return bool(names) and (not observation or any(str(key) in names for key in observation))


def _share(given: Given, agent: Any) -> Given:
    """One agent's arguments. Bounds or a mission that are no dict are for every agent."""
    shares = {}
    for name in ("observation", "mask", "bounds", "mission"):
        whole = getattr(given, name)
        is_mask = name == "mask" and whole is not None and whole is not False
        if isinstance(whole, Mapping) and agent in whole:
            shares[name] = whole[agent]
        elif isinstance(whole, Mapping) or is_mask:
            raise SetupError(
                f"the observations are given by agent, and `{name}` has no entry for {agent!r}."
                f" Pass it as {{agent: {name}}} too."
            )
    return given._replace(**shares)


def seat_of(actors: Actors, agent: Any) -> tuple[Actor, int | None]:
    """An agent's actor and its place in the group, from its name or else its number."""
    for actor in () if agent is None else actors.values():
        if str(agent) in actor.native.agents:
            return actor, actor.native.agents.index(str(agent))
    if agent is not None and (not isinstance(agent, Integral) or isinstance(agent, bool)):
        names = [name for actor in actors.values() for name in actor.native.agents]
        unnamed = f"this policy knows no agent by name, so not {agent!r:.60}."
        problem = unknown_name("agent", agent, names) if names else unnamed
        raise UnknownNameError(f"{problem} Its place in its group, from 0, works too.")
    if len(actors) > 1:
        pick_group({name: actor.group for name, actor in actors.items()}, None)
    (actor,) = actors.values()
    if agent is not None and not 0 <= int(agent) < (count := math.prod(actor.group.agent_shape)):
        raise UnknownNameError(f"agent is {agent}; in {actor.group}, expected 0 to {count - 1}.")
    return actor, None if agent is None else int(agent)
