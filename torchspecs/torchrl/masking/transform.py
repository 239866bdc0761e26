"""The mask layer for a TorchRL env: builds it from the env's specs, and ties random draws to it."""

from collections.abc import Iterable, Mapping

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite
from torchrl.envs import Compose, EnvBase, GymLikeEnv, Transform

from torchspecs.envs.registry import simulation_of
from torchspecs.masks.discovery.request import Found, MaskRequest
from torchspecs.masks.layer import CurrentState, GroupMask, MaskLayer, OwnMask
from torchspecs.masks.legality import ADVICE
from torchspecs.masks.rules import Bounds, Dependent, Rules, rules_by_group
from torchspecs.spec.batch import Key, as_path
from torchspecs.spec.groups import Group
from torchspecs.spec.native_form import NativeForm
from torchspecs.torchrl.envs.adapter_env import AdapterEnv
from torchspecs.torchrl.envs.native_forms import simulator_forms
from torchspecs.torchrl.envs.transform import LayerTransform
from torchspecs.torchrl.envs.wrapped import each_transform, innermost
from torchspecs.torchrl.internals.stack import callers
from torchspecs.torchrl.masking.action_spec import MaskedActionSpec, MaskInfo, mask_info
from torchspecs.torchrl.masking.adopted import FromEntries, FromPlace
from torchspecs.torchrl.masking.adoption import Searched
from torchspecs.torchrl.masking.key_order import groups_for_rules
from torchspecs.torchrl.masking.lost_mask import lost_mask

# What TorchRL's transforms and recurrent modules carry from step to step, beside an env's state.
TRANSFORM_STATE = {"is_init", "step_count", "episode_reward"}
TRANSFORM_STATE |= {"recurrent_state", "recurrent_state_h", "recurrent_state_c"}
# Where a policy with `recurrent=` leaves its memory for the next step, in each group.
CARRY = "recurrent_carry"
# A flag beside it. Clearing it tells the policy that this env will clear the carry too.
UNSEEN = "recurrent_carry_is_unseen"


def state_keys(env: EnvBase) -> list[Key]:
    """The entries that the innermost env declares as its state, and reads back at each step."""
    base = innermost(env)
    keys = base.full_state_spec.keys(True, True)
    keys = [key for key in keys if as_path(key)[-1] not in TRANSFORM_STATE]
    workers = simulation_of(base).workers
    if keys and workers:
        with workers.sample() as worker:  # A batch also lists the state of its workers' transforms.
            return state_keys(worker)
    # ChessEnv declares its board even when it keeps the board itself.
    return [] if vars(base).get("stateful") else keys


class MaskTransform(LayerTransform):
    """What `with_mask` puts around `env`, given what its search found.

    Attributes:
        rules: By group, those of this `with_mask`.
    """

    layer: MaskLayer

    def __init__(
        self,
        env: EnvBase,
        rule: Rules,
        request: MaskRequest,
        searched: Mapping[str, Searched],
        *,
        checked: bool,
    ) -> None:
        groups = groups_for_rules(env, request.mask_form)
        rules = rules_by_group(rule, groups)
        below = mask_info(env)
        found = {name: one.found for name, one in searched.items()}
        info = below.with_search(request, found, rules)
        has_deaths = simulation_of(env).has_deaths

        masks = []
        for name, group in groups.items():
            offered, reader = _own_limits(env, group, searched.get(name))
            dependent = list(below.dependent.get(name, []))
            dependent += [one for one in rules[name] if isinstance(one, Dependent)]
            masks.append(
                GroupMask(group, offered, reader, rules[name], dependent, info.idle, has_deaths)
            )
        declared_state = state_keys(env)
        stateless = not env.batch_locked or bool(declared_state)
        layer = MaskLayer(
            masks,
            CurrentState(),
            checked=checked,
            stateless=stateless,
            state_keys=declared_state,
            advise=_advice,
        )

        super().__init__(layer, env)
        self.rules = rules
        self._info = info._replace(
            current=layer.current,
            dependent={mask.group.name: list(mask.dependent) for mask in masks},
            unmasked=frozenset(m.group.name for m in masks if _allows_all(m, below, request)),
            stateless=stateless,
            needs_names={name: group.needs_names for name, group in groups.items()},
            mask_keys=tuple(group.mask_key for group in groups.values() if group.branches),
            native=_native_forms(masks, below.native or simulator_forms(env), found, request),
        )
        self.mask_source = self._info.source_text
        self._carry_keys = [group.key(CARRY) for group in groups.values()]
        self._unseen_keys = [group.key(UNSEEN) for group in groups.values()]
        self._carries: dict[Key, Tensor] = {}
        # TorchRL's `GymWrapper` hands on the simulator's own arrays, which it may refill.
        lends = isinstance(innermost(env), GymLikeEnv)
        self._lent_keys = list(env.observation_spec.keys(True, True)) if lends else []

    def transform_action_spec(self, action_spec: Composite) -> Composite:
        return MaskedActionSpec.of(action_spec, self._info)

    # TorchRL zeroes a policy's entries when it resets some envs, but keeps them when it resets all,
    # and it shows a reset none of them. So the carries of the last step are cleared here.

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        self._carries = {key: tensordict[key] for key in self._carry_keys if key in tensordict}
        if self._carries:
            _clear(tensordict[key] for key in self._unseen_keys if key in tensordict)
            done = next_tensordict.get("done", None)
            if done is not None and done.all():
                _clear(self._carries.values())
        return super()._step(tensordict, self._with_own_copies(next_tensordict))

    def _reset(
        self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        first = super()._reset(tensordict, self._with_own_copies(tensordict_reset))
        if self._carries and self.envs_to_reset(tensordict) is None:
            _clear(self._carries.values())
            passed = () if tensordict is None else tensordict.keys(True)
            if any(key in passed for key in (*self._reset_keys, *self._carries)):
                # The caller goes on with its own tensordict, whose carries may be copies.
                first.update(self._carries, clone=True)
            self._carries = {}
        return first

    def _with_own_copies(self, state: TensorDictBase) -> TensorDictBase:
        for key in self._lent_keys:
            value = state.get(key, None)
            if isinstance(value, Tensor):
                state.set(key, value.clone())
        return state


def _clear(entries: Iterable[Tensor]) -> None:
    """In place, which also reaches through a `SerialEnv`."""
    with torch.inference_mode():  # They may have been made in it.
        for entry in entries:
            entry.zero_()


def _own_limits(
    env: EnvBase, group: Group, searched: Searched | None
) -> tuple[set[Key], OwnMask | None]:
    """The keys of the limits that `env` gives a group, and what reads them if they need that."""
    offered = set(group.limit_keys).intersection(env.observation_spec.keys(True))
    if searched and searched.adopted:
        offered.add(group.mask_key)
        if searched.adopted.is_joint:
            offered.add(group.joint_key)
        return offered, searched.adopted
    base = innermost(env)
    is_plain_adapter = isinstance(base, AdapterEnv) and base.is_plain()
    is_ours = is_plain_adapter and all(isinstance(t, LayerTransform) for t in each_transform(env))
    return offered, None if is_ours else FromEntries(offered)


def _allows_all(mask: GroupMask, below: MaskInfo, request: MaskRequest) -> bool:
    """Whether a group's "action_mask" is always all True."""
    name = mask.group.name
    if not all(isinstance(rule, Dependent | Bounds) for rule in mask.rules):
        return False
    if request.mask is False:
        return not below.sources.get(name)
    return mask.group.mask_key not in mask.offered or name in below.unmasked


def _native_forms(
    masks: list[GroupMask],
    below: Mapping[str, NativeForm],
    found: Mapping[str, Found],
    request: MaskRequest,
) -> dict[str, NativeForm]:
    forms = {}
    for mask in masks:
        name = mask.group.name
        form = below.get(name, NativeForm())
        if isinstance(mask.own, FromPlace):
            form = form.read_by(mask.own.reader)
        forms[name] = form.masked(found.get(name), request, list(mask.rules))
    return forms


def _advice(group: Group) -> str:
    """How to avoid an illegal action, for which the transforms above the check may be to blame."""
    for transform in callers(Transform):
        if not isinstance(transform, Compose | LayerTransform):
            return (
                f"{type(transform).__name__} took this step by itself. Leave that transform out, or"
                " make it choose under the mask of each state that it steps from."
            )
    lost = lost_mask(callers(EnvBase), group) if group.branches else None
    return lost or ADVICE
