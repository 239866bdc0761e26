"""The model-side hook."""

import secrets
from collections.abc import Iterator
from typing import Any

from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.envs import EnvBase

from torchspecs.errors import SetupError
from torchspecs.masks.constraints import (
    Constraints,
    idled,
    keys_written,
    narrow,
    read_constraints,
    resolve_empty_rows,
    write_constraints,
)
from torchspecs.masks.dead_agents import without_emptied_inactive
from torchspecs.masks.history import History, history_keys
from torchspecs.masks.rules import Dependent, Rules, is_network, rules_by_group
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.internals.stack import callers
from torchspecs.torchrl.masking.lost_mask import lost_mask
from torchspecs.torchrl.spec import spec_of


class MaskHooks(nn.Module):
    """A model's hooks, sorted by group. Hooks that are modules move and save with it."""

    idle = False

    def __init__(self, spec: Spec, hook: Rules) -> None:
        super().__init__()
        self.groups = dict(spec.groups) if hook is None else spec.groups_for_rules()
        self.idle = spec.masking.idle
        self.hooks = rules_by_group(hook, self.groups)
        functions = (rule.fn for rules in self.hooks.values() for rule in rules)
        owners: Iterator[Any] = (getattr(fn, "__self__", fn) for fn in functions)
        self.learned = nn.ModuleList(owner for owner in owners if is_network(owner))
        offered = set(spec.observation_spec.keys(True))
        self.env_keys = [k for g in self.groups.values() for k in g.limit_keys if k in offered]
        self.hook_keys = [
            key
            for name, group in self.groups.items()
            if self.hooks[name]
            for key in keys_written(group, self.hooks[name])
        ]
        # TorchRL carries entries that the env does not refresh into the next step, where what a
        # hook wrote is stale.
        self.stale_keys = set(self.hook_keys) - set(self.env_keys)

    def narrowed(
        self, group: Group, td: TensorDictBase, given: Constraints, validate: bool = True
    ) -> Constraints:
        """`given`, narrowed by the hooks. A row may be left empty."""
        constraints = narrow(group, td, given, self.hooks[group.name], "hook", validate)
        return (
            self.with_fallbacks(group, td, constraints, given)
            if self.hooks[group.name]
            else constraints
        )

    def with_fallbacks(
        self, group: Group, td: TensorDictBase, constraints: Constraints, given: Constraints
    ) -> Constraints:
        """Where a model leaves an idle branch or an inactive agent nothing, give it its action."""
        constraints = idled(group, constraints, given) if self.idle else constraints
        return without_emptied_inactive(group, td, constraints, given)

    def keys_of(self, group: Group) -> list[NestedKey]:
        """The keys of a group's limits once its hooks have run."""
        known = [*self.env_keys, *self.hook_keys, *([group.mask_key] if group.branches else [])]
        return [key for key in group.limit_keys if key in known]

    def require_env_keys(self, group: Group, td: TensorDictBase) -> None:
        """Raise if `td` has lost a mask of the env's, which would then be ignored."""
        for key in group.limit_keys:
            if key in self.env_keys and td.get(key, None) is None:
                advice = lost_mask(callers(EnvBase), group) or (
                    "Keep that entry in transforms and buffers that select keys."
                )
                raise SetupError(f"the tensordict has no {key!r}, which the env provides. {advice}")

    def constraints_from_env(self, group: Group, td: TensorDictBase) -> Constraints:
        """The limits of a state that no model has acted on."""
        self.require_env_keys(group, td)
        return read_constraints(group, td, set(group.limit_keys) - self.stale_keys)


class MaskHook(TensorDictModuleBase):
    """Narrows the env's mask from the model's side, in any `TensorDictSequential`.

    Put it in the policy that collects, and give an on-policy loss the actor without it: the
    stored mask is the one that was acted on.

    Args:
        env: The env, for its specs only.
        fn: `fn(td) -> mask`, `{group: fn}`, or a list of those.
    """

    def __init__(self, env: EnvBase | Spec, fn: Rules) -> None:
        super().__init__()
        spec = spec_of(env)
        self._narrowing = MaskHooks(spec, fn)
        if any(isinstance(r, Dependent) for rules in self._narrowing.hooks.values() for r in rules):
            raise SetupError(
                "a Dependent hook runs while the action is chosen. Pass it to the policy:"
                " ts.MaskedPolicy(env, mask_hook=ts.Dependent(fn))."
            )
        # A hook may read any observation, and TorchRL passes on only the keys that are declared.
        self.in_keys = list(spec.observation_spec.keys(True, True))
        self._observed = spec.tensor_keys
        self._start_history()

    def _start_history(self) -> None:
        narrowing, observed = self._narrowing, self._observed
        self._history = History(narrowing.groups.values(), observed, secrets.randbits(62) + 1)
        self._groups = [group for name, group in narrowing.groups.items() if narrowing.hooks[name]]
        records = (history_keys(k) for group in self._groups for k in narrowing.keys_of(group))
        self.out_keys = [*narrowing.hook_keys, *(key for keys in records for key in keys)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._observed = state.get("_observed", self.in_keys)  # The first release had none.
        self._start_history()  # A copy is another hook, with an id of its own.

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Write the narrowed mask of each group that has a hook."""
        td, narrowing = tensordict, self._narrowing
        for group in self._groups:
            narrowing.require_env_keys(group, td)
            own, given = self._history.read(group, td, narrowing.stale_keys)
            constraints = narrowing.narrowed(group, td, given)
            constraints = resolve_empty_rows(group, td, constraints)
            write_constraints(group, td, constraints)
            self._history.write(
                group, td, group.limit_keys, own, constraints, constraints, constraints
            )
        return td
