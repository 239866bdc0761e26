"""The action spec of a masked env, whose random draws are legal."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torchrl.data import Composite, TensorSpec
from torchrl.envs import EnvBase

from torchspecs.distributions.branch_order import choose_branches
from torchspecs.masks.constraints import narrow, resolve_empty_rows, spec_bounds
from torchspecs.masks.dependent import NextBranchMask
from torchspecs.masks.discovery.request import Found, MaskRequest, Suspect
from torchspecs.masks.history import constraints_before_draw
from torchspecs.masks.layer import CurrentState
from torchspecs.masks.rules import Rule
from torchspecs.spec.actions import Actions
from torchspecs.spec.batch import Batch
from torchspecs.spec.branches import draw_allowed, draw_within
from torchspecs.spec.groups import Group, groups_in
from torchspecs.spec.native_form import NativeForm
from torchspecs.spec.tensordicts import as_batch, as_tensordict
from torchspecs.torchrl.internals.core import ExtendedComposite, tensordict_being_filled

RULE = "rule"


class MaskInfo(NamedTuple):
    """What a legal draw needs beyond the action's shape.

    It is part of the action spec because TorchRL draws random actions from copies of that spec,
    and because specs are all that the workers of a batched env send back.

    Attributes:
        dependent: The `Dependent` rules, by group.
        unmasked: The groups whose mask always allows everything.
        stateless: Whether a step starts from the tensordict that is passed.
        mask_keys: The keys of the masks.
        sources: By group, where its limits come from: the env's own mask, then "rule".
        suspects: What looks like a mask, for each group that has none.
        search: The `mask` and `mask_form` with which the env was searched.
        idle: Whether an empty branch takes action 0.
        native: By group, the simulator's own forms, for `policy.act`.
        needs_names: By group, whether Gymnasium may have sorted the parts of its action.
    """

    current: CurrentState | None = None
    dependent: Mapping[str, list[Rule]] = {}
    unmasked: frozenset[str] = frozenset()
    stateless: bool = False
    mask_keys: tuple[NestedKey, ...] = ()
    sources: Mapping[str, tuple[str, ...]] = {}
    suspects: Mapping[str, tuple[Suspect, ...]] = {}
    search: tuple[str | int | None, str | None] = (None, None)
    idle: bool = False
    native: Mapping[str, NativeForm] = {}
    needs_names: Mapping[str, bool] = {}

    def with_search(
        self, request: MaskRequest, found: Mapping[str, Found], rules: Mapping[str, list[Rule]]
    ) -> "MaskInfo":
        """With the sources that one more `with_mask` adds."""
        sources = {}
        suspects = {}
        for name, own in rules.items():
            new = found.get(name, Found())
            texts = (*self.sources.get(name, ()), new.source, RULE if own else None)
            sources[name] = tuple(dict.fromkeys(filter(None, texts)))
            if not sources[name]:
                suspects[name] = new.suspects if name in found else self.suspects.get(name, ())
        search = search_key(request) if found else self.search
        idle = request.idle_branches
        return self._replace(
            sources=sources, suspects=suspects, search=search, idle=self.idle or idle
        )

    @property
    def has_own_mask(self) -> bool:
        return any(text != RULE for texts in self.sources.values() for text in texts)

    @property
    def source_text(self) -> str | None:
        """The sources in words. Groups are named only if theirs differ."""
        texts = {name: " and ".join(some) for name, some in self.sources.items()}
        if len(set(texts.values())) < 2:
            return next(iter(texts.values()), None) or None
        return "; ".join(f"{name}: {text or 'no mask'}" for name, text in texts.items())


def search_key(request: MaskRequest) -> tuple[str | int | None, str | None]:
    """`request.search` as plain data, since specs are pickled: a function is its id."""
    return id(request.mask) if callable(request.mask) else request.mask, request.mask_form


def mask_info(env: EnvBase) -> MaskInfo:
    """The `MaskInfo` of an env; an empty one if it does not come from `with_mask`."""
    spec = env.full_action_spec
    return spec.extra if isinstance(spec, MaskedActionSpec) else MaskInfo()


class MaskedActionSpec(ExtendedComposite):
    """A full action spec that draws among the allowed actions, as does each spec inside it.

    The inner specs keep TorchRL's own classes, which losses and actors look up by exact type, so
    their `rand` is replaced on the instance.
    """

    extra = MaskInfo()
    _groups: dict[str, Group] | None = None

    @classmethod
    def of(cls, spec: Composite, extra: MaskInfo) -> Self:
        masked = super().of(plain_spec(spec), extra)
        for key, inner in masked.items(include_nested=True):
            if getattr(inner, "mask", None) is not None:  # The env below left it, for a past state.
                inner.update_mask(None)
            masked._tie(key, inner)
        return masked

    def _tie(self, key: NestedKey, inner: TensorSpec) -> TensorSpec:
        vars(inner)["rand"] = partial(self._rand_inner, key, inner)
        vars(inner)["clone"] = partial(self._clone_inner, key, inner)
        if hasattr(inner, "update_mask") and self.extra.current:
            vars(inner)["update_mask"] = partial(_update_mask, inner, self.extra.current)
        return inner

    def _clone_inner(self, key: NestedKey, inner: TensorSpec) -> TensorSpec:
        return self._tie(key, type(inner).clone(inner))

    def _rand_inner(
        self, key: NestedKey, inner: TensorSpec, shape: Sequence[int] | None = None
    ) -> torch.Tensor | TensorDictBase:
        # TorchRL's exploration modules put a mask on the spec itself, which holds for one state.
        now = self.extra.current.number if self.extra.current else 0
        has_own_mask = getattr(inner, "mask", None) is not None
        has_own_mask &= vars(inner).get("masked_in_state", now) == now
        drawn = None if has_own_mask else self._draw(shape, tensordict_being_filled())
        return type(inner).rand(inner, shape) if drawn is None else drawn.get(key)

    def rand(self, shape: Sequence[int] | None = None) -> TensorDictBase:
        """Draw uniformly among the allowed actions, branch by branch."""
        drawn = self._draw(shape, tensordict_being_filled())
        return super().rand(shape) if drawn is None else drawn

    def _draw(
        self, shape: Sequence[int] | None, passed: TensorDictBase | None
    ) -> TensorDictBase | None:
        """Actions for the state that was passed, or else the env's; None if there is neither."""
        extra_axes = tuple(shape or ())
        wanted = (*extra_axes, *self.shape)
        newest = self.extra.current.state if self.extra.current else None
        candidates = (None if passed is None else as_batch(passed), newest)
        states = [
            _expanded(state, wanted)
            for state in candidates
            if state is not None and state.batch_size in (wanted, tuple(self.shape))
        ]
        if not states:
            return None
        if self._groups is None:
            sample = as_tensordict(states[-1])
            self._groups = groups_in(self, sample[(0,) * len(extra_axes)] if extra_axes else sample)

        drawn = TensorDict(batch_size=wanted, device=self.device)
        for name, group in self._groups.items():
            with_limits = (one for one in states if not one.keys().isdisjoint(group.limit_keys))
            state = next(with_limits, states[-1])
            # Dependent rules get the env's own state: outer transforms may have changed `passed`.
            seen = state if self.extra.stateless else states[-1]
            actions = _draw(group, state, self.extra.dependent.get(name, []), seen)
            if group.agent_shape:
                drawn.set(group.prefix, TensorDict(batch_size=group.leading_shape(state)))
            for key, value in zip(group.action_keys, group.unflatten(actions), strict=True):
                drawn.set(key, value)
        return drawn


def _expanded(state: Batch, batch_size: tuple[int, ...]) -> Batch:
    if state.batch_size == batch_size:
        return state
    return as_batch(as_tensordict(state).expand(batch_size))


def _update_mask(spec: TensorSpec, current: CurrentState, mask: torch.Tensor | None) -> None:
    type(spec).update_mask(spec, mask)
    spec.masked_in_state = current.number


def plain_spec(spec: Composite) -> Composite:
    """A copy of an action spec whose draws do not follow an env."""
    plain = Composite({k: v.clone() for k, v in spec.items()}, shape=spec.shape, device=spec.device)
    for inner in plain.values(include_nested=True):
        for name in ("rand", "clone", "update_mask", "masked_in_state"):
            vars(inner).pop(name, None)
    return plain


def _draw(group: Group, state: Batch, dependent: list[Rule], seen: Batch) -> Actions:
    """Uniform among what `state` allows. The `dependent` rules are shown `seen`."""
    constraints = narrow(group, state, constraints_before_draw(group, state), (), "rule")
    constraints = resolve_empty_rows(group, state, constraints)
    continuous = discrete = torch.empty(0)
    if group.spec.continuous_size:
        bounds = constraints.bounds
        continuous = draw_within(spec_bounds(group, state) if bounds is None else bounds)
    masks = NextBranchMask(group, seen, constraints, dependent)
    if masks:
        discrete = choose_branches(group.branches, masks, _any_allowed).choices
    elif constraints.mask is not None:
        discrete = draw_allowed(constraints.mask, group.branches)
    return Actions(continuous, discrete)


def _any_allowed(branch: int, mask: torch.Tensor) -> torch.Tensor:
    return draw_allowed(mask, (mask.shape[-1],)).squeeze(-1)
