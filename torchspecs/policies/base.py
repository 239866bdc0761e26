"""What the stochastic and the value-based policy share: nets, hooks and the effective mask."""

import copy
from typing import Self

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase

from torchspecs._compat.torch import is_eager
from torchspecs.actions.groups import Group, pick_group
from torchspecs.actions.limits import Limits, narrow, settle_empty_rows
from torchspecs.actions.rules import Dependent, Rule, Rules
from torchspecs.errors import SetupError
from torchspecs.masking.random_actions import mask_notes
from torchspecs.policies.env_specs import EnvSpecs
from torchspecs.policies.group_net import GroupNet, Nets, group_nets
from torchspecs.policies.hook import Narrowing


def require_tensordict(value: object) -> None:
    """Raise if a policy is called as a plain network is."""
    if not isinstance(value, TensorDictBase):
        raise SetupError(
            f"a policy takes the env's root tensordict, which holds the mask; got a"
            f" {type(value).__name__}. Call it as policy(env.reset())."
        )


class PolicyBase(TensorDictModuleBase):
    """Holds one net a group and the hooks. It keeps the env's specs, never the env."""

    _env: EnvSpecs

    def __init__(
        self, env: EnvBase, net: Nets, mask_hook: Rules, output: str, *, validate: bool
    ) -> None:
        super().__init__()
        self._narrowing = Narrowing(env, mask_hook)
        # Not a submodule: an env is an nn.Module, but its `to` takes nothing but a device.
        self.__dict__["_env"] = EnvSpecs(env)
        self._groups = dict(self._narrowing.groups)
        self._nets = nn.ModuleList(group_nets(env, net, output))
        self._validate = validate
        of_env, self._unmasked = mask_notes(env).dependent, mask_notes(env).unmasked
        self._dependent: dict[str, list[Rule]] = {
            name: [*of_env.get(name, []), *(hook for hook in hooks if isinstance(hook, Dependent))]
            for name, hooks in self._narrowing.hooks.items()
        }
        for group in self._groups.values():
            declared = getattr(self._net(group).net, "out_keys", ())
            if group.mask_key in declared:
                self._narrowing.writes_too(group.mask_key)

    def _net(self, group: Group) -> GroupNet:
        return self._nets[list(self._groups).index(group.name)]  # type: ignore[return-value]

    def _written_keys(self, group: Group) -> list[NestedKey]:
        """The entries that `forward` writes for a group, beside its actions and limits."""
        raise NotImplementedError

    def _declare_keys(self) -> None:
        narrowing = self._narrowing
        reads: list[NestedKey] = []
        writes: list[NestedKey] = []
        for name, group in self._groups.items():
            net = self._net(group)
            limits = [group.mask_key] if group.branches else []
            limits += [
                key
                for key in (group.joint_key, group.bounds_key)
                if key in narrowing.env_keys + narrowing.hook_keys
            ]
            reads += [*net.in_keys, *(key for key in limits if key in narrowing.env_keys)]
            if narrowing.hooks[name] or self._dependent[name]:
                # These may read any observation, and TorchRL passes on only declared keys.
                reads += self._env.observation_spec.keys(True, True)
            writes += [*group.action_keys, *limits, *net.extra_keys, *self._written_keys(group)]
        self.in_keys, self.out_keys = list(dict.fromkeys(reads)), list(dict.fromkeys(writes))

    def _decide(self, group: Group, td: TensorDictBase, given: Limits) -> tuple[Tensor, Limits]:
        """The net's output, and the effective limits: `given`, cut by the hooks and the net."""
        limits = self._narrowing.narrowed(group, td, given)
        output, mask = self._net(group)(td, limits.mask)
        if mask is not limits.mask:
            if is_eager() and not torch.is_inference_mode_enabled():
                self._narrowing.writes_too(group.mask_key)  # Whether its out_keys say so or not.
            limits = narrow(group, td, limits._replace(mask=mask), (), "hook")
        return output, settle_empty_rows(group, td, limits, validate=self._validate)

    def for_group(self, group: NestedKey | None) -> Self:
        """This policy for one group alone, with the same parameters: what a stock loss takes."""
        chosen = pick_group(self._groups, group)
        if len(self._groups) == 1:
            return self
        view = copy.copy(self)
        view._modules = dict(self._modules)
        view._nets = nn.ModuleList([self._net(chosen)])
        view._groups = {chosen.name: chosen}
        view._declare_keys()
        return view
