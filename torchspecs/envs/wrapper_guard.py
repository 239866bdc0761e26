"""Stops an illegal action that a wrapper makes up below `with_mask`, before the simulator gets it.

Nothing tells from outside what a wrapper's own `step` does: it may renumber an action, repeat it
or play an opponent's move. So whatever it sends, other than the action that was chosen and checked,
is held against the mask of the env inside it. A repeat that no mask there can vouch for is refused.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import copy
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from torchspecs._compat.relay import Relay
from torchspecs.envs.choices import choices_in, parts_in
from torchspecs.envs.taps import Listener, is_users_own, listening
from torchspecs.errors import IllegalActionError, MaskShapeError, MaskValueError, SetupError
from torchspecs.masks.discovery.native import NativeMask
from torchspecs.masks.discovery.places import ABSENT, Place, Seat, member, wrappers_of
from torchspecs.masks.discovery.search import Source
from torchspecs.masks.layouts import Parts
from torchspecs.simulators.gym.action_wrappers import OWN_MASK, RenumberedReader, converts_actions
from torchspecs.simulators.gym.layers import repeats_actions

_OWN_AGENT_MASK = "Have the wrapper give the mask in its own numbers, with the observation."


class Member(NamedTuple):
    """An agent: its group's mask, its place in that group, and its action space."""

    native: NativeMask | None
    place: int
    parts: Parts


# By name. A single agent is None.
Members = Mapping[Hashable, Member]


class GuardSettings(NamedTuple):
    """What limits the actions, and whether the user vouches for a wrapper's extra steps."""

    own_mask: bool
    rule: bool
    repeats_are_safe: bool


class _ChosenInt(int):
    """An action whose repeat can be told from another step that happens to have its number."""


class WrapperGuard:
    """Watches the wrappers of a batch of Gymnasium or PettingZoo envs.

    Args:
        simulators: One per env.
        members: The agents.
    """

    def __init__(
        self, simulators: Sequence[object], members: Members, settings: GuardSettings
    ) -> None:
        self._checks = [_checks_of(one, members, settings) if members else [] for one in simulators]

    @property
    def has_work(self) -> bool:
        return any(self._checks)

    def watching(
        self, chosen: Mapping[int, Mapping[Hashable, object]]
    ) -> AbstractContextManager[None]:
        """For a step with these actions, by env and agent. A reset has none for its envs."""
        checks = []
        for env, actions in chosen.items():
            for check in self._checks[env]:
                check.expect(actions)
                checks.append(check)
        return listening(checks)

    def guarded(self, simulators: Sequence[object]) -> list[Any]:
        """What to reset and step in place of the simulators."""
        return [
            _Guarded(simulator, checks) if checks else simulator
            for simulator, checks in zip(simulators, self._checks, strict=True)
        ]


class _Guarded(Relay):
    """An env whose wrappers are watched during each reset and step."""

    __slots__ = ("wrapper_checks",)

    def __init__(self, env: object, checks: "list[_Check]") -> None:
        super().__init__(env)
        object.__setattr__(self, "wrapper_checks", checks)

    def reset(self, *args: object, **options: object) -> object:
        for check in self.wrapper_checks:
            check.expect({})
        with listening(self.wrapper_checks):
            return self.relayed_env.reset(*args, **options)

    def step(self, action: object) -> object:
        checks = self.wrapper_checks
        members = checks[0].members
        if type(action) is int and None in members:
            action = _ChosenInt(action)
        chosen = _moves(self.relayed_env, action, members)
        try:  # As `listening`, with fewer calls.
            for check in checks:
                check.expect(chosen)
                check.start()
            return self.relayed_env.step(action)
        finally:
            for check in checks:
                check.stop()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return _Guarded, (self.relayed_env, self.wrapper_checks)


class _Check(Listener):
    """Checks what one wrapper sends.

    Attributes:
        culprit: The outermost wrapper that has sent anything else in this step.
    """

    def __init__(
        self, wrapper: Any, members: Members, below: "_Check | None", settings: GuardSettings
    ) -> None:
        super().__init__(wrapper)
        self.culprit: object = None
        self.members = members
        self._below = below
        self._settings = settings
        self._parts = {agent: _parts_of(wrapper.env, agent) for agent in members}
        self._entries: dict[Hashable, object] = {}
        self._chosen: dict[Hashable, object] = {}
        self._is_step = False
        # What the wrapper was given and has sent in this call, and last passed on in any.
        self._given: object = ABSENT
        self._sent: dict[Hashable, object] = {}
        self._passed: object = ABSENT
        # A lone agent's source is settled, so its usual step can take a short cut.
        source = self._source(None) if None in members else None
        self._lone_entry = source.place if source and source.place.is_entry else None
        self._trusts_chosen = None in members and not (source and source.reader.renumbering)

    def expect(self, chosen: Mapping[Hashable, object]) -> None:
        """Begin a step with the actions that `with_mask` has checked, or with none a reset."""
        self._chosen = dict(chosen)
        self._is_step = bool(chosen)
        self.culprit = None
        self._given = chosen.get(None, ABSENT)
        self._sent = {}

    def begin_call(self, action: object) -> None:
        """The wrapper is about to get this action."""
        self._given = action
        self._sent = {}

    def _source(self, agent: Hashable) -> Source | None:
        """None also for a function, which may know nothing of the envs below the outermost."""
        native, place, _ = self.members[agent]
        source = native.source_of(place) if native and self._settings.own_mask else None
        return None if source is None or source.place.kind == "function" else source

    def saw(self, observation: object, info: object) -> None:
        if self._lone_entry:
            self._entries[None] = _copy_of(self._lone_entry, observation, info)
        elif (
            None not in self.members
            and isinstance(observation, Mapping)
            and isinstance(info, Mapping)
        ):
            for agent in self.members:
                self._keep(agent, observation.get(agent), info.get(agent))

    def _keep(self, agent: Hashable, observation: object, info: object) -> None:
        source = self._source(agent)
        if source and source.place.is_entry:
            self._entries[agent] = _copy_of(source.place, observation, info)

    def before_step(self, inner: object, action: object) -> object:
        if self._trusts_chosen and self._chosen and action is self._chosen[None]:
            self._sent = self._chosen
            self._chosen = {}
        else:
            self._check_moves(inner, action)
        if action is self._given and type(action) is not int:
            self._passed = action
        if self._below is None:
            return int(action) if type(action) is _ChosenInt else action
        if type(action) is int and None in self.members:
            action = _ChosenInt(action)
        self._below.begin_call(action)
        return action

    def _check_moves(self, inner: object, action: object) -> None:
        for agent, move in _moves(inner, action, self.members).items():
            if move is None:  # An agent that is out passes.
                continue
            if self._is_step and self._is_repeat(agent, move):
                self._require_mask_for_repeat(inner, agent)
            self._sent[agent] = move
            self._check(inner, agent, move)

    def _is_repeat(self, agent: Hashable, move: object) -> bool:
        earlier = self._sent.get(agent, ABSENT)
        if agent is not None:
            return earlier is not ABSENT and self._is_same(agent, move, earlier)
        # By identity: a lone agent's env also takes an opponent's moves, which may be equal.
        if earlier is ABSENT:
            return move is self._passed and move is not self._given
        return move is earlier and type(move) is not int

    def _require_mask_for_repeat(self, inner: object, agent: Hashable) -> None:
        native, place, _ = self.members[agent]
        is_free = agent is not None and not (native and native.source_of(place))
        if self._settings.repeats_are_safe or (is_free and not self._settings.rule):
            return
        source = None if self._settings.rule else self._source(agent)
        if source is None or self.mask_of(inner, agent, source) is None:
            name = type(self.wrapper).__name__
            raise SetupError(
                f"the wrapper {name} repeats an action below the mask or the rule, in a state that"
                " may forbid it. Leave it out. If an allowed action always stays allowed, say so"
                " before you pass the env or return it from a factory:"
                f" `layer.repeats_are_safe = True`, where `layer` is the {name}."
            )

    def _check(self, inner: object, agent: Hashable, move: object) -> None:
        source = self._source(agent)
        chosen = self._chosen.pop(agent, ABSENT)
        if source is None or (chosen is ABSENT and self._settings.repeats_are_safe):
            return
        if move is not chosen and not self._is_same(agent, move, chosen):
            self.culprit = self.culprit or self.wrapper
        elif not source.reader.renumbering:
            return
        if self._below:
            self._below.culprit = self.culprit
        if self._forbids(inner, agent, move, source):
            raise self._error(agent, move, source, is_extra=chosen is ABSENT)

    def _is_same(self, agent: Hashable, move: object, chosen: object) -> bool:
        if isinstance(move, int) and isinstance(chosen, int):
            return move == chosen
        parts = self.members[agent].parts
        try:
            return chosen is not ABSENT and choices_in(parts, move) == choices_in(parts, chosen)
        except (TypeError, ValueError, LookupError):
            return False

    def mask_of(self, inner: Any, agent: Hashable, source: Source) -> object:
        """The mask that `inner` gives now; None if it is written further up."""
        place = source.place
        if place.is_entry and agent is not None and hasattr(inner, "agent_selection"):
            self._keep(agent, inner.observe(agent), inner.infos.get(agent))
        if place.is_entry:
            return self._entries.get(agent)
        if member(inner, place.name) is ABSENT:
            return None
        together = () if hasattr(inner, "agent_selection") else list(self.members)
        return place.read(None, None, inner if agent is None else Seat(inner, agent, together))

    def _is_judged_below(self, agent: Hashable, source: Source) -> bool:
        """Whether a wrapper further down, which may renumber too, is nearer to the mask."""
        below = self._below
        return below is not None and below.mask_of(below.wrapper.env, agent, source) is not None

    def _forbids(self, inner: object, agent: Hashable, move: object, source: Source) -> bool:
        parts = self._parts[agent]
        reader = source.reader
        if isinstance(reader, RenumberedReader):
            reader = reader.inner
        elif parts != self.members[agent].parts:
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
        self, agent: Hashable, move: object, source: Source, *, is_extra: bool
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


def _checks_of(simulator: object, members: Members, settings: GuardSettings) -> list[_Check]:
    checks: list[_Check] = []
    for layer in reversed(list(wrappers_of(simulator))[:-1]):
        if "env" in vars(layer) and may_send_others(layer):
            below = checks[-1] if checks else None
            checks.append(_Check(layer, members, below, settings))
    return checks


def may_send_others(layer: object) -> bool:
    """Whether only a look at its steps can tell what a wrapper sends."""
    # Known repeaters are refused or declared safe. Stable-Baselines3 puts a Monitor on most envs.
    if repeats_actions(layer) or type(layer).__module__ == "stable_baselines3.common.monitor":
        return False
    methods = (getattr(type(layer), name, None) for name in ("step", "reset"))
    return converts_actions(layer) or any(is_users_own(method) for method in methods if method)


def _copy_of(place: Place, observation: object, info: object) -> object:
    """The mask in a state. A copy, since the wrapper may translate it in place."""
    try:
        return copy(place.read(observation, info, None))
    except AttributeError:  # Here the observation is no dict.
        return None


def _parts_of(env: object, agent: Hashable) -> Parts:
    space = getattr(env, "action_space", None)
    return parts_in(space(agent) if agent is not None and callable(space) else space)


def _moves(inner: Any, action: object, members: Members) -> dict[Hashable, object]:
    """Each agent that a step of `inner` moves, with its action."""
    if None in members:
        return {None: action}
    if hasattr(inner, "agent_selection"):
        action = {inner.agent_selection: action}
    moves = action.items() if isinstance(action, Mapping) else ()
    return {agent: move for agent, move in moves if agent in members}


def _allows(allowed: np.ndarray, parts: Parts, choices: list[int]) -> bool:
    if allowed.ndim > 1:
        return bool(allowed[tuple(choices)])
    sizes = [size for part in parts for size in part.branches]
    masks = np.split(allowed, np.cumsum(sizes)[:-1])
    # A branch in which nothing is allowed is idle, or the episode is over.
    return all(mask[choice] or not mask.any() for mask, choice in zip(masks, choices, strict=True))
