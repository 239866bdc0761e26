"""The actor of a `MaskedQPolicy`, which goes by the values of actions."""

import dataclasses
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from torchspecs._compat.torch import is_eager, is_plain_cpu
from torchspecs.distributions.softmax import broken_score, name_row
from torchspecs.kernels.gumbel import epsilon_greedy_choices
from torchspecs.masks.constraints import Constraints, inactive_rows
from torchspecs.networks.modes import batch_norms, eval_mode
from torchspecs.policy.actor import Actor
from torchspecs.policy.choice import best_choices, value_of
from torchspecs.policy.recorded_net import RecordedNet
from torchspecs.spec.actions import Actions
from torchspecs.spec.batch import Batch, Key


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
