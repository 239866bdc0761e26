"""A model's hooks, and which of a state's constraints they start from."""

from collections.abc import Collection
from typing import cast

from torch import nn
from torchrl.envs import EnvBase

from torchspecs.errors import SetupError
from torchspecs.masks.constraints import Constraints, idled, keys_written, narrow, read_constraints
from torchspecs.masks.dead_agents import without_emptied_inactive
from torchspecs.masks.history import fresh_key
from torchspecs.masks.rules import Rules, is_network, rules_by_group
from torchspecs.spec.batch import Batch, Key
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.internals.stack import callers
from torchspecs.torchrl.masking.lost_mask import lost_mask


class MaskHooks(nn.Module):
    """A model's hooks, sorted by group. Hooks that are modules move and save with it.

    Attributes:
        env_keys: The constraints that the env writes anew in each state.
        hook_keys: Those that the hooks write.
        stale_keys: Those that the model writes and the env does not. TorchRL carries them into the
            next state, where they count only if they have a `fresh_key`.
    """

    def __init__(self, spec: Spec, hook: Rules) -> None:
        super().__init__()
        self.groups = dict(spec.groups) if hook is None else spec.groups_for_rules()
        self.idle = spec.masking.idle
        self.hooks = rules_by_group(hook, self.groups)
        functions = [rule.fn for rules in self.hooks.values() for rule in rules]
        owners = [getattr(function, "__self__", function) for function in functions]
        self.learned = nn.ModuleList(cast(nn.Module, one) for one in owners if is_network(one))
        offered = set(spec.observation_spec.keys(True))
        self.env_keys: list[Key] = []
        self.hook_keys: list[Key] = []
        for name, group in self.groups.items():
            self.env_keys += [key for key in group.limit_keys if key in offered]
            if self.hooks[name]:
                self.hook_keys += keys_written(group, self.hooks[name])
        self.stale_keys = set(self.hook_keys).difference(self.env_keys)

    def note_written(self, keys: Collection[Key]) -> None:
        """Count these constraints, too, as written by the model."""
        self.stale_keys.update(set(keys).difference(self.env_keys))

    def keys_of(self, group: Group) -> list[Key]:
        """The keys of a group's constraints once its hooks have run."""
        known = [*self.env_keys, *self.hook_keys]
        if group.branches:
            known.append(group.mask_key)
        return [key for key in group.limit_keys if key in known]

    def require_env_keys(self, group: Group, state: Batch) -> None:
        """Raise if `state` has lost a constraint of the env's, which would then be ignored."""
        for key in self.env_keys:
            if state.get(key, None) is None and key in group.limit_keys:
                advice = lost_mask(callers(EnvBase), group) or (
                    "Keep that entry in transforms and buffers that select keys."
                )
                raise SetupError(f"the tensordict has no {key!r}, which the env provides. {advice}")

    def constraints_from_env(self, group: Group, state: Batch) -> Constraints:
        """The constraints in `state`, less those that are left over from the step before."""
        self.require_env_keys(group, state)
        if not self.stale_keys:
            return read_constraints(group, state)
        keys = [
            key
            for key in group.limit_keys
            if key not in self.stale_keys or state.get(fresh_key(key), None) is not None
        ]
        return read_constraints(group, state, keys)

    def narrowed(
        self, group: Group, state: Batch, given: Constraints, validate: bool = True
    ) -> Constraints:
        """`given`, narrowed by the hooks. A row may be left empty."""
        hooks = self.hooks[group.name]
        if not hooks and given.mask is not None and given.joint is None:
            return given
        constraints = narrow(group, state, given, hooks, "hook", validate)
        return self.with_fallbacks(group, state, constraints, given) if hooks else constraints

    def with_fallbacks(
        self, group: Group, state: Batch, constraints: Constraints, given: Constraints
    ) -> Constraints:
        """Where a model leaves an idle branch or an inactive agent nothing, give it its action."""
        if self.idle:
            constraints = idled(group, constraints, given)
        return without_emptied_inactive(group, state, constraints, given)
