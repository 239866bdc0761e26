"""The value-based policy, and its search for the allowed action of the highest value."""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchspecs._arguments import real_number
from torchspecs._compat.torch import is_eager
from torchspecs.distributions.branch_order import Path, best_combination, choose_branches
from torchspecs.distributions.chunks import in_chunks
from torchspecs.distributions.softmax import broken_score, name_row
from torchspecs.errors import SpecError
from torchspecs.masks.constraints import Constraints, inactive_rows
from torchspecs.masks.dependent import NextBranchMask
from torchspecs.masks.rules import Rules
from torchspecs.networks.modes import batch_norms, eval_mode
from torchspecs.policy.actor import Actor
from torchspecs.policy.base import is_greedy
from torchspecs.policy.carry import CarryingPolicy
from torchspecs.policy.group_net import Nets
from torchspecs.spec.actions import Actions
from torchspecs.spec.branches import branch_layout
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.spec import tensor_spec_of

# Above this many, one pass over all branches is faster than a walk.
_MOST_BRANCHES_WALKED = 8


class MaskedQPolicy(CarryingPolicy):
    """Takes the allowed action of the highest value, in every group of an env.

    It writes the action, the mask that it acted under, the net's `"action_value"` and the
    `"chosen_action_value"`. It explores unless TorchRL's exploration type is a deterministic one.
    An action of several branches has the sum of its branches' values. A greedy choice runs the net
    in eval mode. While it explores, only BatchNorm is in eval mode.

    Args:
        env: The env, for its specs only. Its actions must be discrete.
        net: A module from the observation to one value for each entry of the mask, a tensordict
            module that writes `"action_value"` beside the action, or `{group: net}`. By default an
            MLP that fits the specs. A tensordict module that writes the mask key counts as a hook.
        mask_hook: `fn(td) -> mask`, `{group: fn}` or a list of those, which narrow the env's mask.
        epsilon: The chance that an exploring agent draws uniformly from its allowed actions.
            Assign to `policy.epsilon` to anneal it.
        recurrent: "gru" or "lstm" gives the default network a memory, with one state per agent.
        validate_args: False skips the checks that force a GPU sync. An agent with no allowed
            action may then take any.
    """

    _epsilon: Tensor

    def __init__(
        self,
        env: EnvBase | Spec,
        net: Nets = None,
        *,
        mask_hook: Rules = None,
        epsilon: float = 0.1,
        recurrent: str | None = None,
        validate_args: bool = True,
    ) -> None:
        for group in tensor_spec_of(env).groups.values():
            if size := group.spec.continuous_size:
                raise SpecError(
                    f"{group} has {size} continuous action dimensions, and Q-values need discrete"
                    " actions alone. Use ts.MaskedPolicy, or create the env with discrete actions."
                )
        super().__init__(env, net, mask_hook, "action_value", recurrent, validate=validate_args)
        # A buffer, so that it reaches a collector's workers together with the weights.
        self.register_buffer("_epsilon", torch.zeros((), device=env.device))
        self.epsilon = epsilon

    @property
    def epsilon(self) -> float:
        """The chance of a random allowed action while exploring."""
        return round(self._epsilon.item(), 7)

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self._epsilon.fill_(real_number("epsilon", value, 0, 1))

    def _written_keys(self, group: Group) -> list[NestedKey]:
        return [group.key("action_value"), group.key("chosen_action_value")]

    def _act(self, actor: Actor, td: TensorDictBase) -> None:
        with _acting_mode(actor):
            super()._act(actor, td)

    def _choose(
        self, actor: Actor, td: TensorDictBase, scores: Tensor, constraints: Constraints
    ) -> Any:
        return choose_best(actor, td, scores, constraints, self._epsilon)


def _acting_mode(actor: Actor) -> AbstractContextManager[None]:
    """A net's own noise, as of TorchRL's `NoisyLinear`, is a way to explore, so it stays on."""
    if actor.net.is_built_in:
        return nullcontext()
    if is_greedy():
        return actor.net.in_eval_mode()
    return eval_mode(*batch_norms(actor.net.net))


def choose_best(
    actor: Actor,
    td: TensorDictBase,
    scores: Tensor,
    constraints: Constraints,
    epsilon: Tensor | float,
) -> Any:
    """Write an epsilon-greedy action and the values; return the mask that it was chosen under."""
    group, explores = actor.group, None
    if actor.validate and is_eager():
        _refuse_broken_values(group, td, scores.detach(), constraints)
    if not is_greedy():
        explores = torch.rand(*scores.shape[:-1], 1, device=scores.device) < epsilon
    masks = actor.branch_masks(td, constraints)
    choices, mask = best_choices(scores.detach(), group.branches, constraints, masks, explores)
    group.write_actions(td, Actions(scores[..., :0], choices))
    td.set(group.key("action_value"), scores)
    chosen_value = value_of(scores, choices, group.branches)
    td.set(group.key("chosen_action_value"), chosen_value.unsqueeze(-1))
    return mask


def _refuse_broken_values(
    group: Group, td: TensorDictBase, values: Tensor, constraints: Constraints
) -> None:
    """Raise if an agent that acts has NaN or +inf among the values of its allowed actions."""
    is_usable = values < math.inf
    if is_usable.all():
        return
    assert constraints.mask is not None
    broken = (~is_usable & constraints.mask & ~inactive_rows(group, td).unsqueeze(-1)).nonzero()
    if len(broken):
        *row, action = broken[0].tolist()
        raise broken_score("value", action, name_row(row), float(values[tuple(broken[0])]))


def value_of(values: Tensor, choices: Tensor, branches: tuple[int, ...]) -> Tensor:
    """The value of `[..., branches]` choices under `[..., sum(branches)]` values, as `[...]`."""
    if len(branches) == 1:
        return values.gather(-1, choices).squeeze(-1)
    return values.gather(-1, choices + branch_layout(branches, values.device)[1]).sum(-1)


def best_choices(
    values: Tensor,
    branches: tuple[int, ...],
    constraints: Constraints,
    masks: NextBranchMask | None,
    explores: Tensor | None = None,
) -> Path:
    """The best `[..., branches]` choices, and their mask. `constraints` have no empty row.

    Ties go to the lowest index. Where `explores`, `[..., 1]`, is True, the choice is uniform.
    `Dependent` functions cannot be searched, so under them each branch takes its best in turn.
    """
    assert constraints.mask is not None
    if masks is None and len(branches) == 1:
        return Path(_argmax(values, constraints.mask, explores).unsqueeze(-1), constraints.mask)
    if masks is None and len(branches) > _MOST_BRANCHES_WALKED and is_eager():
        return Path(
            _argmax_by_branch(values, constraints.mask, explores, branches), constraints.mask
        )
    if masks is not None and constraints.joint is not None and not masks.functions:
        joint = constraints.joint.flatten(-len(branches))
        tensors = [values, joint] if explores is None else [values, joint, explores]
        choices = in_chunks(partial(_best_combination, branches), *tensors)
        return Path(choices, masks.along(choices))
    by_branch = values.split(list(branches), -1)
    own = constraints.mask.split(list(branches), -1)
    return choose_branches(
        branches,
        masks or (lambda chosen: own[len(chosen)]),
        lambda branch, mask: _argmax(by_branch[branch], mask, explores),
    )


def _best_combination(
    branches: tuple[int, ...], values: Tensor, joint: Tensor, explores: Tensor | None = None
) -> Tensor:
    by_branch = values.split(list(branches), -1)
    best = best_combination(by_branch, lambda table: _argmax(table, joint, explores))
    return torch.stack(best, -1)


def _argmax(values: Tensor, mask: Tensor, explores: Tensor | None) -> Tensor:
    return _ranked(values, mask, explores).max(-1).indices


def _argmax_by_branch(
    values: Tensor, mask: Tensor, explores: Tensor | None, branches: tuple[int, ...]
) -> Tensor:
    ranked = _ranked(values, mask, explores)
    _, first, owner = branch_layout(branches, values.device)
    owners, shape = owner.expand_as(ranked), (*ranked.shape[:-1], len(branches))
    best = ranked.new_full(shape, -math.inf).scatter_reduce(-1, owners, ranked, "amax")
    size = len(owner)
    columns = torch.where(ranked == best[..., owner], torch.arange(size, device=owner.device), size)
    return columns.new_full(shape, size).scatter_reduce(-1, owners, columns, "amin") - first


def _ranked(values: Tensor, mask: Tensor, explores: Tensor | None) -> Tensor:
    """Values in which every allowed action is above every forbidden one."""
    if explores is not None:
        values = torch.where(explores, torch.rand(values.shape, device=values.device), values)
    # Several times faster than `where`. Made finite, an allowed -inf stays above the forbidden.
    ceiling = (mask.byte() - 0.5).mul_(math.inf)
    return torch.minimum(values.nan_to_num(nan=math.inf), ceiling)
