"""The model-side hook."""

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.envs import EnvBase

from torchspecs.actions.groups import Group, as_key, as_path, groups_of
from torchspecs.actions.limits import (
    Limits,
    keys_written,
    limit_keys,
    narrow,
    read_limits,
    settle_empty_rows,
    write_limits,
)
from torchspecs.actions.rules import Dependent, Rules, is_network, rules_by_group
from torchspecs.errors import SetupError


def _fresh(key: NestedKey) -> NestedKey:
    """The flag by which a `MaskHook` tells the policy after it that `key` is not last step's."""
    *prefix, name = as_path(key)
    return as_key([*prefix, f"_fresh_{name}"])


class Narrowing(nn.Module):
    """A model's hooks, sorted by group. Hooks that are modules move and save with it."""

    def __init__(self, env: EnvBase, hook: Rules) -> None:
        super().__init__()
        self.groups = groups_of(env)
        self.hooks = rules_by_group(hook, self.groups)
        functions = (rule.fn for rules in self.hooks.values() for rule in rules)
        owners: Iterator[Any] = (getattr(fn, "__self__", fn) for fn in functions)
        self.learned = nn.ModuleList(owner for owner in owners if is_network(owner))
        offered = set(env.observation_spec.keys(True))
        self.env_keys = [k for g in self.groups.values() for k in limit_keys(g) if k in offered]
        self.hook_keys = [
            key
            for name, group in self.groups.items()
            if self.hooks[name]
            for key in keys_written(group, self.hooks[name])
        ]
        # TorchRL carries entries that the env does not refresh into the next step, where what a
        # hook wrote is stale.
        self.stale_keys = set(self.hook_keys) - set(self.env_keys)

    def require_env_keys(self, group: Group, td: TensorDictBase) -> None:
        """Raise if `td` has lost a mask of the env's, which would then be ignored."""
        for key in limit_keys(group):
            if key in self.env_keys and td.get(key, None) is None:
                raise SetupError(
                    f"the tensordict has no {key!r}, which the env provides. Keep that entry in"
                    " transforms and buffers that select keys."
                )

    def given(self, group: Group, td: TensorDictBase) -> Limits:
        """The limits that `td` brings: the env's, and what a `MaskHook` has just written."""
        self.require_env_keys(group, td)
        keys = set(limit_keys(group))
        fresh = {key for key in keys - set(self.env_keys) if td.pop(_fresh(key), None) is not None}
        return read_limits(group, td, keys - self.stale_keys | fresh)

    def writes_too(self, key: NestedKey) -> None:
        """Note that the model writes `key` by some other way than a hook."""
        if key not in self.env_keys:
            self.stale_keys.add(key)

    def narrowed(self, group: Group, td: TensorDictBase, limits: Limits) -> Limits:
        """`limits`, cut by the group's hooks."""
        return narrow(group, td, limits, self.hooks[group.name], "hook")


class MaskHook(TensorDictModuleBase):
    """Narrows the env's mask from the model's side, in any `TensorDictSequential`.

    Put it in the policy that collects, and give an on-policy loss the actor without it: the
    stored mask is the one that was acted on.

    Args:
        env: The env, for its specs only.
        fn: `fn(td) -> mask`, `{group: fn}`, or a list of those.
    """

    def __init__(self, env: EnvBase, fn: Rules) -> None:
        super().__init__()
        self._narrowing = Narrowing(env, fn)
        if any(isinstance(r, Dependent) for rules in self._narrowing.hooks.values() for r in rules):
            raise SetupError(
                "a Dependent hook runs while the action is chosen. Pass it to the policy:"
                " ts.MaskedPolicy(env, mask_hook=ts.Dependent(fn))."
            )
        # A hook may read any observation, and TorchRL passes on only the keys that are declared.
        self.in_keys = list(env.observation_spec.keys(True, True))
        self.out_keys = list(self._narrowing.hook_keys)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write the narrowed mask of each group that has a hook."""
        narrowing = self._narrowing
        for name, group in narrowing.groups.items():
            if narrowing.hooks[name]:
                narrowing.require_env_keys(group, tensordict)
                keys = set(limit_keys(group))
                given = read_limits(group, tensordict, keys - narrowing.stale_keys)
                limits = narrowing.narrowed(group, tensordict, given)
                write_limits(group, tensordict, settle_empty_rows(group, tensordict, limits))
                for key in keys & narrowing.stale_keys:
                    tensordict.set(_fresh(key), torch.ones(group.leading_shape(tensordict)).bool())
        return tensordict
