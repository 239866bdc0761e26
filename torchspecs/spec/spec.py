"""`Spec`, the one description of an env. Networks, policies, losses and exports are built on it."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torchrl.data import Categorical, Composite, NonTensor, TensorSpec

from torchspecs.errors import SpecError
from torchspecs.masks.rules import Rule
from torchspecs.missions.numbering import MissionNames, numbers_by_name
from torchspecs.observations.selection import BOOKKEEPING, Selection, dotted, is_under, raw_key
from torchspecs.spec.batch import Key, as_path
from torchspecs.spec.groups import Group, groups_in
from torchspecs.spec.native_form import NativeForm

# The fields of `Spec` that hold TorchRL's specs.
TENSOR_SPECS = ("observation_spec", "state_spec", "action_spec", "reward_spec", "done_spec")


class Preprocessing(NamedTuple):
    """The class names of the wrappers whose work is in no policy, and so in no export.

    Attributes:
        running: They normalise observations by statistics that still change.
        observations: They change observations in a fixed way.
        actions: They change actions on their way to the simulator.
        unordered: Not wrappers, but the groups whose actions a game has sent in sorted order, so
            that the order which it declares is unknown.
    """

    running: tuple[str, ...] = ()
    observations: tuple[str, ...] = ()
    actions: tuple[str, ...] = ()
    unordered: tuple[str, ...] = ()


class LostLimit(NamedTuple):
    """A limit that a run was trained under, and that the env it was loaded on lacks."""

    text: str
    is_mask: bool
    maybe_hooked: bool


@dataclass(frozen=True)
class Masking:
    """What masks an env's actions. Each mapping is by group.

    Attributes:
        is_wrapped: Whether the env comes from `with_mask`.
        source: Where the masks come from, in words.
        unmasked: The groups whose mask always allows everything.
        idle: Whether a branch in which nothing is allowed takes action 0.
        reads_history: Whether the env is stateless, and so reads its own mask back from the history
            that a policy writes. The workers of a `ParallelEnv` get none.
        set_aside: Whether `mask=False` was given.
        by_function: Whether `mask=` was a function.
        dependent: The `Dependent` rules. A record holds no code, and so only `dependent_names`.
        sorted_actions: The groups with a `Dict` action whose keys Gymnasium may have sorted.
        removed: Where a transform keeps the mask from the policy, the cause and the fix.
        lost: For a policy from `load`, the limits that its run had and this env lacks.
    """

    is_wrapped: bool = False
    source: str | None = None
    unmasked: frozenset[str] = frozenset()
    idle: bool = False
    reads_history: bool = False
    set_aside: bool = False
    by_function: bool = False
    dependent: Mapping[str, Sequence[Rule]] = field(default_factory=dict)
    dependent_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    sorted_actions: frozenset[str] = frozenset()
    removed: Mapping[str, str] = field(default_factory=dict)
    lost: Mapping[str, Sequence[LostLimit]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, repr=False)
class Spec:
    """Describes one env, without the axes of its batch and without its simulator.

    `spec_of(env)` builds one. Nothing in it is changed in place: use `dataclasses.replace`.

    Attributes:
        observation_spec: The observations, masks and bookkeeping, `[*agents, ...]` in a group.
        state_spec: The entries that a step reads beside the action, such as recurrent states.
        native: By group, the forms in which the simulator gives and takes its values.
        selection: What `select_observations` chose.
        mission_names: Each scenario's mission names, in the order of their numbers.
        preprocessing: The env's, and for a loaded policy that of the env it was trained in.
        hook_batch_dims: The number of batch axes that the user's hooks and nets are written for.
        knows_wrappers: False for what the first release stored, which recorded neither
            `preprocessing` nor where the simulator's numbers start.
    """

    observation_spec: Composite
    state_spec: Composite
    action_spec: Composite
    reward_spec: Composite
    done_spec: Composite
    device: torch.device | None = None
    native: Mapping[str, NativeForm] = field(default_factory=dict)
    selection: Selection = field(default_factory=Selection)
    mission_names: MissionNames = field(default_factory=dict)
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    masking: Masking = field(default_factory=Masking)
    hook_batch_dims: int = 0
    knows_wrappers: bool = True

    @cached_property
    def groups(self) -> Mapping[str, Group]:
        """The groups by name, in the order of the action spec. Copy one before changing it."""
        return groups_in(self.action_spec, self.observation_spec)

    def groups_for_rules(self) -> dict[str, Group]:
        """Copies of `groups`, which know whether a rule must name the parts of their action."""
        groups = {name: copy(group) for name, group in self.groups.items()}
        for name, group in groups.items():
            group.needs_names = name in self.masking.sorted_actions
        return groups

    @property
    def missions(self) -> dict[str, tuple[int, int]]:
        """Each mission's number and its scenario's, by name."""
        return numbers_by_name(self.mission_names)

    @property
    def example_batch(self) -> tuple[int, ...]:
        """A batch size that the user's hooks and nets can be called with."""
        return (2,) * self.hook_batch_dims

    @property
    def tensor_keys(self) -> list[Key]:
        """The observations that can be read as one tensor."""
        leaves = self.observation_spec.items(True, True)
        return [key for key, leaf in leaves if -1 not in leaf.shape]

    @property
    def has_global_state(self) -> bool:
        """Whether there is a "state" beside the groups. A single agent's is its own observation."""
        return "" not in self.groups and "state" in self.observation_spec.keys()

    def form(self, group: Group) -> NativeForm:
        """The forms in which a group's simulator gives and takes its values."""
        return self.native.get(group.name, NativeForm())

    def team(self, group: Group) -> list[Group]:
        """The groups of `group`'s team, itself included, in the env's order."""
        team = self.form(group).team
        if team is None:
            return [group]
        return [other for other in self.groups.values() if self.form(other).team == team]

    def observation_keys(self, prefix: tuple[str, ...]) -> list[Key]:
        """The keys of the tensors under `prefix`, except those of nested groups."""
        nested = [group.prefix for group in self.groups.values() if len(group.prefix) > len(prefix)]
        return [
            key
            for key, leaf in self.observation_spec.items(True, True)
            if is_under(key, prefix)
            and not any(is_under(key, other) for other in nested)
            and not isinstance(leaf, NonTensor)
        ]

    def offered_keys(self, prefix: tuple[str, ...]) -> list[Key]:
        """Those of `observation_keys` that are not bookkeeping."""
        owner = self.native.get(".".join(prefix), NativeForm())
        hidden = BOOKKEEPING.difference(owner.own_names)
        keys = self.observation_keys(prefix)
        return [key for key in keys if as_path(key)[len(prefix)] not in hidden]

    def input_keys(self, group: Group) -> list[Key]:
        """What a group's network sees: its selected keys, or else all its observations."""
        selection = self.selection
        own = self.observation_keys(group.prefix)
        chosen = [key for key in (*selection.images, *selection.vectors) if key in own]
        if chosen:
            return chosen
        copies = set(map(raw_key, selection.stackings)).difference(selection.stackings)
        keys = [key for key in self.offered_keys(group.prefix) if key not in copies]
        if group.key("is_init") in keys:
            others = [dotted(key) for key in keys if key != group.key("is_init")]
            raise SpecError(
                "the env has an observation named 'is_init', the key that starts a network's memory"
                f" anew. Rename it, or leave it out with mlp_keys={others} in ts.train or"
                " ts.select_observations."
            )
        return keys

    def observation(self, key: Key, group: Group | None) -> TensorSpec:
        """An observation's spec for one agent of `group`; with None, for the whole env."""
        leaf = self.observation_spec[key]
        if -1 in leaf.shape:
            raise SpecError(
                f"the observation {key!r} differs in size between agents. Split the group, so"
                " that agents with different observations are in different groups."
            )
        if group is None:
            return leaf
        if group.agent_shape:
            leaf = leaf[(0,) * len(group.agent_shape)]
        is_count = as_path(key)[-1] == "step_count" and type(leaf) is Categorical
        if is_count and "step_count" in self.form(group).own_names:
            # Many envs count to n, in the step that runs out of time. A selection takes n as it is.
            size = leaf.n + (key not in self.selection.vectors)
            return Categorical(size, leaf.shape, leaf.device, leaf.dtype)
        return leaf

    def to(self, device: torch.device) -> Self:
        """The same on another device."""
        moved = {name: getattr(self, name).to(device) for name in TENSOR_SPECS}
        return replace(self, device=device, **moved)

    def with_own_names(self, names: Mapping[str, Sequence[str]]) -> Self:
        """Of the observations that are named like bookkeeping, networks get only these."""
        native = {
            group: form._replace(own_names=tuple(names.get(group, ())))
            for group, form in self.native.items()
        }
        return replace(self, native=native)
