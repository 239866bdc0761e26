"""Works out whose observations `act` and `value` were given, and answers in the same form."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import cast

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from torchspecs.distributions.arguments import upcast
from torchspecs.envs.codecs import Shape
from torchspecs.errors import NoLegalActionError, SetupError, UnknownNameError, unknown_name
from torchspecs.policy.actor import Actor
from torchspecs.policy.critic import Critic
from torchspecs.policy.group_net import GroupNet
from torchspecs.policy.inference.entries import find
from torchspecs.policy.inference.observations import Tensors
from torchspecs.policy.inference.replay import Arguments, Replay, Rows, replay_of
from torchspecs.policy.inference.row_wise import (
    CHOICES,
    Forward,
    Outputs,
    Reading,
    basis_of_choice,
    code_in_actor,
    code_in_module,
    in_every_seat,
    needs_the_group,
    reads_outside,
    result_of_forward,
    seats_agree,
    unnamed_agent,
)
from torchspecs.spec.batch import Batch, Key, as_path
from torchspecs.spec.groups import pick_group


@dataclass
class Inference:
    """A policy, as `act` and `value` see it.

    Attributes:
        actors: By group.
        row_wise: Whether the user says that all their code reads each agent's own row alone.
        forward: For a subclass or a policy with module hooks, `forward(actor, state, greedy)` runs
            those around the actor.
    """

    actors: Mapping[str, Actor]
    row_wise: bool
    forward: Forward | None

    def act(self, given: Arguments, group: Key | None, agent: Hashable, *, greedy: bool) -> object:
        """`policy.act`."""
        if getattr(greedy, "ndim", 0) or greedy not in (True, False):
            raise SetupError(f"greedy is {greedy!r:.60}; expected True or False.")
        lone = self.actors.get("")
        if lone is not None and len(self.actors) == 1 and group is None and agent is None:
            return self._act_alone(lone, given, greedy=greedy)
        compute = partial(self._actions, greedy=greedy)
        return self._answer(given, group, agent, _actor_keys, compute, _native_action)

    def value(self, given: Arguments, group: Key | None, agent: Hashable) -> object:
        """`policy.value`."""
        return self._answer(given, group, agent, _critic_keys, self._values, _native_value)

    def chances(self, given: Arguments, agent: Hashable) -> ndarray:
        """The float64 softmax of one agent's scores over the allowed actions of its one branch."""
        return self.chances_of(agent)(given)

    def chances_of(self, agent: Hashable) -> Callable[[Arguments], ndarray]:
        """`chances` for a run of calls in which the policy does not change."""
        actor, seat = seat_of(self.actors, agent)
        replay = replay_of(actor)
        net = actor.net
        mask_key = actor.group.mask_key
        on_rows = None
        if replay.takes_rows:
            keys = [*net.in_keys, mask_key]
            on_rows = replay.on_rows(net, "scores of a row", partial(_scores_of_rows, net), keys)

        def chances(given: Arguments) -> ndarray:
            rows = replay.read(given, seat, replay.actor_keys)
            if on_rows is not None:
                return _softmax(on_rows(rows), rows.tensors[mask_key], rows.leading)
            with torch.no_grad():
                compute = partial(_scores, replay.actor)
                results = self._run_actor(compute, actor, rows, given, greedy=False)
            return _softmax(results["scores"], results["mask"], rows.leading)

        return chances

    def value_of(self, agent: Hashable) -> Callable[[Arguments], float]:
        """`value` of single observations, for such a run of calls."""
        actor, seat = seat_of(self.actors, agent)
        replay = replay_of(actor)
        critic = _trained_critic(actor)
        if not _values_rows(replay, critic):
            return lambda given: cast(float, self.value(given, None, agent))
        scaled = partial(critic.scaled_value, replay.actor)
        on_rows = replay.on_rows(critic, "scaled value", scaled, critic.in_keys)
        divisor = critic.scale.divisor.item()
        keys = _critic_keys(actor)
        return lambda given: on_rows(replay.read(given, seat, keys)).item() * divisor

    def _act_alone(self, actor: Actor, given: Arguments, *, greedy: bool) -> object:
        """`act` in an env of one agent, where nobody has to be told from another."""
        replay = replay_of(actor)
        rows = replay.read(given, 0, replay.actor_keys)
        with torch.set_grad_enabled(False):  # `no_grad` takes twice as long to enter.
            actions = self._actions(actor, rows, given, greedy=greedy)
        return replay.actions.shaped(actions, rows.leading)

    def _answer(
        self,
        given: Arguments,
        group: Key | None,
        agent: Hashable,
        needed: Callable[[Actor], list[Key]],
        compute: Callable[[Actor, Rows, Arguments], Tensors],
        write: Callable[[Actor, Tensors, Shape], object],
    ) -> object:
        """Read what is `needed`, `compute` once per group, and `write` each agent's answer."""
        actors = self.actors
        if group is not None:
            chosen = pick_group({name: actor.group for name, actor in actors.items()}, group)
            actors = {chosen.name: actors[chosen.name]}
        observation = given.observation
        if not (isinstance(observation, dict) and _is_by_agent(actors, observation, agent)):
            actor, seat = seat_of(actors, agent)
            rows = replay_of(actor).read(given, seat, needed(actor))
            with torch.no_grad():
                return write(actor, compute(actor, rows, given), rows.leading)
        if agent is not None:
            raise SetupError(
                "the observations are given by agent, so each gets an answer. Leave out `agent`, or"
                " pass that agent's observation alone."
            )
        members: dict[Actor, dict[Hashable, Rows]] = {}
        for name in observation:
            actor, seat = seat_of(actors, name)
            rows = replay_of(actor).read(_share(given, name), seat, needed(actor))
            members.setdefault(actor, {})[name] = rows
        answers = {}
        for actor, each in members.items():
            rows = _joined(each)
            with torch.no_grad():
                results = compute(actor, rows, given)
            for place, name in enumerate(each):
                own = {key: value[place :: len(each)] for key, value in results.items()}
                answers[name] = write(actor, own, rows.batch)
        return {name: answers[name] for name in observation}

    def _actions(self, actor: Actor, rows: Rows, given: Arguments, *, greedy: bool) -> Tensors:
        if 0 in rows.leading:
            return {key: torch.zeros(0) for key in actor.group.action_keys}
        replay = replay_of(actor)
        # A replayed net may skip the agents that the caller calls inactive, and they need answers.
        may_replay = not rows.batch and actor.group.active_key not in rows.tensors
        recorded = replay.recorded_actor() if may_replay and self.forward is None else None
        if recorded and replay.is_bare and not rows.leading:
            return replay.bare_action(recorded, rows, greedy=greedy)

        def decide(state: Batch) -> Tensors:
            if self.forward is None:
                acted = (recorded or replay.actor).act(state, greedy=greedy)
            else:
                acted = self.forward(replay.actor, state, greedy)
            decision = replay.decision(acted)
            if actor.dependent:
                decision[CHOICES] = actor.group.read_actions(acted).discrete
            return decision

        on_cpu = recorded is not None
        return self._run_actor(
            decide, actor, rows, given, greedy=greedy, advances=True, on_cpu=on_cpu
        )

    def _run_actor(
        self,
        compute: Outputs,
        actor: Actor,
        rows: Rows,
        given: Arguments,
        *,
        greedy: bool,
        advances: bool = False,
        on_cpu: bool = False,
    ) -> Tensors:
        replay = replay_of(actor)
        any_seat = False
        if _is_partial(replay, rows):
            code = code_in_actor(actor)
            outputs = partial(basis_of_choice, replay.actor)
            if self.forward is not None:
                code.append("the policy's own `forward` or module hook")
                is_greedy = greedy or rows.seats is None  # Draws would differ from seat to seat.
                outputs = partial(result_of_forward, replay.actor, self.forward, is_greedy)
            compute, any_seat = self._for_part(
                compute, outputs, code, actor.net.in_keys, actor, rows
            )
        is_built_in = actor.net.is_built_in and not replay.has_functions and self.forward is None
        return replay.run(
            compute,
            rows,
            given,
            replay.actor_keys,
            any_seat=any_seat,
            is_built_in=is_built_in,
            advances=advances,
            on_cpu=on_cpu,
        )

    def _values(self, actor: Actor, rows: Rows, given: Arguments) -> Tensors:
        value_key = actor.group.key("value")
        if 0 in rows.leading:
            return {value_key: torch.zeros(0)}
        replay = replay_of(actor)
        critic = _trained_critic(actor)
        if _values_rows(replay, critic):
            on_rows = replay.on_rows(critic, "value", partial(critic, replay.actor), critic.in_keys)
            return {value_key: on_rows(rows)}
        teammates = self._teammates(actor, given)

        def values(state: Batch) -> Tensors:
            return {value_key: critic(replay.actor, state)}

        compute: Outputs = values
        any_seat = False
        if _is_partial(replay, rows):
            if critic.is_central:
                reason = f"the critic reads the other agents of {actor.group} too."
                raise needs_the_group(reason, actor.group)
            code = list(code_in_module(critic, "critic"))
            if critic.runs_actor:
                code += code_in_actor(actor)
            compute, any_seat = self._for_part(values, values, code, critic.in_keys, actor, rows)
        return replay.run(
            compute,
            rows,
            given,
            _critic_keys(actor),
            teammates=teammates,
            any_seat=any_seat,
            is_built_in=False,
        )

    def _for_part(
        self,
        compute: Outputs,
        outputs: Outputs,
        code: list[str],
        in_keys: list[Key],
        actor: Actor,
        rows: Rows,
    ) -> tuple[Outputs, bool]:
        """`compute`, which raises unless `rows` are enough for the `outputs` that it rests on.

        `code` names what is not known to be row-wise. That runs a second time, to be followed,
        since the checks of the first run read every agent's values. The bool is whether the rows'
        places make no difference.
        """
        group = actor.group
        if actor.net.per_agent and rows.seats is None:
            raise unnamed_agent(f"each agent of {group} has weights of its own")
        is_outside = reads_outside(group, in_keys)
        if is_outside and rows.seats is None:
            code = code or ["a net that reads entries outside the group"]
        if not code or (self.row_wise and rows.seats is not None):
            return compute, not (code or is_outside or actor.net.per_agent)

        def check(state: Batch, random_state: Tensor) -> None:
            unknown = list(state)
            if rows.seats is None:
                state = in_every_seat(group, state)
            elif actor.native.takes_turns and state[group.active_key].any(-1).all():
                unknown.remove(group.active_key)  # While one moves, the others are sure to wait.
            with torch.random.fork_rng(devices=[] if state.device.type == "cpu" else None):
                torch.set_rng_state(random_state)
                reading = Reading(group, outputs, state, rows.seats, unknown)
            if reading.reads_others and not self.row_wise:
                raise needs_the_group(reading.explain(code), group)
            if not (rows.seats or seats_agree(group, reading.results, len(state.batch_size))):
                raise unnamed_agent(f"{' or '.join(code)} treats each agent of {group} differently")

        def checked(state: Batch) -> Tensors:
            before = state.map(torch.clone, state.batch_size)
            random_state = torch.get_rng_state()
            try:
                results = compute(state)
            except NoLegalActionError:  # The copies in the empty seats may be the cause.
                check(before, random_state)
                raise
            if CHOICES in results:
                before[group.key(CHOICES)] = results[CHOICES]
            check(before, random_state)
            return results

        return checked, False

    def _teammates(self, actor: Actor, given: Arguments) -> Tensors:
        """What a central critic reads of agents in other groups, each of which has one agent."""
        found: Tensors = {}
        for name, other in self.actors.items() if actor.native.team is not None else ():
            keys = [key for key in _trained_critic(actor).in_keys if as_path(key)[0] == name]
            if other is actor or not keys or find(given.state, [name]) is not None:
                continue
            observation = find(given.observation, [name])  # The group is named after its agent.
            if observation is None:
                raise SetupError(
                    f"the critic of {actor.group} also reads what {name!r} observes. Pass the whole"
                    " team's observations by agent, as in value({agent: observation, ...})."
                )
            mission = given.mission
            if isinstance(mission, Mapping):
                mission = mission.get(name)
            reader = replay_of(other).observations
            tensors, leading = reader.read(observation, mission, keys, others=False)
            for key, value in tensors.items():
                found[key] = value.reshape(*leading, 1, *value.shape[1:])
        return found


def seat_of(actors: Mapping[str, Actor], agent: Hashable) -> tuple[Actor, int | None]:
    """An agent's actor and its place in the group, from its name or else its number."""
    if agent is not None:
        for actor in actors.values():
            names = actor.native.agents
            if str(agent) in names:
                return actor, names.index(str(agent))
        if not isinstance(agent, Integral) or isinstance(agent, bool):
            known = [name for actor in actors.values() for name in actor.native.agents]
            problem = f"this policy knows no agent by name, so not {agent!r:.60}."
            if known:
                problem = unknown_name("agent", agent, known)
            raise UnknownNameError(f"{problem} Its place in its group, from 0, works too.")
    if len(actors) > 1:  # This raises, and says how to name a group.
        pick_group({name: actor.group for name, actor in actors.items()}, None)
    (actor,) = actors.values()
    if agent is None:
        return actor, None
    count = math.prod(actor.group.agent_shape)
    if not 0 <= int(agent) < count:
        raise UnknownNameError(f"agent is {agent}; in {actor.group}, expected 0 to {count - 1}.")
    return actor, int(agent)


def _is_partial(replay: Replay, rows: Rows) -> bool:
    return len(set(rows.seats or (0,))) < replay.agents


def _is_by_agent(actors: Mapping[str, Actor], observation: dict, agent: Hashable) -> bool:
    names: set[str] = set()
    for actor in actors.values():
        if actor.group.prefix:
            names.update(actor.native.agents)
    if agent is not None:  # One agent's own entries may be named after the agents.
        for actor in actors.values():
            names.difference_update(*(as_path(key)[1:] for key in actor.net.in_keys))
    return bool(names) and (not observation or not names.isdisjoint(map(str, observation)))


def _share(given: Arguments, agent: Hashable) -> Arguments:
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


def _joined(each: Mapping[Hashable, Rows]) -> Rows:
    """The rows of several agents, which were read one by one, along a last axis."""
    first_name, first = next(iter(each.items()))
    seats: tuple[int, ...] = ()
    for name, rows in each.items():
        if rows.leading != first.leading or rows.tensors.keys() != first.tensors.keys():
            raise SetupError(
                f"the agents {first_name!r} and {name!r} differ in their batch axes, their entries"
                " or the form of their masks. Give each the same ones, or call once for each."
            )
        seats += rows.seats or ()
    tensors = {
        key: torch.stack([rows.tensors[key] for rows in each.values()], 1).flatten(0, 1)
        for key in first.tensors
    }
    return Rows(tensors, (*first.leading, len(each)), first.leading, seats)


def _actor_keys(actor: Actor) -> list[Key]:
    return replay_of(actor).actor_keys


def _critic_keys(actor: Actor) -> list[Key]:
    critic = _trained_critic(actor)
    own = replay_of(actor).observations.own
    keys = list(critic.in_keys)
    if own.keys().isdisjoint(keys):  # Only an observation says how many rows there are.
        keys += [key for key in actor.net.in_keys if key in own]
    if critic.runs_actor:
        keys.append(actor.group.mask_key)
    return keys


def _trained_critic(actor: Actor) -> Critic:
    if actor.critic is None:
        raise SetupError(
            "this policy has no critic. `value` needs a policy from ts.train or ts.load; if the"
            " run had a critic of your own, pass it again: ts.load(run, critic=...)."
        )
    if actor.critic.is_stale:
        raise SetupError(
            "other weights were loaded into this policy, and a state dict holds no critic. For"
            " `value`, open them with ts.load(run) or ts.load(run, best=True), or keep a"
            " copy.deepcopy of the whole policy."
        )
    return actor.critic


def _scores(actor: Actor, state: Batch) -> Tensors:
    """The net's output, and the mask that the first branch is chosen under."""
    scores, constraints = actor.next_scores(state)
    masks = actor.branch_masks(state, constraints)
    mask = constraints.mask if masks is None else masks(())
    assert mask is not None
    return {"scores": scores, "mask": mask}


def _scores_of_rows(net: GroupNet, rows: Batch) -> Tensor:
    return cast(Tensor, net.unchecked(rows, rows[net.group.mask_key]))


def _values_rows(replay: Replay, critic: Critic) -> bool:
    """Whether an agent's row is all the state that the critic needs."""
    return critic.scores_rows and replay.is_plain(critic.in_keys)


def _softmax(scores: Tensor, mask: Tensor, leading: Shape) -> ndarray:
    """In float64, over the allowed ones of `[rows, actions]` scores."""
    weights = upcast(scores).numpy(force=True).astype(np.float64)
    np.putmask(weights, ~mask.numpy(force=True), -np.inf)
    weights -= np.maximum.reduce(weights, 1, keepdims=True)
    np.exp(weights, weights)
    weights /= np.add.reduce(weights, 1, keepdims=True)
    return weights.reshape(*leading, -1)


def _native_action(actor: Actor, actions: Tensors, leading: Shape) -> object:
    return replay_of(actor).actions.shaped(actions, leading)


def _native_value(actor: Actor, results: Tensors, leading: Shape) -> float | ndarray:
    (values,) = results.values()
    return values.numpy(force=True).reshape(leading) if leading else values.item()
