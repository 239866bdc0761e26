"""The transform that writes masks and enforces them."""

from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Composite, Unbounded
from torchrl.envs import EnvBase, Transform

from torchspecs.actions.groups import Group, groups_of, mask_spec
from torchspecs.actions.limits import (
    Limits,
    bounds_dtype,
    keys_written,
    limit_keys,
    narrow,
    read_limits,
    settle_empty_rows,
    write_limits,
)
from torchspecs.actions.rules import Bounds, Dependent, Rule, Rules, rules_by_group
from torchspecs.envs.registry import to_torchrl
from torchspecs.envs.wrapped import wrap
from torchspecs.errors import SetupError
from torchspecs.masking.legality import check_actions
from torchspecs.masking.random_actions import LiveState, MaskedActions, MaskNotes, mask_notes


def with_mask(
    env: Any, rule: Rules = None, *, on_illegal: Literal["raise", "ignore"] = "raise"
) -> EnvBase:
    """Give an env an action mask beside each discrete action, and enforce it.

    Args:
        env: A TorchRL env, or a raw Gymnasium, Gymnasium vector, PettingZoo, VMAS, ML-Agents or
            SMARTS env. A mask that it offers itself is adopted.
        rule: `fn(td) -> mask`, True where allowed; `{group: fn}`; or a list of those. It narrows
            the env's own mask. With neither, everything is allowed.
        on_illegal: "raise" stops an illegal action before the simulator moves. "ignore" turns off
            this wrapper's checks, for illegal actions and for agents with nothing allowed.

    Returns:
        A TorchRL env whose random actions obey the mask too.
    """
    if on_illegal not in ("raise", "ignore"):
        raise SetupError(f'on_illegal is {on_illegal!r}; expected "raise" or "ignore".')
    base = to_torchrl(env)
    return wrap(base, MaskTransform(base, rule, checked=on_illegal == "raise"))


class MaskTransform(Transform):
    """Narrows the limits of the env below it by its rules, and checks actions against them."""

    def __init__(self, env: EnvBase, rule: Rules, *, checked: bool) -> None:
        super().__init__()
        self.groups = groups_of(env)
        self.rules = rules_by_group(rule, self.groups)
        self.checked = checked
        below = mask_notes(env)
        self._dependent: dict[str, list[Rule]] = {
            name: [*below.dependent.get(name, []), *(r for r in rules if isinstance(r, Dependent))]
            for name, rules in self.rules.items()
        }
        offered = set(env.observation_spec.keys(True))
        self._native_keys = {k for g in self.groups.values() for k in limit_keys(g)} & offered
        self._keys = self._native_keys.union(
            *(keys_written(group, self.rules[name]) for name, group in self.groups.items())
        )
        self._unmasked = frozenset(
            name
            for name, group in self.groups.items()
            if (group.mask_key not in offered or name in below.unmasked)
            and all(isinstance(rule, Dependent | Bounds) for rule in self.rules[name])
        )
        self._stateless = not env.batch_locked
        self._reset_keys = list(env.reset_keys)
        self._live = LiveState()

    def _written(self, td: TensorDictBase, fresh: Tensor | None) -> TensorDictBase:
        """Write the limits into `td`. Envs that `fresh` leaves out keep those they had."""
        previous = self._live.td
        if fresh is None or fresh.all():
            fresh = previous = None
        # What the env below reports for the envs left out may be zeros, which no rule should see.
        state = td.copy() if previous is None else _merged(fresh, td, previous)
        for name, group in self.groups.items():
            limits = read_limits(group, state, self._native_keys)
            limits = narrow(group, state, limits, self.rules[name], "rule")
            if fresh is not None:
                old = limits if previous is None else read_limits(group, previous, self._keys)
                limits = Limits(*(_where(fresh, *pair) for pair in zip(limits, old, strict=True)))
            # Before the first full reset, the envs left out have no state to be stuck in.
            validate = self.checked and (fresh is None or previous is not None)
            limits = settle_empty_rows(group, state, limits, validate=validate)
            # Separate copies: neither the simulator nor the caller can refill the ones we check.
            write_limits(group, state, limits.cloned())
            write_limits(group, td, limits.cloned())
        self._live.td = state
        return td

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        marks = (tensordict.get(key, None) for key in self._reset_keys)
        fresh = next((mark for mark in marks if mark is not None), None)
        return self._written(tensordict_reset, _by_env(fresh, tensordict_reset))

    def _reset_on_native_autoreset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        return self._reset(tensordict, tensordict_reset)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        fresh = None if self._stateless else tensordict.get("_step", None)
        return self._written(next_tensordict, _by_env(fresh, next_tensordict))

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._inv_call(tensordict)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self.checked:
            state = tensordict if self._stateless or self._live.td is None else self._live.td
            for name, group in self.groups.items():
                limits = read_limits(group, state, self._keys)
                check_actions(group, tensordict, state, limits, self._dependent[name])
        return tensordict

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        for group in self.groups.values():
            for key in self._keys.intersection(limit_keys(group)):
                if group.prefix and group.prefix not in observation_spec.keys(True):
                    shape = (*observation_spec.shape, *group.agent_shape)
                    observation_spec[group.prefix] = Composite(shape=shape)
                leaf = _limit_spec(group, key).to(observation_spec.device)
                observation_spec[key] = leaf.expand((*observation_spec.shape, *leaf.shape))
        return observation_spec

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        return MaskedActions.of(action_spec, MaskNotes(self._live, self._dependent, self._unmasked))


def _limit_spec(group: Group, key: NestedKey) -> Any:
    if key == group.mask_key:
        return mask_spec([group])[key]
    if key == group.joint_key:
        return Binary(shape=torch.Size([*group.agent_shape, *group.branches]), dtype=torch.bool)
    shape = torch.Size([*group.agent_shape, group.spec.continuous_size, 2])
    return Unbounded(shape, dtype=bounds_dtype(group))


def _by_env(marks: Tensor | None, td: TensorDictBase) -> Tensor | None:
    return None if marks is None else marks.reshape(*td.batch_size, -1).any(-1)


def _where(fresh: Any, new: Any, old: Any) -> Any:
    if not isinstance(new, Tensor) or not isinstance(old, Tensor):
        return new
    return torch.where(fresh.reshape(fresh.shape + (1,) * (new.ndim - fresh.ndim)), new, old)


def _merged(fresh: Tensor | None, new: TensorDictBase, old: TensorDictBase) -> TensorDictBase:
    return new.apply(lambda value, before: _where(fresh, value, before), old, default=None)
