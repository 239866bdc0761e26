"""One group's part of a policy: the interface that losses, export and diagnostics use."""

import dataclasses
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from torchspecs._compat.torch import is_eager
from torchspecs.errors import SetupError
from torchspecs.masks.constraints import (
    Constraints,
    narrow_joint,
    read_constraints,
    resolve_empty_rows,
    write_constraints,
)
from torchspecs.masks.dependent import NextBranchMask
from torchspecs.masks.history import History, Stage, history_keys, rewound
from torchspecs.masks.rules import Rule
from torchspecs.networks.inputs import InputShapes
from torchspecs.networks.shaped.base import ShapedNet, weigh_orders
from torchspecs.policy.critic import Critic
from torchspecs.policy.group_net import GroupNet
from torchspecs.policy.hook import MaskHooks
from torchspecs.policy.net_writes import standardised_constraints
from torchspecs.spec.batch import as_key, as_path
from torchspecs.spec.groups import Group
from torchspecs.spec.native_form import NativeForm
from torchspecs.spec.spec import Spec

# Writes a group's action from its scores and limits, and returns the mask that it was chosen under.
Chooser = Callable[["Actor", TensorDictBase, Tensor, Constraints], Tensor | None]


@dataclass(eq=False)
class Actor:
    """Gives a group's limits and scores in a state, and the masks of its dependent branches.

    Choosing from those is done on tensors alone, by `ActionDistribution` or `best_choices`.

    Attributes:
        dependent: The `Dependent` functions: the env's rules, then the policy's hooks.
        unmasked: Whether the env's mask always allows everything.
        validate: Whether an agent with nothing allowed is an error.
        idle: Whether a branch in which the env allows nothing takes action 0.
        critic: The one that `train` learned.
    """

    group: Group
    spec: Spec
    net: GroupNet
    narrowing: MaskHooks
    history: History
    dependent: list[Rule]
    unmasked: bool
    validate: bool
    idle: bool = False
    critic: Critic | None = None

    def __post_init__(self) -> None:
        self.find_limits()

    def find_limits(self) -> None:
        """Note which limits the group has, once the hooks and the net have run."""
        self.hooks = self.narrowing.hooks[self.group.name]
        known = [*self.narrowing.keys_of(self.group), *self.net.declared_constraints]
        self.limit_keys = [key for key in self.group.limit_keys if key in known]
        joint = self.group.joint_key in self.limit_keys
        self.has_dependent_branches = bool(self.dependent) or joint
        # The limits that acting may change, which therefore get a history.
        self.recorded_keys = [self.group.mask_key] if self.has_dependent_branches else []
        if self.has_own_constraints:
            self.recorded_keys = self.limit_keys

    @property
    def has_own_constraints(self) -> bool:
        """Whether a hook or the net narrows the env's limits."""
        return bool(self.hooks or self.net.declared_constraints)

    @property
    def memory_keys(self) -> list[NestedKey]:
        """The recurrent states: the entries that the net writes under "next"."""
        return [as_key(path[1:]) for path in map(as_path, self.net.extra_keys) if path[0] == "next"]

    @property
    def native(self) -> NativeForm:
        """The forms in which the group's simulator gives and takes its values."""
        return self.spec.form(self.group)

    @cached_property
    def _input_shapes(self) -> InputShapes:
        return InputShapes(self.spec, self.group, self.net.in_keys)

    def constraints_from_env(self, td: TensorDictBase) -> Constraints:
        """The limits of a state that no model has acted on, such as a batch's "next"."""
        return self.narrowing.constraints_from_env(self.group, td)

    def stored_constraints(self, td: TensorDictBase) -> Constraints:
        """The limits that a stored action was chosen under."""
        self.narrowing.require_env_keys(self.group, td)
        return read_constraints(self.group, td)

    def mask_before_draw(self, td: TensorDictBase, stored: Constraints) -> Tensor | None:
        """The mask that the net was shown. Dependent branches store the narrower one of a draw."""
        group = self.group
        if stored.mask is None or not (self.dependent or stored.joint is not None):
            return stored.mask
        before, fits = rewound(group, td, group.mask_key, stored.mask, Stage.POLICY_HOOKS)
        if fits is not None:
            return before
        if stored.joint is not None:  # It is already cut by every mask from before the draw.
            return narrow_joint(torch.ones_like(stored.mask), stored.joint, group.branches)[0]
        records = group.log_prob_key, group.key("action_value"), group.key("chosen_action_value")
        if self.net.reads_mask and any(td.get(key, None) is not None for key in records):
            raise SetupError(
                f"the net reads {group.mask_key!r}, which a Dependent function narrowed after the"
                f" net had run, and the tensordict has no {history_keys(group.mask_key)[0]!r} to"
                " undo that. Keep that entry in transforms and buffers that select keys."
            )
        return stored.mask

    def apply_hooks(self, td: TensorDictBase, given: Constraints) -> Constraints:
        """`given`, narrowed by the hooks. A row may be left empty."""
        return self.narrowing.narrowed(self.group, td, given, self.validate)

    def scores_and_constraints(
        self, td: TensorDictBase, given: Constraints
    ) -> tuple[Tensor, Constraints]:
        """The net's output, and `given` narrowed by the hooks and the net. A row may be empty."""
        constraints = self.apply_hooks(td, given)
        scores, narrowed = self.net.run(td, constraints)
        if narrowed is None:
            return scores, constraints
        writes = bool(self.net.declared_constraints) or self._writes_undeclared(
            constraints, narrowed
        )
        if writes and self.net.normalizer is not None:
            raise standardised_constraints()
        narrowed = self.narrowing.with_fallbacks(self.group, td, narrowed, given)
        if writes and self.net.reads_constraints:
            # A loss has only the final limits to show the net, and must get the same scores.
            scores, _ = self.net.run(td, narrowed)
        return scores, narrowed

    def _writes_undeclared(self, constraints: Constraints, narrowed: Constraints) -> bool:
        """Whether the net has narrowed a limit that its out_keys leave out, where that matters."""
        mask_key = self.group.mask_key
        narrowing = self.narrowing
        known = (*narrowing.env_keys, *narrowing.stale_keys)
        is_new = constraints.mask is not None and mask_key not in known
        # With the checks off, the host must not wait for an accelerator at every step.
        may_wait = self.validate or (constraints.mask is not None and constraints.mask.is_cpu)
        matters = (
            is_new or self.net.normalizer is not None or (self.net.reads_constraints and may_wait)
        )
        if not (matters and is_eager()):
            return False
        pairs = zip(constraints, narrowed, strict=True)
        if all(old is None or new is None or torch.equal(old, new) for old, new in pairs):
            return False
        if is_new:
            narrowing.stale_keys.add(mask_key)  # It must not reach the next step.
        return True

    def resolve(self, td: TensorDictBase, constraints: Constraints) -> Constraints:
        """`constraints` with no empty row; one of an agent that must act raises, if `validate`."""
        return resolve_empty_rows(self.group, td, constraints, validate=self.validate)

    def branch_masks(self, td: TensorDictBase, constraints: Constraints) -> NextBranchMask | None:
        """What gives each branch's mask; None if the branches are independent."""
        return NextBranchMask(self.group, td, constraints, self.dependent, self.validate) or None

    def act(self, td: TensorDictBase, choose: Chooser) -> None:
        """Have `choose` write an action, then write the limits that it met and their history."""
        group = self.group
        if is_eager():
            self._input_shapes.check(td)
        self.narrowing.require_env_keys(group, td)
        own, given = self.history.read(group, td, self.narrowing.stale_keys)
        scores, constraints = self.scores_and_constraints(td, given)
        constraints = self.resolve(td, constraints)
        final = constraints._replace(mask=choose(self, td, scores, constraints))
        write_constraints(group, td, final)
        # A MaskHook may have added a joint mask that this actor's specs do not show.
        keys = self.recorded_keys or ([] if final.joint is None else [group.mask_key])
        self.history.write(group, td, keys, own, given, constraints, final)

    def update_statistics(self, batch: TensorDictBase) -> None:
        """Add a batch to what the net and the critic gather without gradients."""
        self.net.update_statistics(batch)
        for part in (*self.net.modules(), *(self.critic.modules() if self.critic else ())):
            if isinstance(part, ShapedNet):
                weigh_orders(part, batch)

    def for_given_limits(self) -> Self:
        """This actor with every check, for a new tensordict, in which no limit is left over."""
        narrowing = copy(self.narrowing)
        narrowing.stale_keys = set()
        if self.group.branches:
            narrowing.env_keys = [*narrowing.env_keys, self.group.mask_key]
        # The caller may set a joint mask or bounds aside.
        narrowing.env_keys = [k for k in narrowing.env_keys if k not in self.group.limit_keys[1:]]
        return dataclasses.replace(self, narrowing=narrowing, validate=True, critic=None)

    def for_export(self, agent_shape: tuple[int, ...]) -> Self:
        """This actor with no checks, this agent axis, and a mask that always comes from outside."""
        group, net, narrowing = copy(self.group), copy(self.net), copy(self.narrowing)
        group.agent_shape, net.group = agent_shape, group
        narrowing.idle = False  # A graph has its own fallback for a hook that leaves nothing.
        if group.branches:
            narrowing.env_keys = [*narrowing.env_keys, group.mask_key]
            narrowing.stale_keys = narrowing.stale_keys - {group.mask_key}
        return dataclasses.replace(self, group=group, net=net, narrowing=narrowing, validate=False)
