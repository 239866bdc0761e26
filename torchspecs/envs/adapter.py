"""The base of every simulator's adapter. A subclass fills arrays, and the base gives batches."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Composite
from torchrl.envs import EnvBase

from torchspecs._arguments import checked_seed
from torchspecs.envs.base import ResetOptions
from torchspecs.envs.infos import InfoReader, Sink
from torchspecs.envs.simulation import Simulation
from torchspecs.envs.tables import AgentGroup, Table
from torchspecs.envs.wrapper_guard import GuardSettings, Member, Members, WrapperGuard
from torchspecs.errors import IllegalActionError, SetupError
from torchspecs.masks.discovery.native import NativeMask
from torchspecs.masks.discovery.request import Found, MaskRequest
from torchspecs.spec.batch import AgentAxes, Batch, Key, as_path

# Each group's `[num_envs, *agent_shape, ...]` actions, by their key in it. "" is a single agent.
ByGroup = Mapping[str, Mapping[Key, Tensor]]


class _ActionEntry(NamedTuple):
    group: str
    key_in_group: Key
    key: Key
    shape: tuple[int, ...]
    size: int


class Adapter(Simulation):
    """An `Env` over simulators. A subclass gives `_reset` and `_step`, which write into its groups.

    To have the simulator's mask found, pass each state to the group's `read_mask` or `read_masks`:
    the base resets an env once, and searches what it gives. An adapter that knows where the mask is
    writes "action_mask" itself, and sets `mask_source`.

    Args:
        simulators: One per env, or one that holds the whole batch.
        groups: The agents by group name; a single agent is the group "".
        started: The constructor has reset the simulators, so a step may come first.

    Attributes:
        takes_copies: The constructor takes a list of simulators, one per env. If not, it takes one.
        no_partial_reset: Why some envs cannot be reset without the others, and the fix.
        no_partial_step: The same for steps.
        device: Where the tensors are, for a simulator that writes those in place of arrays.
        mask_source: Where the masks come from, if the adapter writes them itself.
        batched: False if the batches are to lack the env axis, of size 1.
        root: The envs' done flags; for a single agent, its group.
        root_spec: What one env has in `root` beside its groups, such as a global "state".
        tables: `root`, under "", and the groups.
        unstarted: The envs that have yet to be reset.
        restarted: The envs that began a new episode by themselves in the last step.
        infos: If it is set, `_step` gives it the info of each episode that ends.
        borrowed: The simulators were made elsewhere, so only a call of `close` closes them.
        unordered: The groups whose actions the simulator may declare in another order.
    """

    takes_copies: ClassVar[bool] = True
    no_partial_reset: ClassVar[str] = ""
    no_partial_step: ClassVar[str] = ""
    batched = True
    mask_source: str | None = None
    device: torch.device | str = "cpu"
    root_spec: Composite | None = None
    infos: InfoReader | None = None
    borrowed = False
    _guard: WrapperGuard | None = None
    unordered: tuple[str, ...] = ()

    def __init__(
        self, simulators: Sequence[Any], groups: Mapping[str, AgentGroup], *, started: bool = False
    ) -> None:
        if len({id(getattr(one, "unwrapped", one)) for one in simulators}) < len(simulators):
            raise SetupError(
                "the same simulator is in the batch twice. Make the factory build a new env each"
                " time that it is called."
            )
        super().__init__(simulators, next(iter(groups.values())).shape[0], type(self).__name__)
        self.groups = dict(groups)
        self.root = self.groups.get("") or Table((self.num_envs,))
        self.restarted: set[int] = set()
        self.tables = {**self.groups, "": self.root}
        self.unstarted = set() if started else set(self.root.rows)
        self._seeds: dict[int, int] = {}
        self._agent_axes: AgentAxes = {
            (name,): (group.size,) for name, group in groups.items() if name
        }
        self._action_entries = [
            _ActionEntry(
                name,
                key,
                _whole_key(name, key),
                (*group.shape, *part.shape),
                len(group.rows) * part.size,
            )
            for name, group in groups.items()
            for key, part in zip(group.actions.keys, group.actions.parts, strict=True)
        ]

    @property
    def batch_size(self) -> tuple[int, ...]:
        return (self.num_envs,) if self.batched else ()

    @property
    def transient_keys(self) -> list[Key]:
        return [_whole_key(name, "reward") for name in self.groups]

    @classmethod
    def adapt(cls, env: Any) -> "Self | EnvBase":
        """The adapter of one simulator, with no batch dimension unless it has its own."""
        adapter = cls([env] if cls.takes_copies else env)  # type: ignore[call-arg]
        adapter.batched &= not cls.takes_copies
        return adapter

    @property
    def native_masks(self) -> dict[str, NativeMask]:
        groups = {} if self.mask_source else self.groups
        return {name: group.native for name, group in groups.items() if group.native}

    def find_masks(self, request: MaskRequest | None) -> dict[str, Found]:
        if self.mask_source is None:
            return super().find_masks(request)
        masked = (name for name, group in self.groups.items() if "action_mask" in group.arrays)
        return dict.fromkeys(masked, Found(self.mask_source))

    def _probe(self) -> None:
        envs = self.root.rows if self.no_partial_reset else [0]
        self._reset(envs, [None] * len(envs), None)

    def _add_masks(self) -> None:
        for name, native in self.native_masks.items():
            if native.found.source or "action_mask" in self.groups[name].arrays:
                self.groups[name].add_mask(joint=native.is_joint)

    def observation_names(self, group: str) -> set[str]:
        """The top-level keys of a group's observations, as the simulator declares them."""
        codec = getattr(self.groups.get(group), "observations", None)
        return set(codec.spec().keys()) if codec else set()

    def guard_wrappers(self, settings: GuardSettings) -> None:
        """Stop any illegal action that a wrapper of a simulator sends by itself."""
        members = {
            agent: Member(group.native, index, group.actions.parts)
            for name, group in self.groups.items()
            for index, agent in enumerate(self._agents_in(name))
        }
        is_limited = settings.rule or (settings.own_mask and self.native_masks)
        self._guard_with(members if is_limited else {}, settings)

    def _guard_with(self, members: Members, settings: GuardSettings) -> None:
        """Put the guard on for these agents, and with none take it off."""
        guard = WrapperGuard(self.simulators if self.takes_copies else (), members, settings)
        self._guard = guard if guard.has_work else None

    def _agents_in(self, group: str) -> Sequence[Hashable]:
        return (self.group_map or {}).get(group, ()) if group else [None]

    def _actions_by_agent(
        self, envs: list[int], actions: ByGroup
    ) -> dict[int, dict[Hashable, object]]:
        by_env: dict[int, dict[Hashable, object]] = {env: {} for env in envs}
        for name, group in self.groups.items():
            native = group.actions.each(actions[name])
            for index, agent in enumerate(self._agents_in(name)):
                for env in envs:
                    by_env[env][agent] = native[env * group.size + index]
        return by_env

    def seed(self, seed: int | None) -> None:
        """Seed the episodes to come. None changes nothing."""
        if seed is not None:
            self._seed(checked_seed(seed))

    def reset(self, which: Tensor | None = None, **keywords: Any) -> Batch:
        """Start an episode where `which` says, by default everywhere. All rows are valid."""
        options = keywords.get("options")
        chosen = self.root.rows if which is None else _indices(which)
        due = [env for env in chosen if env not in self.restarted]
        if self.no_partial_reset and due and len(chosen) < self.num_envs:
            raise SetupError(f"only some envs are to be reset, but {self.no_partial_reset}")
        self.seed(keywords.get("seed"))
        if self.no_partial_reset:
            due = chosen if due or which is None else []
        elif self.restarted:
            due = [env for env in chosen if env in due or env in self._seeds or options]
        self.restarted.difference_update(chosen)
        if self.infos:
            self._report_interruptions(self.infos, chosen)
        for table in self.tables.values():
            table.clear(slice(None) if len(chosen) == self.num_envs else table.rows_of(chosen))
        if due:
            with self._guard.watching({env: {} for env in due}) if self._guard else nullcontext():
                self._reset(due, [self._seeds.pop(env, None) for env in due], options)
        self.unstarted.difference_update(chosen)
        if self.infos:
            self.infos.began(chosen)
        return self._read_tables(with_reward=False)

    def _report_interruptions(self, infos: InfoReader, envs: list[int]) -> None:
        """Those of these envs that are not done have had their episode ended from above."""
        flags = self.root.arrays
        done = (flags["terminated"] | flags["truncated"]).ravel().tolist()
        running = [env for env in envs if not done[env]]
        if running:
            infos.interrupted(running)

    def step(self, actions: Batch, which: Tensor | None = None) -> Batch:
        """Step where `which` says, by default everywhere. The others stay, and get no reward.

        A finished env shows its last observation and mask, and is not reset.
        """
        by_group = self._by_group(actions)
        chosen = self.root.rows if which is None else _indices(which)
        if self.no_partial_step and len(chosen) < self.num_envs:
            raise SetupError(
                "only some envs are to be stepped, as break_when_all_done=True needs, but"
                f" {self.no_partial_step}"
            )
        if self.unstarted and not self.unstarted.isdisjoint(chosen):
            raise SetupError("the env was stepped before its first reset. Call env.reset() first.")
        for group in self.groups.values():
            group.arrays["reward"] = np.zeros((len(group.rows), 1), np.float32)
        if self._guard and chosen:
            with self._guard.watching(self._actions_by_agent(chosen, by_group)):
                self._step(chosen, by_group)
        elif chosen:
            self._step(chosen, by_group)
        return self._read_tables(with_reward=True)

    def _by_group(self, actions: Batch) -> ByGroup:
        by_group: dict[str, dict[Key, Tensor]] = {}
        for group, key_in_group, key, shape, size in self._action_entries:
            value = actions.get(key)
            if value is None or value.numel() != size:
                found = "missing" if value is None else f"of shape {list(value.shape)}"
                expected = shape if self.batched else shape[1:]
                raise IllegalActionError(
                    f"the action {key!r} is {found}; expected shape {list(expected)}. Write it with"
                    " ts.MaskedPolicy or env.rand_action()."
                )
            by_group.setdefault(group, {})[key_in_group] = value
        return by_group

    def _read_tables(self, *, with_reward: bool) -> Batch:
        arrays = self.root.read(reward=with_reward)
        for (name,) in self._agent_axes:
            for key, array in self.groups[name].read(reward=with_reward).items():
                arrays[(name, key) if type(key) is str else (name, *key)] = array
        state = Batch(arrays, self.batch_size, self._agent_axes)
        if type(arrays["done"]) is not np.ndarray:  # A simulator on tensors writes nothing else.
            return state
        no_flags = self.root.no_flags
        for key, array in arrays.items():
            if array is no_flags:
                state[key] = self._no_flags
            else:
                state[key] = torch.from_numpy(array if self.batched else array[0, ...])
        return state

    @cached_property
    def _no_flags(self) -> Tensor:
        """One tensor for most steps' flags. Made in this mode, it cannot be changed in place."""
        with torch.inference_mode():
            return torch.zeros((*self.batch_size, 1), dtype=torch.bool, device="cpu")

    @contextmanager
    def reading_infos(self, sink: Sink, first_env: int = 0) -> Iterator[None]:
        before = self.infos
        self.infos = InfoReader(sink, first_env)
        try:
            yield
        finally:
            self.infos = before

    def render(self) -> object:
        """What the first simulator renders."""
        return getattr(self.simulator, "render", lambda: None)()

    def close(self) -> None:
        """Close the simulators."""
        for simulator in self.simulators:
            getattr(simulator, "close", lambda: None)()

    def _seed(self, seed: int) -> None:
        """Keep a seed for each env's next reset. A simulator with one stream overrides this."""
        # Not seed + index: runs with neighbouring seeds would share all but one of their envs.
        others = np.random.SeedSequence(seed).generate_state(self.num_envs - 1).tolist()
        self._seeds = dict(enumerate([seed, *others]))

    def _reset(self, envs: list[int], seeds: list[int | None], options: ResetOptions) -> None:
        """Reset these envs, and write their observations and masks."""
        raise NotImplementedError

    def _step(self, envs: list[int], actions: ByGroup) -> None:
        """Step these envs, and write their observations, masks, rewards and flags."""
        raise NotImplementedError


def _whole_key(group: str, key: Key) -> Key:
    return (group, *as_path(key)) if group else key


def _indices(which: Tensor) -> list[int]:
    return np.flatnonzero(which.numpy(force=True)).tolist()
