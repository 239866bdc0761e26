"""One group's part of a policy. Acting, losses, export and diagnostics all go through it.

    the mask that it is given  ->  hooks  ->  the net  ->  the choice, branch by branch

Each step can only narrow the constraints of the one before it.
"""

import dataclasses
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from torchspecs._compat.torch import is_eager
from torchspecs.errors import SetupError
from torchspecs.kernels.gumbel import Noise
from torchspecs.masks.constraints import (
    Constraints,
    narrow_joint,
    read_constraints,
    resolve_empty_rows,
    write_constraints,
)
from torchspecs.masks.dependent import NextBranchMask
from torchspecs.masks.history import Stage, history_key, mask_at, write_history
from torchspecs.masks.rules import Dependent, Rule
from torchspecs.networks.inputs import InputShapes
from torchspecs.networks.shaped.base import ShapedNet, weigh_orders
from torchspecs.policy.critic import Critic
from torchspecs.policy.group_net import GroupNet
from torchspecs.policy.hook import MaskHooks
from torchspecs.policy.net_writes import standardised_constraints
from torchspecs.policy.recorded_net import RecordedNet
from torchspecs.spec.actions import Actions
from torchspecs.spec.batch import Batch, Key, as_key, as_path
from torchspecs.spec.groups import Group
from torchspecs.spec.native_form import NativeForm
from torchspecs.spec.spec import Spec


@dataclass(eq=False)
class Actor:
    """Gives a group's constraints and scores in a state. A subclass chooses from them.

    A memory is entries of the state. The actor reads `memory_keys`, and writes their new values
    under "next". Whoever steps the env hands those on, and clears them at a reset.

    Attributes:
        narrowing: The hooks of all the policy's groups.
        validate: Whether an agent with nothing allowed is an error.
        critic: The one that `train` learned.
        hooks: This group's.
        dependent: The `Dependent` functions: the env's rules, then the hooks.
        unmasked: Whether the env's mask always allows everything.
        idle: Whether a branch in which the env allows nothing takes action 0.
        limit_keys: The constraints that the group has, once the hooks and the net have run.
        has_own_constraints: Whether a hook or the net narrows the env's.
        keeps_history: Whether the mask that it acts under may differ from the one that it is given.
    """

    # The entry in which a tensordict net gives its scores.
    output: ClassVar[str]

    group: Group
    spec: Spec
    net: GroupNet
    narrowing: MaskHooks
    validate: bool
    critic: Critic | None = None

    def __post_init__(self) -> None:
        group = self.group
        masking = self.spec.masking
        self.hooks = self.narrowing.hooks[group.name]
        self.dependent: list[Rule] = list(masking.dependent.get(group.name, []))
        self.dependent += [hook for hook in self.hooks if isinstance(hook, Dependent)]
        self.unmasked = group.name in masking.unmasked
        self.idle = masking.idle
        known = [*self.narrowing.keys_of(group), *self.net.declared_constraints]
        self.limit_keys = [key for key in group.limit_keys if key in known]
        self.has_own_constraints = bool(self.hooks or self.net.declared_constraints)
        self.has_dependent_branches = bool(self.dependent) or group.joint_key in self.limit_keys
        changes_mask = self.has_own_constraints or self.has_dependent_branches
        self.keeps_history = changes_mask and bool(group.branches)
        self._input_shapes = InputShapes(self.spec, group, self.net.in_keys)
        self._is_discrete = group.spec.is_discrete
        part, *others = group.parts
        is_one_index = not others and group.stores_indices and part.dtype == "int64"
        choice_shape = () if len(group.branches) == 1 else (len(group.branches),)
        self._stores_choices = is_one_index and tuple(part.shape) == choice_shape
        self._collecting_net: Callable[[Batch, Tensor | None], Tensor] | None = None
        self._is_collecting = False
        # By `greedy`, while steps are collected.
        self._modes: dict[bool, AbstractContextManager[None]] = {}
        self._noise = Noise()
        self._keeps_records = True

    @property
    def memory_keys(self) -> list[Key]:
        """The recurrent states: the entries that the net writes under "next"."""
        return [as_key(path[1:]) for path in map(as_path, self.net.extra_keys) if path[0] == "next"]

    @property
    def native(self) -> NativeForm:
        """The forms in which the group's simulator gives and takes its values."""
        return self.spec.form(self.group)

    @property
    def record_keys(self) -> list[Key]:
        """What the choice writes beside the action."""
        raise NotImplementedError

    # Acting.

    def act(self, state: Batch, *, greedy: bool) -> Batch:
        """`state` with the group's action, the constraints that it met, and `record_keys`."""
        group = self.group
        state = state.copy()
        self._input_shapes.check(state)
        given = self.constraints_from_env(state)
        try:
            with self._modes.get(greedy) or self._acting_mode(greedy=greedy):
                scores, constraints = self.scores_and_constraints(state, given)
        except RuntimeError:
            self._input_shapes.check_sizes(state)
            raise
        mask = constraints.mask
        is_one_mask = self._is_discrete and constraints.joint is None and not self.dependent
        if (
            mask is not None
            and is_one_mask
            and self._choose_few(state, scores, mask, greedy=greedy)
        ):
            state[group.mask_key] = mask
        else:
            constraints = self.resolve(state, constraints)
            mask = self._choose(state, scores, constraints, greedy=greedy)
            write_constraints(group, state, constraints._replace(mask=mask))
        if mask is None or constraints.mask is None:
            return state
        # A `MaskHook` may have added a joint mask that this actor knows nothing of.
        if self.keeps_history or constraints.joint is not None:
            write_history(group, state, given.mask, constraints.mask, mask)
        return state

    def _acting_mode(self, *, greedy: bool) -> AbstractContextManager[None]:
        return self.net.in_eval_mode()

    def _choose(
        self, state: Batch, scores: Tensor, constraints: Constraints, *, greedy: bool
    ) -> Tensor | None:
        """Write the action and `record_keys`, and return the mask that it was chosen under."""
        raise NotImplementedError

    def _choose_few(self, state: Batch, scores: Tensor, mask: Tensor, *, greedy: bool) -> bool:
        """`_choose` for independent branches, by a kernel. False if that does not cover them."""
        raise NotImplementedError

    def _write_choices(self, state: Batch, choices: Tensor) -> None:
        """Store a kernel's choices in the env's form."""
        group = self.group
        if self._stores_choices:
            state[group.action_keys[0]] = choices
        else:
            choices = choices.reshape(*group.leading_shape(state), -1)
            group.write_actions(state, Actions(choices[..., :0], choices))

    # A state that nobody has acted in.

    def next_scores(self, state: Batch) -> tuple[Tensor, Constraints]:
        """The scores and constraints that acting would choose from. No row is empty.

        The net writes its other outputs, such as a memory, into `state`.
        """
        scores, constraints = self.scores_and_constraints(state, self.constraints_from_env(state))
        return scores, self.resolve(state, constraints)

    def constraints_from_env(self, state: Batch) -> Constraints:
        """The constraints that the state comes with."""
        return self.narrowing.constraints_from_env(self.group, state)

    def apply_hooks(self, state: Batch, given: Constraints) -> Constraints:
        """`given`, narrowed by the hooks. A row may be left empty."""
        return self.narrowing.narrowed(self.group, state, given, self.validate)

    def scores_and_constraints(
        self, state: Batch, given: Constraints
    ) -> tuple[Tensor, Constraints]:
        """The net's output, and `given` narrowed by the hooks and the net. A row may be empty.

        The net writes its other outputs, such as a memory, into `state`.
        """
        net = self.net
        constraints = self.apply_hooks(state, given)
        if self._collecting_net is not None:
            return self._collecting_net(state, constraints.mask), constraints
        scores, narrowed = net.run(state, constraints)
        if narrowed is None:
            return scores, constraints
        writes = bool(net.declared_constraints) or self._writes_undeclared(constraints, narrowed)
        if writes and net.normalizer is not None:
            raise standardised_constraints()
        narrowed = self.narrowing.with_fallbacks(self.group, state, narrowed, given)
        if writes and net.reads_constraints:
            # A loss has only the final constraints to show the net, and must get the same scores.
            scores, _ = net.run(state, narrowed)
        return scores, narrowed

    def _writes_undeclared(self, constraints: Constraints, narrowed: Constraints) -> bool:
        """Whether the net has narrowed what its out_keys leave out, where that matters."""
        mask_key = self.group.mask_key
        known = (*self.narrowing.env_keys, *self.narrowing.stale_keys)
        is_new = constraints.mask is not None and mask_key not in known
        # With the checks off, the host must not wait for an accelerator at every step.
        may_wait = self.validate or (constraints.mask is not None and constraints.mask.is_cpu)
        is_read = self.net.reads_constraints and may_wait
        if not (is_new or is_read or self.net.normalizer is not None) or not is_eager():
            return False
        pairs = zip(constraints, narrowed, strict=True)
        if all(old is None or new is None or torch.equal(old, new) for old, new in pairs):
            return False
        if is_new:
            self.narrowing.stale_keys.add(mask_key)
        return True

    def resolve(self, state: Batch, constraints: Constraints) -> Constraints:
        """`constraints` with no empty row; one of an agent that must act raises, if `validate`."""
        return resolve_empty_rows(self.group, state, constraints, validate=self.validate)

    def branch_masks(self, state: Batch, constraints: Constraints) -> NextBranchMask | None:
        """What gives each branch's mask; None if the branches are independent."""
        masks = NextBranchMask(self.group, state, constraints, self.dependent, self.validate)
        return masks if masks else None

    # A stored step. No hook runs again.

    def stored_scores(self, stored: Batch) -> tuple[Tensor, Constraints]:
        """The net's output for what it was shown, and the constraints of the stored action.

        The net writes its other outputs, such as a memory, into `stored`.
        """
        constraints = self.stored_constraints(stored)
        shown = constraints.mask
        if self.net.reads_constraints:
            shown = self.mask_before_draw(stored, constraints)
        scores, _ = self.net(stored, shown)
        return scores, constraints

    def stored_constraints(self, stored: Batch) -> Constraints:
        """The constraints that a stored action was chosen under."""
        self.narrowing.require_env_keys(self.group, stored)
        return read_constraints(self.group, stored)

    def mask_before_draw(self, stored: Batch, constraints: Constraints) -> Tensor | None:
        """The mask that the net was shown. Dependent branches store the narrower one of a draw."""
        group = self.group
        mask, joint, _ = constraints
        if mask is None or (joint is None and not self.dependent):
            return mask
        if has_entries(stored, [history_key(group), group.mask_key]):
            return mask_at(group, stored, Stage.HOOKS)
        if joint is not None:  # It is already cut by every mask from before the draw.
            return narrow_joint(torch.ones_like(mask), joint, group.branches)[0]
        records = [group.log_prob_key, group.key("action_value"), group.key("chosen_action_value")]
        if self.net.reads_mask and any(has_entries(stored, [key]) for key in records):
            raise SetupError(
                f"the net reads {group.mask_key!r}, which a Dependent function narrowed after the"
                f" net had run, and the tensordict has no {history_key(group)!r} to"
                " undo that. Keep that entry in transforms and buffers that select keys."
            )
        return mask

    def update_statistics(self, batch: Batch) -> None:
        """Add a batch to what the net and the critic gather without gradients."""
        self.net.update_statistics(batch)
        critic_parts = self.critic.modules() if self.critic else ()
        for part in (*self.net.modules(), *critic_parts):
            if isinstance(part, ShapedNet):
                weigh_orders(part, batch)

    # Views on the same weights.

    def for_collecting(self) -> Self:
        """This actor for a run of steps without gradients, in which no layer is changed or moved.

        A plain net is replayed, and a costly one gives the agents that do not act scores of 0.
        """
        actor = copy(self)
        actor._is_collecting = True
        actor._modes = {greedy: self._acting_mode(greedy=greedy) for greedy in (False, True)}
        actor._noise = Noise.ahead()
        actor._collecting_net = RecordedNet.of(self.net)
        if actor._collecting_net is None and self.net.scores_rows:
            actor._collecting_net = self.net.scores_of_the_active
        return actor

    def for_single_calls(self) -> Self:
        """`for_collecting`, for a caller who may set torch's seed between two calls."""
        actor = self.for_collecting()
        actor._modes = {}  # Several threads may call it.
        if isinstance(actor._collecting_net, RecordedNet):  # It is the same in either mode.
            actor._modes = dict.fromkeys((False, True), nullcontext())
        actor._noise = Noise()
        return actor

    def for_actions_alone(self) -> Self:
        """`for_single_calls`, which may skip `record_keys`."""
        actor = self.for_single_calls()
        actor._keeps_records = False
        return actor

    def for_given_limits(self) -> Self:
        """This actor with every check, for a new state, in which no constraint is left over."""
        group = self.group
        narrowing = copy(self.narrowing)
        narrowing.stale_keys = set()
        # The caller may set a joint mask or bounds aside, but always gives a mask.
        optional = (group.joint_key, group.bounds_key)
        narrowing.env_keys = [key for key in narrowing.env_keys if key not in optional]
        if group.branches:
            narrowing.env_keys.append(group.mask_key)
        return dataclasses.replace(self, narrowing=narrowing, validate=True, critic=None)

    def for_export(self, agent_shape: tuple[int, ...]) -> Self:
        """This actor with no checks, this agent axis, and a mask that always comes from outside."""
        group = copy(self.group)
        group.agent_shape = agent_shape
        net = copy(self.net)
        net.group = group
        narrowing = copy(self.narrowing)
        if group.branches:
            narrowing.env_keys = [*narrowing.env_keys, group.mask_key]
            narrowing.stale_keys = narrowing.stale_keys - {group.mask_key}
        return dataclasses.replace(self, group=group, net=net, narrowing=narrowing, validate=False)


def has_entries(state: Batch, keys: Iterable[Key]) -> bool:
    """Whether the state has all of these."""
    return all(state.get(key, None) is not None for key in keys)
