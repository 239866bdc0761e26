"""The actor of a `MaskedPolicy`, which draws from a distribution."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from torchspecs._compat.torch import is_eager, is_plain_cpu
from torchspecs.distributions.branch_order import Path, choose_branches
from torchspecs.distributions.categorical import MaskedCategorical
from torchspecs.errors import SetupError
from torchspecs.kernels.gumbel import choices_alone, softmax_choices
from torchspecs.kernels.static_graph import expect_none
from torchspecs.masks.constraints import Constraints, all_allowed, first_without_action
from torchspecs.masks.dependent import NextBranchMask
from torchspecs.masks.history import rows_with_history
from torchspecs.networks.modes import batch_norms, has_statistics, tracks_statistics
from torchspecs.policy.action_distribution import ActionDistribution
from torchspecs.policy.actor import Actor, has_entries
from torchspecs.policy.recorded_choice import RecordedChoice
from torchspecs.spec.actions import Actions
from torchspecs.spec.batch import Batch, Key


@dataclass(eq=False)
class StochasticActor(Actor):
    """Draws from the softmax of the allowed logits, and from normals cut to the bounds.

    Its net runs in eval mode, so that a stored action gets its log-probability again.
    """

    output = "logits"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._recorded_choice = RecordedChoice()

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
        has_action = has_entries(stored, group.action_keys[:1])
        was_drawn = has_action and has_entries(stored, [group.log_prob_key])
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
