"""The stochastic policy."""

from contextlib import nullcontext
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torch.distributions import Distribution
from torchrl.envs import EnvBase

from torchspecs._compat.torch import is_eager
from torchspecs.distributions.branch_order import Path
from torchspecs.errors import SetupError
from torchspecs.masks.constraints import Constraints, all_allowed
from torchspecs.masks.history import Stage, rewound
from torchspecs.masks.rules import Rules
from torchspecs.networks.modes import batch_norms, has_statistics, tracks_statistics
from torchspecs.policy.action_distribution import ActionDistribution
from torchspecs.policy.actor import Actor
from torchspecs.policy.base import actor_of, is_greedy
from torchspecs.policy.carry import CarryingPolicy
from torchspecs.policy.group_net import Nets
from torchspecs.policy.quick import quick_actor
from torchspecs.spec.batch import as_path
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec


class MaskedPolicy(CarryingPolicy):
    """A stochastic actor for every group of an env, which never picks a forbidden action.

    It writes the action, `"action_log_prob"` and the mask that it acted under. It samples unless
    TorchRL's exploration type is a deterministic one; then it is greedy. The net runs in eval mode,
    so that a stored action gets its log-probability again.

    Args:
        env: The env, for its specs only.
        net: A module from the observation to logits, a tensordict module that writes `"logits"`
            beside the action, or `{group: net}`. By default an MLP that fits the specs. Continuous
            dimensions take two more outputs each, after the logits: locations, then spreads. A
            tensordict module that writes a mask or bounds counts as a hook.
        mask_hook: `fn(td) -> mask`, `{group: fn}` or a list of those, which narrow the env's mask.
        recurrent: "gru" or "lstm" gives the default network a memory, with one state per agent.
        validate_args: False skips the checks that force a GPU sync. An agent with no allowed
            action may then take any.
    """

    def __init__(
        self,
        env: EnvBase | Spec,
        net: Nets = None,
        *,
        mask_hook: Rules = None,
        recurrent: str | None = None,
        validate_args: bool = True,
    ) -> None:
        super().__init__(env, net, mask_hook, "logits", recurrent, validate=validate_args)

    def _written_keys(self, group: Group) -> list[NestedKey]:
        return [group.log_prob_key]

    @property
    def log_prob_keys(self) -> list[NestedKey]:
        """Each group's log-probability key. TorchRL's losses read this."""
        return [actor.group.log_prob_key for actor in self._actors.values()]

    @property
    def dist_sample_keys(self) -> list[Any]:
        """Each group's action key, or its list of them. TorchRL's losses read this."""
        return [_sample_key(actor.group) for actor in self._actors.values()]

    def _act(self, actor: Actor, td: TensorDictBase) -> None:
        is_stock = type(self)._choose is MaskedPolicy._choose and is_eager()
        if not (is_stock and quick_actor(actor).act(td, greedy=is_greedy())):
            with actor.net.in_eval_mode():
                super()._act(actor, td)

    def _choose(
        self, actor: Actor, td: TensorDictBase, scores: Tensor, constraints: Constraints
    ) -> Any:
        return choose_action(actor, td, scores, constraints)

    def get_dist(self, tensordict: TensorDictBase, group: NestedKey | None = None) -> Distribution:
        """A group's distribution under the masks stored in `tensordict`, which stays as it is.

        No hook runs again, and a mask that the net writes again is discarded, so a stored action
        gets the log-probability that it was sampled with. Name `group` where there are several.
        On a demonstration, an action with no `"action_log_prob"`, the net stays in its own mode.
        """
        actor, td = actor_of(self, group), tensordict.copy()
        if self.env_missions is not None:
            td = self.env_missions.seen(td)
        constraints, taken = actor.stored_constraints(td), None
        if constraints.mask is None and actor.group.branches:
            constraints = constraints._replace(mask=all_allowed(actor.group, td))
        joint_key = actor.group.joint_key
        if (
            constraints.joint is None
            and joint_key in actor.limit_keys
            and _was_drawn(actor.group, td)
        ):
            raise SetupError(
                f"the tensordict has no {joint_key!r}, which the action was drawn under, so its"
                " entropy would be wrong. Keep that entry in transforms and buffers that select"
                " keys."
            )
        if actor.dependent or constraints.joint is not None:
            # Copies: these masks are read at each call, after the caller may have refilled them.
            constraints, taken = _before_the_draw(actor, td, constraints.cloned())
        if not (is_imitating := _is_demonstration(actor.group, td)):
            _refuse_batch_statistics(actor)
        with nullcontext() if is_imitating else actor.net.in_eval_mode():
            scores, _ = actor.net(td, constraints.mask)
        constraints = actor.resolve(td, constraints)
        masks = actor.branch_masks(td, constraints)
        dist = ActionDistribution(
            actor.group, scores, constraints, masks, taken, validate=actor.validate
        )
        if taken and actor.dependent and _was_drawn(actor.group, td):
            dist.note_draw(actor.group.read_actions(td), td.get(actor.group.log_prob_key))
        return dist.simplest()


def _refuse_batch_statistics(actor: Actor) -> None:
    """Raise for a BatchNorm layer that counts on the statistics of the batch."""
    if actor.net.is_built_in or not is_eager():
        return
    for layer in batch_norms(actor.net.net):
        if not tracks_statistics(layer) or (layer.training and not has_statistics(layer)):
            name = next(name for name, part in actor.net.net.named_modules() if part is layer)
            raise SetupError(
                f"the net's {type(layer).__name__} layer {name!r} has no running statistics. With"
                " those of the batch, a stored action would not get its log-probability again."
                " Use nn.LayerNorm in its place, or fit the layer first by calling the net itself"
                " on observations. To imitate, pass the action without a log-probability:"
                f" get_dist(batch.exclude({actor.group.log_prob_key!r}))."
            )


def choose_action(
    actor: Actor, td: TensorDictBase, scores: Tensor, constraints: Constraints
) -> Any:
    """Write an action and its log-probability, and return the mask that it was chosen under."""
    group, masks = actor.group, actor.branch_masks(td, constraints)
    # The stored log-probability is a record; gradients come from get_dist.
    dist = ActionDistribution(group, scores.detach(), constraints, masks, validate=actor.validate)
    actions, mask = dist.choose(greedy=is_greedy())
    group.write_actions(td, actions)
    td.set(group.log_prob_key, dist.flat_log_prob(actions))
    return mask


def _was_drawn(group: Group, td: TensorDictBase) -> bool:
    """Whether `td` holds an action that a stochastic policy chose."""
    return all(td.get(key, None) is not None for key in (group.log_prob_key, group.action_keys[0]))


def _is_demonstration(group: Group, td: TensorDictBase) -> bool:
    """Whether `td` holds an action with no log-probability for the policy to match."""
    has_action = td.get(group.action_keys[0], None) is not None
    return has_action and td.get(group.log_prob_key, None) is None


def _before_the_draw(
    actor: Actor, td: TensorDictBase, constraints: Constraints
) -> tuple[Constraints, Path | None]:
    """The limits from before the stored dependent action, if there is one, and its path."""
    group = actor.group
    assert constraints.mask is not None
    before, fits = rewound(group, td, group.mask_key, constraints.mask, Stage.POLICY_HOOKS)
    if fits is None and _was_drawn(group, td):  # A buffer has dropped the history.
        path = Path(group.read_actions(td).discrete, constraints.mask)
        return constraints._replace(mask=actor.mask_before_draw(td, constraints)), path
    if fits is None or td.get(group.action_keys[0], None) is None or not fits.any():
        return constraints, None
    choices = torch.where(fits.unsqueeze(-1), group.read_actions(td).discrete, -1)
    return constraints._replace(mask=before), Path(choices, constraints.mask)


def _sample_key(group: Group) -> Any:
    nested = all(as_path(key)[len(group.prefix)] == "action" for key in group.action_keys)
    if nested:
        return group.key("action")
    return group.action_keys[0] if len(group.action_keys) == 1 else list(group.action_keys)
