"""Stops an illegal action that a wrapper makes up below `with_mask`, before the simulator gets it.

Nothing tells from outside what a wrapper's own `step` does: it may renumber an action, repeat it
or play an opponent's move. So whatever it sends, other than the action that was chosen and checked,
is held against the mask of the env inside it.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from torchspecs.actions.layouts import Parts
from torchspecs.envs.choices import choices_in, parts_in
from torchspecs.envs.gym.action_wrappers import OWN_MASK, RenumberedReader, converts_actions
from torchspecs.envs.gym.layers import class_names, repeats_actions
from torchspecs.envs.masks.native import NativeMask
from torchspecs.envs.masks.places import ABSENT, Seat, member, wrappers_of
from torchspecs.envs.masks.search import Source
from torchspecs.envs.taps import Listener, is_users_own, listening
from torchspecs.errors import IllegalActionError, MaskShapeError, MaskValueError

_OWN_AGENT_MASK = "Have the wrapper give the mask in its own numbers, with the observation."


class Member(NamedTuple):
    """An agent: its group's mask, its place in that group, and its action space."""

    native: NativeMask | None
    place: int
    parts: Parts


# By name. A single agent is None.
Members = Mapping[Hashable, Member]


class WrapperGuard:
    """Watches the wrappers of a batch of Gymnasium or PettingZoo envs.

    Args:
        simulators: One per env.
        members: The agents.
        repeats_are_safe: Only the first step that a wrapper takes for an action is checked.
    """

    def __init__(
        self, simulators: Sequence[Any], members: Members, *, repeats_are_safe: bool
    ) -> None:
        self._checks = [_checks_of(one, members, repeats_are_safe) for one in simulators]

    @property
    def has_work(self) -> bool:
        return any(self._checks)

    def watching(
        self, chosen: Mapping[int, Mapping[Hashable, Any]]
    ) -> AbstractContextManager[None]:
        """For a step with these actions, by env and agent. A reset has none for its envs."""
        for env, actions in chosen.items():
            for check in self._checks[env]:
                check.chosen = dict(actions)
                check.culprit = None
        return listening(check for env in chosen for check in self._checks[env])


class _Check(Listener):
    """Checks what one wrapper sends.

    Attributes:
        chosen: By agent, the action that `with_mask` has checked and the wrapper has yet to send.
        culprit: The outermost wrapper that has sent anything else in this step.
    """

    def __init__(
        self, wrapper: Any, members: Members, below: "_Check | None", *, repeats_are_safe: bool
    ) -> None:
        super().__init__(wrapper)
        self.chosen: dict[Hashable, Any] = {}
        self.culprit: object = None
        self._members = members
        self._below = below
        self._repeats_are_safe = repeats_are_safe
        self._entries: dict[Hashable, Any] = {}
        self._parts = {agent: _parts_of(wrapper.env, agent) for agent in members}

    def saw(self, observation: Any, info: Any) -> None:
        if None in self._members:
            self._keep(None, observation, info)
        elif isinstance(observation, Mapping) and isinstance(info, Mapping):
            for agent in self._members:
                self._keep(agent, observation.get(agent), info.get(agent))

    def _keep(self, agent: Hashable, observation: Any, info: Any) -> None:
        source = _source_of(self._members, agent)
        if source and source.place.is_entry:
            self._entries[agent] = None
            with suppress(AttributeError):  # Here the observation is no dict.
                # Copied, since the wrapper may translate it in place.
                self._entries[agent] = copy(source.place.read(observation, info, None))

    def before_step(self, inner: Any, action: Any) -> None:
        for agent, move in _moves(inner, action, self._members):
            source = _source_of(self._members, agent)
            chosen = self.chosen.pop(agent, ABSENT)
            if source is None or move is None or (chosen is ABSENT and self._repeats_are_safe):
                continue
            if not self._is_same(agent, move, chosen):
                self.culprit = self.culprit or self.wrapper
            elif not source.reader.renumbering:
                continue
            if self._below:
                self._below.culprit = self.culprit
            if self._forbids(inner, agent, move, source):
                raise self._error(agent, move, source, is_extra=chosen is ABSENT)

    def _is_same(self, agent: Hashable, move: Any, chosen: Any) -> bool:
        if type(move) is int and type(chosen) is int:
            return move == chosen
        parts = self._members[agent].parts
        try:
            return chosen is not ABSENT and choices_in(parts, move) == choices_in(parts, chosen)
        except (TypeError, ValueError, LookupError):
            return False

    def _mask(self, inner: Any, agent: Hashable, source: Source) -> Any:
        """The mask that `inner` gives now; None if it is written further up."""
        place = source.place
        if place.is_entry and agent is not None and hasattr(inner, "agent_selection"):
            self._keep(agent, inner.observe(agent), inner.infos.get(agent))
        if place.is_entry:
            return self._entries.get(agent)
        if member(inner, place.name) is ABSENT:
            return None
        together = () if hasattr(inner, "agent_selection") else list(self._members)
        return place.read(None, None, inner if agent is None else Seat(inner, agent, together))

    def _is_judged_below(self, agent: Hashable, source: Source) -> bool:
        """Whether a wrapper further down, which may renumber too, is nearer to the mask."""
        below = self._below
        return below is not None and below._mask(below.wrapper.env, agent, source) is not None

    def _forbids(self, inner: Any, agent: Hashable, move: Any, source: Source) -> bool:
        parts = self._parts[agent]
        reader = source.reader
        if isinstance(reader, RenumberedReader):
            reader = reader.inner
        elif parts != self._members[agent].parts:
            return False
        mask = self._mask(inner, agent, source)
        if mask is None or self._is_judged_below(agent, source):
            return False
        try:
            allowed = reader.read([mask])[0]
            return not _allows(allowed, parts, choices_in(parts, move))
        except (MaskShapeError, MaskValueError, TypeError, LookupError):
            return False  # The wrapper gives this mask its form, or the env rejects the action.

    def _error(
        self, agent: Hashable, move: Any, source: Source, *, is_extra: bool
    ) -> IllegalActionError:
        name = type(self.culprit or self.wrapper).__name__
        whose = "" if agent is None else f" for {agent!r}"
        if is_extra:
            cause = (
                "It takes steps of its own. Have it read the mask before each, or, if the simulator"
                f" may get such steps, set `wrapper.repeats_are_safe = True` on the {name}."
            )
        else:
            fix = OWN_MASK if agent is None else _OWN_AGENT_MASK
            cause = f"It changes the actions, and the mask does not follow. {fix}"
        return IllegalActionError(
            f"the wrapper {name} was about to send the action {move!r:.60}{whose}, which"
            f" {source.place} forbids below it. {cause}"
        )


def _checks_of(simulator: Any, members: Members, repeats_are_safe: bool) -> list[_Check]:
    checks: list[_Check] = []
    for layer in reversed(list(wrappers_of(simulator))[:-1]):
        if "env" in vars(layer) and _may_send_others(layer):
            below = checks[-1] if checks else None
            checks.append(_Check(layer, members, below, repeats_are_safe=repeats_are_safe))
    return checks


def _may_send_others(layer: object) -> bool:
    # Known repeaters are refused or declared safe. Stable-Baselines3 puts a Monitor on most envs.
    if repeats_actions(layer) or "Monitor" in class_names(layer):
        return False
    methods = (getattr(type(layer), name, None) for name in ("step", "reset"))
    return converts_actions(layer) or any(is_users_own(method) for method in methods if method)


def _source_of(members: Members, agent: Hashable) -> Source | None:
    native, place, _ = members[agent]
    source = native.source_of(place) if native else None
    return None if source is None or source.place.kind == "function" else source


def _parts_of(env: Any, agent: Hashable) -> Parts:
    space = getattr(env, "action_space", None)
    return parts_in(space(agent) if agent is not None and callable(space) else space)


def _moves(inner: Any, action: Any, members: Members) -> Iterator[tuple[Hashable, Any]]:
    """Each agent that a step of `inner` moves, with its action."""
    if None in members:
        yield None, action
    elif hasattr(inner, "agent_selection"):
        yield from [(inner.agent_selection, action)] if inner.agent_selection in members else ()
    elif isinstance(action, Mapping):
        yield from ((agent, move) for agent, move in action.items() if agent in members)


def _allows(allowed: np.ndarray, parts: Parts, choices: list[int]) -> bool:
    if allowed.ndim > 1:
        return bool(allowed[tuple(choices)])
    sizes = [size for part in parts for size in part.branches]
    masks = np.split(allowed, np.cumsum(sizes)[:-1])
    # A branch in which nothing is allowed is idle, or the episode is over.
    return all(mask[choice] or not mask.any() for mask, choice in zip(masks, choices, strict=True))
