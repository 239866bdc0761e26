"""Stops an illegal action that a wrapper makes up below `with_mask`, before the simulator gets it.

Nothing tells from outside what a wrapper's own `step` does: it may renumber an action, repeat it
or play an opponent's move. So whatever it sends, other than the action that was chosen and checked,
is held against the mask of the env inside it. A repeat that no mask there can vouch for is refused.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from torchspecs.actions.layouts import Parts
from torchspecs.envs.choices import choices_in, parts_in
from torchspecs.envs.gym.action_wrappers import OWN_MASK, RenumberedReader, converts_actions
from torchspecs.envs.gym.layers import repeats_actions
from torchspecs.envs.masks.native import NativeMask
from torchspecs.envs.masks.places import ABSENT, Seat, member, wrappers_of
from torchspecs.envs.masks.search import Source
from torchspecs.envs.taps import Listener, is_users_own, listening
from torchspecs.errors import IllegalActionError, MaskShapeError, MaskValueError, SetupError

_OWN_AGENT_MASK = "Have the wrapper give the mask in its own numbers, with the observation."


class Member(NamedTuple):
    """An agent: its group's mask, its place in that group, and its action space."""

    native: NativeMask | None
    place: int
    parts: Parts


# By name. A single agent is None.
Members = Mapping[Hashable, Member]


class Watch(NamedTuple):
    """What limits the actions, and whether the user vouches for a wrapper's extra steps."""

    own_mask: bool
    rule: bool
    repeats_are_safe: bool


class ChosenInt(int):
    """An action whose repeat can be told from another step that happens to have its number."""


class WrapperGuard:
    """Watches the wrappers of a batch of Gymnasium or PettingZoo envs.

    Args:
        simulators: One per env.
        members: The agents.
    """

    def __init__(self, simulators: Sequence[Any], members: Members, watch: Watch) -> None:
        self._checks = [_checks_of(one, members, watch) for one in simulators]

    @property
    def has_work(self) -> bool:
        return any(self._checks)

    def watching(
        self, chosen: Mapping[int, Mapping[Hashable, Any]]
    ) -> AbstractContextManager[None]:
        """For a step with these actions, by env and agent. A reset has none for its envs."""
        for env, actions in chosen.items():
            for check in self._checks[env]:
                check.expect(actions)
        return listening(check for env in chosen for check in self._checks[env])


class _Check(Listener):
    """Checks what one wrapper sends.

    Attributes:
        culprit: The outermost wrapper that has sent anything else in this step.
    """

    def __init__(
        self, wrapper: Any, members: Members, below: "_Check | None", watch: Watch
    ) -> None:
        super().__init__(wrapper)
        self._chosen: dict[Hashable, Any] = {}
        self._last_sent: Any = ABSENT
        self.culprit: object = None
        self._members = members
        self._below = below
        self._watch = watch
        self._entries: dict[Hashable, Any] = {}
        self._parts = {agent: _parts_of(wrapper.env, agent) for agent in members}

    def expect(self, chosen: Mapping[Hashable, Any]) -> None:
        """Begin a step with the actions that `with_mask` has checked, or with none a reset."""
        self._chosen = dict(chosen)
        self._last_sent = ABSENT
        self.culprit = None
        if not chosen:
            self._entries.clear()

    def _source(self, agent: Hashable) -> Source | None:
        """None also for a function, which may know nothing of the envs below the outermost."""
        native, place, _ = self._members[agent]
        source = native.source_of(place) if native and self._watch.own_mask else None
        return None if source is None or source.place.kind == "function" else source

    def saw(self, observation: Any, info: Any) -> None:
        if None in self._members:
            self._keep(None, observation, info)
        elif isinstance(observation, Mapping) and isinstance(info, Mapping):
            for agent in self._members:
                self._keep(agent, observation.get(agent), info.get(agent))

    def _keep(self, agent: Hashable, observation: Any, info: Any) -> None:
        source = self._source(agent)
        if source and source.place.is_entry:
            self._entries[agent] = None
            with suppress(AttributeError):  # Here the observation is no dict.
                # Copied, since the wrapper may translate it in place.
                self._entries[agent] = copy(source.place.read(observation, info, None))

    def before_step(self, inner: Any, action: Any) -> Any:
        if action is self._last_sent and type(action) is not int and None in self._members:
            self._require_mask_for_repeat(inner)
        self._last_sent = action
        for agent, move in _moves(inner, action, self._members):
            self._check(inner, agent, move)
        return int(action) if type(action) is ChosenInt and self._below is None else action

    def _require_mask_for_repeat(self, inner: Any) -> None:
        if self._watch.repeats_are_safe or self.culprit not in (None, self.wrapper):
            return
        source = None if self._watch.rule else self._source(None)
        if source is None or self.mask_of(inner, None, source) is None:
            name = type(self.wrapper).__name__
            raise SetupError(
                f"the wrapper {name} repeats an action below the mask or the rule, in a state that"
                " may forbid it. Leave it out. If an allowed action always stays allowed, say so"
                " before you pass the env or return it from a factory:"
                f" `layer.repeats_are_safe = True`, where `layer` is the {name}."
            )

    def _check(self, inner: Any, agent: Hashable, move: Any) -> None:
        source = self._source(agent)
        chosen = self._chosen.pop(agent, ABSENT)
        if source is None or move is None or (chosen is ABSENT and self._watch.repeats_are_safe):
            return
        if not self._is_same(agent, move, chosen):
            self.culprit = self.culprit or self.wrapper
        elif not source.reader.renumbering:
            return
        if self._below:
            self._below.culprit = self.culprit
        if self._forbids(inner, agent, move, source):
            raise self._error(agent, move, source, is_extra=chosen is ABSENT)

    def _is_same(self, agent: Hashable, move: Any, chosen: Any) -> bool:
        if isinstance(move, int) and isinstance(chosen, int):
            return move == chosen
        parts = self._members[agent].parts
        try:
            return chosen is not ABSENT and choices_in(parts, move) == choices_in(parts, chosen)
        except (TypeError, ValueError, LookupError):
            return False

    def mask_of(self, inner: Any, agent: Hashable, source: Source) -> Any:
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
        return below is not None and below.mask_of(below.wrapper.env, agent, source) is not None

    def _forbids(self, inner: Any, agent: Hashable, move: Any, source: Source) -> bool:
        parts = self._parts[agent]
        reader = source.reader
        if isinstance(reader, RenumberedReader):
            reader = reader.inner
        elif parts != self._members[agent].parts:
            return False
        mask = self.mask_of(inner, agent, source)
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


def _checks_of(simulator: Any, members: Members, watch: Watch) -> list[_Check]:
    checks: list[_Check] = []
    for layer in reversed(list(wrappers_of(simulator))[:-1]):
        if "env" in vars(layer) and _may_send_others(layer):
            below = checks[-1] if checks else None
            checks.append(_Check(layer, members, below, watch))
    return checks


def _may_send_others(layer: object) -> bool:
    # Known repeaters are refused or declared safe. Stable-Baselines3 puts a Monitor on most envs.
    if repeats_actions(layer) or type(layer).__module__ == "stable_baselines3.common.monitor":
        return False
    methods = (getattr(type(layer), name, None) for name in ("step", "reset"))
    return converts_actions(layer) or any(is_users_own(method) for method in methods if method)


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
