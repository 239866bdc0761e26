"""The transform that writes masks and enforces them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from numpy import ndarray
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torchrl.data import Binary, Composite, Unbounded
from torchrl.envs import EnvBase

from torchspecs.envs.arrays import ArrayEnv
from torchspecs.envs.registry import simulation_of
from torchspecs.kernels.branch_arrays import quick_tests
from torchspecs.masks.constraints import (
    Constraints,
    idled,
    keys_written,
    narrow,
    read_constraints,
    resolve_empty_rows,
    where_rows,
    write_constraints,
)
from torchspecs.masks.dead_agents import with_dead_at_rest, without_emptied_inactive
from torchspecs.masks.discovery.request import MaskRequest
from torchspecs.masks.history import Stage, constraints_at
from torchspecs.masks.legality import check_actions
from torchspecs.masks.rules import Bounds, Dependent, Rule, Rules, rules_by_group
from torchspecs.spec.actions import bounds_of
from torchspecs.spec.batch import as_path
from torchspecs.spec.groups import Group
from torchspecs.spec.native_form import NativeForm, simulator_forms
from torchspecs.torchrl.envs.wrapped import OnArrays, layers
from torchspecs.torchrl.masking.action_spec import CurrentState, MaskedActionSpec, mask_info
from torchspecs.torchrl.masking.adopted import FromPlace
from torchspecs.torchrl.masking.adoption import OwnMasks
from torchspecs.torchrl.masking.arrays import MaskArrays
from torchspecs.torchrl.masking.changed_bounds import BoundsGuard
from torchspecs.torchrl.masking.doubts import Guard
from torchspecs.torchrl.masking.key_order import groups_for_rules

# What TorchRL's transforms and recurrent modules carry from step to step, beside an env's state.
TRANSFORM_STATE = {"is_init", "step_count", "episode_reward"}
TRANSFORM_STATE |= {"recurrent_state", "recurrent_state_h", "recurrent_state_c"}


def state_keys(env: EnvBase) -> list[NestedKey]:
    """The entries that the innermost env declares as its state, and reads back at each step."""
    *_, base = layers(env)
    keys = base.full_state_spec.keys(True, True)
    keys = [key for key in keys if as_path(key)[-1] not in TRANSFORM_STATE]
    if keys and (workers := simulation_of(base).workers):
        with workers.sample() as worker:  # A batch also lists the state of its workers' transforms.
            return state_keys(worker)
    # ChessEnv declares its board even when it keeps the board itself.
    return [] if vars(base).get("stateful") else keys


class ResettingTransform(OnArrays):
    """A transform that needs to know which envs a reset applies to, and that sees every step."""

    def __init__(self, env: EnvBase) -> None:
        super().__init__()
        self._reset_keys = list(env.reset_keys)

    def after_reset(self, td: TensorDictBase, marks: Tensor | None) -> TensorDictBase:
        """Process the result of a reset. `marks` says which envs were reset; None means all."""
        raise NotImplementedError

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        marks = (tensordict.get(key, None) for key in self._reset_keys)
        return self.after_reset(tensordict_reset, next((m for m in marks if m is not None), None))

    _reset_on_native_autoreset = _reset

    def inv(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._inv_call(tensordict)


class MaskTransform(ResettingTransform):
    """Narrows the limits of the env below it by its rules, and checks actions against them.

    Attributes:
        current: The newest state, with private copies of its limits, which no caller can widen.
        limit_keys: The keys of the limits that it writes.
        adopted: By group, the env's own masks that are not yet beside their actions.
        guards: By group, what compares the actions with a mask that was not adopted.
    """

    def __init__(
        self, env: EnvBase, rule: Rules, request: MaskRequest, own: OwnMasks, *, checked: bool
    ) -> None:
        super().__init__(env)
        self.groups = groups_for_rules(env, request.mask_form)
        self.rules = rules_by_group(rule, self.groups)
        self.checked, self.current = checked, CurrentState()
        self.guards: dict[str, Guard | BoundsGuard] = {}
        self.has_deaths = simulation_of(env).has_deaths
        self.adopted, offered = own.adopted, set(env.observation_spec.keys(True))
        for name, adopted in own.adopted.items():
            offered.update(self.groups[name].limit_keys[: 1 + adopted.is_joint])
        self._native_keys = {k for g in self.groups.values() for k in g.limit_keys} & offered
        written = (keys_written(group, self.rules[name]) for name, group in self.groups.items())
        self.limit_keys = self._native_keys.union(*written)
        self._batch_locked, self._state_keys = env.batch_locked, state_keys(env)
        below = mask_info(env)
        dependent: dict[str, list[Rule]] = {
            name: [*below.dependent.get(name, []), *(r for r in rules if isinstance(r, Dependent))]
            for name, rules in self.rules.items()
        }
        unmasked = frozenset(
            name
            for name, group in self.groups.items()
            if (group.mask_key not in offered or name in below.unmasked or request.mask is False)
            and not (request.mask is False and below.sources.get(name))
            and all(isinstance(rule, Dependent | Bounds) for rule in self.rules[name])
        )
        stateless = not env.batch_locked or bool(self._state_keys)
        self._info = below.with_search(request, own.found, self.rules)._replace(
            current=self.current,
            dependent=dependent,
            unmasked=unmasked,
            stateless=stateless,
            mask_keys=tuple(group.mask_key for group in self.groups.values() if group.branches),
            native=self._native_forms(below.native or simulator_forms(env), own, request),
        )
        self.idle, self.mask_source = self._info.idle, self._info.source_text

    def _native_forms(
        self, below: Mapping[str, NativeForm], own: OwnMasks, request: MaskRequest
    ) -> dict[str, NativeForm]:
        forms = {}
        for name, rules in self.rules.items():
            form, adopted = below.get(name, NativeForm()), own.adopted.get(name)
            form = form.read_by(adopted.reader) if isinstance(adopted, FromPlace) else form
            forms[name] = form.masked(own.found.get(name), request, rules)
        return forms

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_newest": self.current.td}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["current"].td = state.pop("_newest")
        super().__setstate__(state)

    def layer_on(self, inner: ArrayEnv) -> ArrayEnv:
        return MaskArrays(inner, self)

    def dependent(self, group: Group) -> list[Rule]:
        """A group's `Dependent` rules, those of the env below included."""
        return self._info.dependent[group.name]

    def narrowed(self, group: Group, state: TensorDictBase) -> Constraints:
        """The limits that the env below gives in `state`, narrowed by the rules."""
        native = read_constraints(group, state, self._native_keys)
        constraints = narrow(group, state, native, self.rules[group.name], "rule", self.checked)
        constraints = idled(group, constraints, native) if self.idle else constraints
        if self.has_deaths:
            return with_dead_at_rest(group, state, constraints)
        return without_emptied_inactive(group, state, constraints, native)

    def _adopt(self, td: TensorDictBase, *, from_state: bool = False) -> None:
        """Put the env's own masks beside their actions."""
        for name, adopted in self.adopted.items():
            if adopted.in_state or not from_state:
                write_constraints(self.groups[name], td, adopted.constraints(self.groups[name], td))

    def _final_native_mask(self, group: Group, td: TensorDictBase) -> ndarray | None:
        """The env's own mask, if it is small and the only limit, and leaves no row empty."""
        alone = self._native_keys & {*group.limit_keys} == {group.mask_key}
        if self.rules[group.name] or self.has_deaths or not alone:
            return None
        mask = td.get(group.mask_key, None)
        ready = isinstance(mask, Tensor) and mask.dtype == torch.bool and group.branches
        tests = ready and mask.shape == group.mask_shape(td) and quick_tests(mask, group.branches)
        return mask.numpy() if tests and tests.none_is_empty(mask.numpy()) else None

    def _write_limits(self, td: TensorDictBase, marks: Tensor | None) -> TensorDictBase:
        """Write the limits into `td`. The envs that `marks` leaves out keep those they had."""
        self._adopt(td)
        fresh = None if marks is None else marks.reshape(*td.batch_size, -1).any(-1)
        previous = self.current.td
        if fresh is None or fresh.all():
            fresh = previous = None
        state = td.copy()
        if previous is not None:
            # The inner env may report zeros for the envs left out, which no rule should see.
            state = td.apply(partial(where_rows, fresh), previous, default=None)
        for group in self.groups.values():
            if previous is None and (mask := self._final_native_mask(group, td)) is not None:
                for holder in (state, td):
                    holder.set(group.mask_key, torch.from_numpy(mask.copy()))
                continue
            constraints = self.narrowed(group, state)
            if previous is not None:
                old = read_constraints(group, previous, self.limit_keys)
                constraints = Constraints(*map(partial(where_rows, fresh), constraints, old))
            # Before the first full reset, the envs left out have no state to be stuck in.
            validate = self.checked and (fresh is None or previous is not None)
            constraints = resolve_empty_rows(group, state, constraints, validate=validate)
            # Separate copies: neither the simulator nor the caller can refill the ones we check.
            write_constraints(group, state, constraints.cloned())
            write_constraints(group, td, constraints.cloned())
        if self._state_keys:  # The caller may edit these in place, to step from another state.
            state.update(state.select(*self._state_keys, strict=False).clone())
        self.current.advance(state)
        return td

    after_reset = _write_limits

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        marks = tensordict.get("_step", None) if self._batch_locked else None
        return self._write_limits(next_tensordict, marks)

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self.checked:
            state = self._state_stepped_from(tensordict)
            for group in self.groups.values():
                constraints = read_constraints(group, state, self.limit_keys)
                check_actions(group, tensordict, state, constraints, self.dependent(group))
            for name, guard in self.guards.items():
                if guard.look():
                    self.check_doubt(name, tensordict, state)
        return tensordict

    def check_doubt(self, name: str, actions: TensorDictBase, state: TensorDictBase) -> None:
        """Raise if what a group's guard has just seen forbids these actions."""
        constraints = read_constraints(self.groups[name], state, self.limit_keys)
        self.guards[name].check(actions, state, constraints)

    def _state_stepped_from(self, td: TensorDictBase) -> TensorDictBase:
        """The newest state, or for a stateless env the one in `td`, with the env's own limits."""
        newest = self.current.td
        if newest is not None and not self._info.stateless:
            return newest
        passed = td.copy()
        for group in self.groups.values():
            write_constraints(
                group, passed, constraints_at(group, td, Stage.STATE, self.limit_keys)
            )
        if not self._state_keys:
            return passed
        if newest is not None and _same_state(passed, newest, self._state_keys):
            return newest
        # The caller may have built or edited this state, so the rules are asked about it.
        self._adopt(passed, from_state=True)
        for group in self.groups.values():
            constraints = self.narrowed(group, passed)
            write_constraints(group, passed, resolve_empty_rows(group, passed, constraints))
        return passed

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        for group in self.groups.values():
            for key in self.limit_keys.intersection(group.limit_keys):
                group.add_spec(observation_spec, key, _limit_spec(group, key))
        return observation_spec

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        return MaskedActionSpec.of(action_spec, self._info)


def _limit_spec(group: Group, key: NestedKey) -> Any:
    if key == group.bounds_key:
        return Unbounded((group.spec.continuous_size, 2), dtype=bounds_of(group.spec).dtype)
    shape = group.branches if key == group.joint_key else [group.spec.mask_size]
    return Binary(shape=torch.Size(shape), dtype=torch.bool)


def _same_state(first: TensorDictBase, second: TensorDictBase, keys: list[NestedKey]) -> bool:
    pairs = ((td.get(key, None) for td in (first, second)) for key in keys)
    return first.batch_size == second.batch_size and all(
        one.equal(other) if isinstance(one, Tensor) else one.tolist() == other.tolist()
        for one, other in pairs
        if one is not None and other is not None
    )
