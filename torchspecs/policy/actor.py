"""One group's part of a policy. Acting, losses, export and diagnostics all go through it.

    the mask that it is given  ->  hooks  ->  the net  ->  the choice, branch by branch

Each step can only narrow the constraints of the one before it.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, Self

import torch
from torch import Tensor

from torchspecs._compat.torch import is_eager, is_plain_cpu
from torchspecs.distributions.branch_order import Path, choose_branches
from torchspecs.distributions.categorical import MaskedCategorical
from torchspecs.distributions.softmax import broken_score, name_row
from torchspecs.errors import SetupError
from torchspecs.kernels.gumbel import Noise, choices_alone, epsilon_greedy_choices, softmax_choices
from torchspecs.kernels.static_graph import expect_none
from torchspecs.masks.constraints import (
    Constraints,
    all_allowed,
    first_without_action,
    inactive_rows,
    narrow_joint,
    read_constraints,
    resolve_empty_rows,
    write_constraints,
)
from torchspecs.masks.dependent import NextBranchMask
from torchspecs.masks.history import Stage, history_key, mask_at, rows_with_history, write_history
from torchspecs.masks.rules import Dependent, Rule
from torchspecs.networks.inputs import InputShapes
from torchspecs.networks.modes import batch_norms, eval_mode, has_statistics, tracks_statistics
from torchspecs.networks.shaped.base import ShapedNet, weigh_orders
from torchspecs.policy.action_distribution import ActionDistribution
from torchspecs.policy.choice import best_choices, value_of
from torchspecs.policy.critic import Critic
from torchspecs.policy.group_net import GroupNet
from torchspecs.policy.hook import MaskHooks
from torchspecs.policy.net_writes import standardised_constraints
from torchspecs.policy.recorded_choice import RecordedChoice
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
        self._recorded_choice = RecordedChoice()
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
        if _has(stored, [history_key(group), group.mask_key]):
            return mask_at(group, stored, Stage.HOOKS)
        if joint is not None:  # It is already cut by every mask from before the draw.
            return narrow_joint(torch.ones_like(mask), joint, group.branches)[0]
        records = [group.log_prob_key, group.key("action_value"), group.key("chosen_action_value")]
        if self.net.reads_mask and any(_has(stored, [key]) for key in records):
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


@dataclass(eq=False)
class StochasticActor(Actor):
    """Draws from the softmax of the allowed logits, and from normals cut to the bounds.

    Its net runs in eval mode, so that a stored action gets its log-probability again.
    """

    output = "logits"

    @property
    def record_keys(self) -> list[Key]:
        return [self.group.log_prob_key]

    def _choose(
        self, state: Batch, scores: Tensor, constraints: Constraints, *, greedy: bool
    ) -> Tensor | None:
        group = self.group
        # The stored log-probability is a record. Gradients come from `distribution`.
        scores = scores.detach()
        masks = self.branch_masks(state, constraints)
        mask = constraints.mask
        entries = None
        if self._is_collecting and masks is None and group.spec.continuous_size:
            draw = self._independent_draw
            entries = self._recorded_choice(draw, group, scores, constraints, greedy)
        elif masks is not None and masks.functions and self._is_discrete and is_plain_cpu(scores):
            entries, mask = self._draw_in_turn(scores, masks, greedy)
        if entries is None:
            entries, mask = self._draw(scores, constraints, masks, greedy)
            if group.spec.continuous_size and self.validate and is_eager():
                self._refuse_nan(state, scores[..., group.spec.mask_size :])
        state.update(zip([*group.action_keys, group.log_prob_key], entries, strict=True))
        return mask

    def _refuse_nan(self, state: Batch, outputs: Tensor) -> None:
        """Raise if an agent that acts has NaN among the outputs for its continuous actions."""
        group = self.group
        if broken := first_without_action(group, state, outputs.isnan()):
            raise SetupError(
                f"the net gave nan for a continuous action of {group.locate(broken[:-1])}; expected"
                " a number. Look for NaN in the observations, or for training that has diverged."
            )

    def _draw(
        self, scores: Tensor, constraints: Constraints, masks: NextBranchMask | None, greedy: bool
    ) -> tuple[list[Tensor], Tensor | None]:
        """Each part of the action and then its log-probability, and the mask of the draw."""
        group = self.group
        distribution = ActionDistribution(group, scores, constraints, masks, validate=self.validate)
        actions, mask = distribution.choose(greedy=greedy)
        return [*group.unflatten(actions), distribution.flat_log_prob(actions)], mask

    def _draw_in_turn(
        self, scores: Tensor, masks: NextBranchMask, greedy: bool
    ) -> tuple[list[Tensor], Tensor]:
        """`_draw` for discrete actions, with a kernel for each branch that it covers."""
        group = self.group
        logits = scores.split(list(group.branches), -1)
        log_probs = []

        def pick(branch: int, mask: Tensor) -> Tensor:
            size = group.branches[branch : branch + 1]
            chosen = softmax_choices(logits[branch], mask, size, greedy=greedy, noise=self._noise)
            if chosen is None:
                distribution = MaskedCategorical(logits[branch], mask, self.validate)
                choice = distribution.mode if greedy else distribution.sample()
                chosen = choice, distribution.log_prob(choice)
            log_probs.append(chosen[1])
            return chosen[0]

        choices, mask = choose_branches(group.branches, masks, pick)
        parts = group.unflatten(Actions(choices[..., :0], choices))
        return [*parts, reduce(torch.add, log_probs)], mask

    def _independent_draw(
        self, scores: Tensor, constraints: Constraints, greedy: bool
    ) -> list[Tensor]:
        return self._draw(scores, constraints, None, greedy)[0]

    def _choose_few(self, state: Batch, scores: Tensor, mask: Tensor, *, greedy: bool) -> bool:
        if not self._keeps_records:
            noise = None if greedy else self._noise
            choices = choices_alone(scores, mask, self.group.branches, noise)
            if choices is not None:
                self._write_choices(state, choices)
            return choices is not None
        chosen = softmax_choices(
            scores, mask, self.group.branches, greedy=greedy, noise=self._noise
        )
        if chosen is None:
            return False
        choices, state[self.group.log_prob_key] = chosen
        self._write_choices(state, choices)
        return True

    def distribution(self, stored: Batch, scores: Tensor | None = None) -> ActionDistribution:
        """The distribution under the stored constraints, whatever the net writes again.

        For a demonstration, an action with no log-probability, the net stays in its own mode.
        With the `scores` of `scores_again`, it does not run.
        """
        group = self.group
        stored = stored.copy()
        has_action = _has(stored, group.action_keys[:1])
        was_drawn = has_action and _has(stored, [group.log_prob_key])
        constraints = self.stored_constraints(stored)
        if constraints.mask is None and group.branches:
            constraints = constraints._replace(mask=all_allowed(group, stored))
        if was_drawn and constraints.joint is None and group.joint_key in self.limit_keys:
            raise SetupError(
                f"the tensordict has no {group.joint_key!r}, which the action was drawn under, so"
                " its entropy would be wrong. Keep that entry in transforms and buffers that select"
                " keys."
            )
        taken = None
        if self.dependent or constraints.joint is not None:
            # Copies: these masks are read at each call, after the caller may have refilled them.
            constraints = constraints.cloned()
            taken = self._stored_path(stored, constraints, was_drawn) if has_action else None
        if taken is not None:
            constraints = constraints._replace(mask=self.mask_before_draw(stored, constraints))
        if scores is None and has_action and not was_drawn:
            scores = self.net(stored, constraints.mask)[0]
        elif scores is None:
            scores = self._scores_as_in_acting(stored, constraints.mask)
        # Where nothing can be raised, a softmax opens an empty row by itself.
        is_one_mask = self._is_discrete and constraints.joint is None and not self.dependent
        if is_eager() or not is_one_mask:
            constraints = self.resolve(stored, constraints)
        masks = self.branch_masks(stored, constraints)
        distribution = ActionDistribution(
            group, scores, constraints, masks, taken, validate=self.validate
        )
        if taken is not None and self.dependent and was_drawn:
            distribution.note_draw(group.read_actions(stored), stored[group.log_prob_key])
        return distribution

    def scores_again(self, stored: Batch) -> Tensor:
        """The scores that actions which this actor has drawn would now be drawn from."""
        mask = self.mask_before_draw(stored, self.stored_constraints(stored))
        if mask is None and self.group.branches:
            mask = all_allowed(self.group, stored)
        return self._scores_as_in_acting(stored.copy(), mask)

    def _scores_as_in_acting(self, stored: Batch, mask: Tensor | None) -> Tensor:
        self._refuse_batch_statistics()
        with self.net.in_eval_mode():
            scores: Tensor = self.net(stored, mask)[0]
        return scores

    def _stored_path(self, stored: Batch, constraints: Constraints, was_drawn: bool) -> Path | None:
        """The stored choices, if the stored mask is that of their draw; -1 in the other rows."""
        mask = constraints.mask
        assert mask is not None
        rows = rows_with_history(self.group, stored, mask)
        if rows is None:  # A buffer may have dropped the history.
            return Path(self.group.read_actions(stored).discrete, mask) if was_drawn else None
        choices = self.group.read_actions(stored).discrete
        if expect_none(~rows):
            return Path(choices, mask)
        if (self.validate or rows.is_cpu) and not rows.any():  # Else the host must not wait.
            return None
        return Path(torch.where(rows.unsqueeze(-1), choices, -1), mask)

    def _refuse_batch_statistics(self) -> None:
        """Raise for a BatchNorm layer that counts on the statistics of the batch."""
        if self.net.is_built_in or not is_eager():
            return
        module = self.net.net
        for layer in batch_norms(module):
            if tracks_statistics(layer) and (has_statistics(layer) or not layer.training):
                continue
            name = next(name for name, part in module.named_modules() if part is layer)
            raise SetupError(
                f"the net's {type(layer).__name__} layer {name!r} has no running statistics. With"
                " those of the batch, a stored action would not get its log-probability again."
                " Use nn.LayerNorm in its place, or fit the layer first by calling the net itself"
                " on observations. To imitate, pass the action without a log-probability:"
                f" get_dist(batch.exclude({self.group.log_prob_key!r}))."
            )


@dataclass(eq=False)
class QActor(Actor):
    """Takes the allowed action of the highest value, or with chance `epsilon` a uniform one.

    Attributes:
        epsilon: Gives the policy's own buffer, a scalar.
    """

    output = "action_value"

    epsilon: Callable[[], Tensor] = dataclasses.field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._values_key = self.group.key("action_value")
        self._chosen_value_key = self.group.key("chosen_action_value")
        # A replay buffer keeps the mask of the draw, which gives the earlier choices away.
        self.net.hides_mask |= self.has_dependent_branches

    @property
    def record_keys(self) -> list[Key]:
        return [self._values_key, self._chosen_value_key]

    def _acting_mode(self, *, greedy: bool) -> AbstractContextManager[None]:
        """A net's own noise, as of TorchRL's `NoisyLinear`, is a way to explore, so it stays on."""
        if greedy or self.net.is_built_in:
            return self.net.in_eval_mode()
        return eval_mode(*batch_norms(self.net.net))

    def _choose(
        self, state: Batch, scores: Tensor, constraints: Constraints, *, greedy: bool
    ) -> Tensor:
        assert constraints.mask is not None
        values = scores.detach()
        if self.validate and is_eager():
            self._refuse_broken_values(state, values, constraints.mask)
        explores = None
        if not greedy:
            explores = torch.rand_like(values[..., :1], dtype=torch.float32) < self.epsilon()
        masks = self.branch_masks(state, constraints)
        choices, mask = best_choices(values, self.group.branches, constraints, masks, explores)
        self.group.write_actions(state, Actions(values[..., :0], choices))
        chosen_value = value_of(scores, choices, self.group.branches)
        self._write_values(state, scores, chosen_value.unsqueeze(-1))
        return mask

    def _choose_few(self, state: Batch, scores: Tensor, mask: Tensor, *, greedy: bool) -> bool:
        # The kernel gives no gradient. On an accelerator, reading epsilon makes the host wait.
        if scores.requires_grad or not is_plain_cpu(scores):
            return False
        epsilon = 0.0 if greedy else self.epsilon().item()
        chosen = epsilon_greedy_choices(scores, mask, self.group.branches, epsilon, self._noise)
        if chosen is None:
            return False
        choices, chosen_value = chosen
        self._write_choices(state, choices)
        self._write_values(state, scores, chosen_value)
        return True

    def _write_values(self, state: Batch, values: Tensor, chosen_value: Tensor) -> None:
        is_reused = isinstance(self._collecting_net, RecordedNet)
        state[self._values_key] = values.clone() if is_reused else values
        state[self._chosen_value_key] = chosen_value

    def _refuse_broken_values(self, state: Batch, values: Tensor, mask: Tensor) -> None:
        """Raise if an agent that acts has NaN or +inf among the values of its allowed actions."""
        is_usable = values < math.inf
        if is_usable.all():
            return
        acts = ~inactive_rows(self.group, state).unsqueeze(-1)
        broken = (~is_usable & mask & acts).nonzero()
        if len(broken):
            *row, action = broken[0].tolist()
            raise broken_score("value", action, name_row(row), float(values[tuple(broken[0])]))


def _has(state: Batch, keys: Iterable[Key]) -> bool:
    return all(state.get(key, None) is not None for key in keys)
