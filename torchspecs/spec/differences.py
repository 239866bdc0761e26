"""How an env differs from the one that a policy was built for. Each caller decides what matters."""

from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from torchrl.data import TensorSpec

from torchspecs.errors import listed
from torchspecs.networks.inputs import category_sizes
from torchspecs.observations.selection import dotted
from torchspecs.spec.batch import Key
from torchspecs.spec.groups import Group
from torchspecs.spec.spec import Spec

Kind = Literal[
    "groups",
    "action_order",
    "actions",
    "action_tensors",
    "agents",
    "lost_observation",
    "new_observation",
    "observation_shape",
    "categories",
    "new_dependent_rule",
    "lost_bounds",
    "lost_dependent_rule",
    "lost_joint_mask",
    "lost_rule",
    "lost_mask",
    "lost_normalizer",
]
RESTORE_THE_ORDER = "Have the env declare them in the order of the training."


class Mismatch(NamedTuple):
    """One difference.

    Attributes:
        group: The name of the group that it concerns, if it concerns one.
        text: A clause about "it", the policy. For a lost limit or normaliser, what is lost.
        key: The observation that it concerns, if it concerns one.
    """

    kind: Kind
    group: str | None
    text: str
    key: Key | None = None


def differences(trained: Spec, env: Spec, *, mask_was_function: bool = False) -> list[Mismatch]:
    """Everything in which `env` differs from `trained`, for each group the most basic first.

    What a function does cannot be compared, so another rule counts as the caller's word on what is
    legal. `mask_was_function` says that the user's own `mask=` function gave the trained mask.
    """
    if trained.groups.keys() != env.groups.keys():
        return [Mismatch("groups", None, other_groups(trained.groups, env.groups))]
    found: list[Mismatch] = []
    for name in trained.groups:
        found += _of_actions(trained, env, name)
        found += _of_limits(trained, env, name)
        found += _of_observations(trained, env, name)
        found += _of_masks(trained, env, name, mask_was_function)
    if "" not in trained.groups:
        found += _of_observations(trained, env, None)
    present = {name for names in env.preprocessing for name in names}  # It may be frozen now.
    lost = (name for name in trained.preprocessing.running if name not in present)
    return found + [Mismatch("lost_normalizer", None, name) for name in lost]


def other_groups(trained: Collection[str], env: Collection[str]) -> str:
    """The text of a `Mismatch` in the names of the groups."""
    ours, theirs = (
        "a single agent" if list(names) == [""] else f"the groups {listed(list(names), 8)}"
        for names in (trained, env)
    )
    return f"it acts for {ours}, and the env has {theirs}"


def _of_actions(trained: Spec, env: Spec, name: str) -> Iterator[Mismatch]:
    ours, theirs = trained.groups[name], env.groups[name]
    where = f" of group {name!r}" if name else ""
    for continuous in (False, True):  # Equal sizes would hide that two have changed places.
        had = [part.name for part in ours.parts if part.is_continuous == continuous]
        has = [part.name for part in theirs.parts if part.is_continuous == continuous]
        if had != has and sorted(had) == sorted(has):
            text = f"its actions are in the order {had}, and the env's in the order {has}"
            yield Mismatch("action_order", name, text)
    if ours.spec != theirs.spec:
        text = f"its actions{where} are {ours.spec}, and the env's are {theirs.spec}"
        yield Mismatch("actions", name, text)
    elif ours.action_keys != theirs.action_keys:
        text = f"it writes {ours.action_keys}, and the env reads {theirs.action_keys}"
        yield Mismatch("action_tensors", name, text)
    elif ours.agent_shape == theirs.agent_shape:
        for key in ours.action_keys:
            written, taken = trained.action_spec[key].shape, env.action_spec[key].shape
            if written != taken:
                text = (
                    f"it writes {dotted(key)!r} in the shape {list(written)}, and the env takes"
                    f" {list(taken)}. One of them is one-hot, as TorchRL's wrappers are by default"
                )
                yield Mismatch("action_tensors", name, text)
    if ours.agent_shape != theirs.agent_shape:
        text = (
            f"the agents{where} have the shape {list(ours.agent_shape)} in the policy, and"
            f" {list(theirs.agent_shape)} in the env"
        )
        yield Mismatch("agents", name, text)


def _of_observations(trained: Spec, env: Spec, name: str | None) -> Iterator[Mismatch]:
    """Those of one agent of a group; with None, those outside the groups."""
    prefix = () if name is None else trained.groups[name].prefix
    had, has = trained.observation_keys(prefix), env.observation_keys(prefix)
    for key in had:
        if key not in has:
            offered = listed([dotted(other) for other in env.offered_keys(prefix)], 8)
            text = f"it reads {dotted(key)!r}, and the env has {offered}"
            yield Mismatch("lost_observation", name, text, key)
            continue
        ours, theirs = _one_observation(trained, key, name), _one_observation(env, key, name)
        known, found = category_sizes(ours), category_sizes(theirs)
        if ours.shape != theirs.shape:
            text = (
                f"it takes {dotted(key)!r} in the shape {list(ours.shape)}, and the env gives"
                f" {list(theirs.shape)}"
            )
            yield Mismatch("observation_shape", name, text, key)
        elif any(new > old for old, new in zip(known, found, strict=False)):
            text = f"it knows {max(known)} values of {dotted(key)!r}, and the env has {max(found)}"
            yield Mismatch("categories", name, text, key)
    for key in has:
        if key not in had:
            text = f"it does not know {dotted(key)!r}, which the env has"
            yield Mismatch("new_observation", name, text, key)


def _one_observation(spec: Spec, key: Key, name: str | None) -> TensorSpec:
    leaf = spec.observation_spec[key]
    if name is None or -1 in leaf.shape:
        return leaf
    return spec.observation(key, spec.groups[name])


def _of_limits(trained: Spec, env: Spec, name: str) -> Iterator[Mismatch]:
    """The limits that are no plain mask."""
    group = trained.groups[name]
    had = trained.masking.dependent_names.get(name, ())
    has = env.masking.dependent_names.get(name, ())
    if has and not had:
        yield Mismatch("new_dependent_rule", name, "a Dependent rule")
    if _is_lost(group.bounds_key, trained, env):
        yield Mismatch("lost_bounds", name, "a Bounds rule")
    if len(had) > len(has):
        missing = next((rule for rule in had if rule not in has), had[-1])
        yield Mismatch("lost_dependent_rule", name, f"the Dependent rule {missing!r}")
    if _is_lost(group.joint_key, trained, env):
        is_rule = trained.form(group).joint_rule
        yield Mismatch("lost_joint_mask", name, "a Joint rule" if is_rule else "a joint mask")


def _is_lost(key: Key, trained: Spec, env: Spec) -> bool:
    return key in trained.tensor_keys and key not in env.tensor_keys


def _of_masks(trained: Spec, env: Spec, name: str, mask_was_function: bool) -> Iterator[Mismatch]:
    group = trained.groups[name]
    before, now = trained.form(group), env.form(group)
    if _is_masked(env, group) and not now.complete:  # Nothing says where its mask comes from.
        return
    # A mask that the simulator has gained since may be the rule, moved there.
    had_none = before.complete and before.source is None and not before.set_aside
    gained = had_none and now.source is not None
    if len(now.rules) + gained < len(before.rules):
        missing = [rule for rule in before.rules if rule not in now.rules]
        for rule in missing or before.rules[-1:]:
            yield Mismatch("lost_rule", name, f"the rule {rule!r}")
    if env.masking.set_aside or len(now.rules) > len(before.rules):
        return
    if not before.complete:
        is_lost = _is_masked(trained, group) and not _is_masked(env, group)
    elif mask_was_function:
        is_lost = before.source not in (None, now.source) and not env.masking.by_function
    else:
        is_lost = before.source is not None and now.source is None
    if is_lost:
        yield Mismatch("lost_mask", name, before.source or "")


def _is_masked(spec: Spec, group: Group) -> bool:
    return group.mask_key in spec.tensor_keys and group.name not in spec.masking.unmasked
