"""The stochastic actor."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch.distributions import Distribution
from torchrl.envs import EnvBase, ExplorationType, exploration_type

from torchspecs._compat.torch import is_eager
from torchspecs.actions.groups import Group, as_path, pick_group
from torchspecs.actions.limits import (
    Limits,
    all_allowed,
    read_limits,
    settle_empty_rows,
    write_limits,
)
from torchspecs.actions.rules import Rules
from torchspecs.distributions.dependent import DependentCategorical, Path
from torchspecs.policies.action_distribution import ActionDistribution
from torchspecs.policies.base import PolicyBase, require_tensordict
from torchspecs.policies.group_net import Nets

_GREEDY = (
    ExplorationType.DETERMINISTIC,
    ExplorationType.MODE,
    ExplorationType.MEAN,
    ExplorationType.MEDIAN,
)


class MaskedPolicy(PolicyBase):
    """A stochastic actor for every group of an env, which never picks a forbidden action.

    It writes the action, `"action_log_prob"` and the mask that it acted under. It samples unless
    TorchRL's exploration type is a deterministic one; then it is greedy.

    Args:
        env: The env, for its specs only.
        net: A module from the observation to logits, a tensordict module that writes `"logits"`
            beside the action, or `{group: net}`. By default an MLP that fits the specs. Continuous
            dimensions take two more outputs each, after the logits: locations, then spreads. A
            tensordict module that writes the mask key counts as a hook.
        mask_hook: `fn(td) -> mask`, `{group: fn}` or a list of those, which narrow the env's mask.
        validate_args: With False nothing waits on tensor values, and an agent with nothing allowed
            counts as having everything allowed.
    """

    def __init__(
        self, env: EnvBase, net: Nets = None, *, mask_hook: Rules = None, validate_args: bool = True
    ) -> None:
        super().__init__(env, net, mask_hook, "logits", validate=validate_args)
        self._declare_keys()

    def _written_keys(self, group: Group) -> list[NestedKey]:
        is_dependent = (
            self._dependent[group.name]
            or group.joint_key in self._narrowing.env_keys + self._narrowing.hook_keys
        )
        return [group.key("action_log_prob"), *([_record_key(group)] if is_dependent else [])]

    @property
    def log_prob_keys(self) -> list[NestedKey]:
        """Each group's log-probability key. TorchRL's losses read this."""
        return [group.key("action_log_prob") for group in self._groups.values()]

    @property
    def dist_sample_keys(self) -> list[Any]:
        """Each group's action key, or its list of them. TorchRL's losses read this."""
        return [_sample_key(group) for group in self._groups.values()]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Choose an action for every group."""
        require_tensordict(tensordict)
        greedy = exploration_type() in _GREEDY
        for group in self._groups.values():
            self._act(group, tensordict, greedy=greedy)
        return tensordict

    def _act(self, group: Group, td: TensorDictBase, *, greedy: bool) -> None:
        def pick(distribution: Any) -> Any:
            return distribution and (distribution.mode if greedy else distribution.sample())

        given = _undoing_own_choice(group, td, self._narrowing.given(group, td))
        output, limits = self._decide(group, td, given)
        dependent = self._dependent[group.name]
        # The stored log-probability is a record; gradients come from get_dist.
        output = output.detach()
        dist = ActionDistribution(group, td, output, limits, dependent, validate=self._validate)
        if isinstance(dist.discrete, DependentCategorical):
            path = dist.discrete.take(pick)
            assert limits.mask is not None
            record = torch.stack([limits.mask, path.mask], dim=-2)
            td.set(_record_key(group), record)
            discrete, limits = path.choices, limits._replace(mask=record.select(-2, 1))
        else:
            discrete = pick(dist.discrete)
        actions = dist.as_actions(pick(dist.continuous), discrete)
        write_limits(group, td, limits)
        group.write_actions(td, actions)
        td.set(group.key("action_log_prob"), dist.flat_log_prob(actions))

    def get_dist(self, tensordict: TensorDictBase, group: NestedKey | None = None) -> Distribution:
        """A group's distribution under the masks stored in `tensordict`, which stays as it is.

        No hook runs again, and a mask that the net writes again is discarded, so a stored action
        gets the log-probability that it was sampled with. Name `group` where there are several.
        """
        chosen, td = pick_group(self._groups, group), tensordict.copy()
        limits, taken = _before_choosing(chosen, td, self._stored_limits(chosen, td))
        output, _ = self._net(chosen)(td, limits.mask)
        dependent = self._dependent[chosen.name]
        if dependent or limits.joint is not None:
            # These masks are read again at each call, long after the caller may have refilled them.
            limits = limits.cloned()
        limits = settle_empty_rows(chosen, td, limits, validate=self._validate)
        return ActionDistribution(
            chosen, td, output, limits, dependent, taken, validate=self._validate
        ).simplest()

    def _stored_limits(self, group: Group, td: TensorDictBase) -> Limits:
        self._narrowing.require_env_keys(group, td)
        limits = read_limits(group, td)
        if limits.mask is None and group.branches:
            return limits._replace(mask=all_allowed(group, td))
        return limits


def _record_key(group: Group) -> NestedKey:
    """Where a dependent action keeps its mask from before the choice, and from along it."""
    return group.key("mask_before_after")


def _undoing_own_choice(group: Group, td: TensorDictBase, limits: Limits) -> Limits:
    """Lets a policy act twice on one tensordict without being held to its first dependent action.

    Equal values would not prove that the state is the same; the very tensor, unchanged, does.
    """
    record = td.get(_record_key(group), None)
    if record is None or limits.mask is None or not is_eager() or record.is_inference():
        return limits
    untouched = record._version == 0 and limits.mask._base is record
    return limits._replace(mask=record.select(-2, 0)) if untouched else limits


def _before_choosing(
    group: Group, td: TensorDictBase, limits: Limits
) -> tuple[Limits, Path | None]:
    """The limits from before the stored dependent action, if there is one, and its path."""
    record = td.get(_record_key(group), None)
    if record is None or limits.mask is None or td.get(group.action_keys[0], None) is None:
        return limits, None
    before, after = record.unbind(-2)
    # TorchRL carries the record into the next step, where it no longer matches the mask.
    current = (after == limits.mask).all(-1, keepdim=True)
    if not current.any():
        return limits, None
    taken = Path(torch.where(current, group.read_actions(td).discrete, -1), limits.mask.clone())
    return limits._replace(mask=torch.where(current, before, limits.mask)), taken


def _sample_key(group: Group) -> Any:
    nested = all(as_path(key)[len(group.prefix)] == "action" for key in group.action_keys)
    if nested:
        return group.key("action")
    return group.action_keys[0] if len(group.action_keys) == 1 else list(group.action_keys)
