"""Refuses a transform below `with_mask` that renumbers the actions and leaves their mask alone."""

from collections.abc import Iterator

import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.envs import EnvBase, Transform, TransformedEnv

from torchspecs._random import random_states_kept
from torchspecs.errors import SetupError
from torchspecs.spec.actions import Actions
from torchspecs.spec.batch import as_path
from torchspecs.spec.groups import Group, groups_of
from torchspecs.torchrl.envs.transform import LayerTransform
from torchspecs.torchrl.envs.wrapped import each_transform, innermost
from torchspecs.torchrl.internals.envs import after_reset, overrides_inverse


def refuse_renumbering_transforms(env: EnvBase, source: str) -> None:
    """Raise if a transform changes the choices of a mask below it. `source` names the masks."""
    base = innermost(env)
    transforms = each_transform(env)[::-1]
    if not any(map(_may_change_actions, transforms)):
        return
    with random_states_kept(base), torch.no_grad():
        states = [base.reset()]
        first = states[0].clone()
        for transform in transforms:
            states.append(after_reset(transform, states[-1].copy()))
        for index, transform in enumerate(transforms):
            for group in _renumbered_groups(transform, states[index + 1]):
                for key in _mask_keys(group, states[index], source):
                    if _is_untouched(key, states, first):
                        raise _refusal(transform, key)


def _may_change_actions(transform: Transform) -> bool:
    is_inverted = transform.in_keys_inv or overrides_inverse(transform)
    return bool(is_inverted) and not isinstance(transform, LayerTransform)


def _renumbered_groups(transform: Transform, state: TensorDictBase) -> Iterator[Group]:
    """The groups whose choices it changes. With other sizes, a mask from below does not fit."""
    if not _may_change_actions(transform):
        return
    trial = TransformedEnv(transform.parent, transform.clone(), auto_unwrap=False)
    outer = groups_of(trial)
    inner = groups_of(transform.parent)
    td = state.copy().update(trial.full_action_spec.zero())
    for name in outer.keys() & inner.keys():
        if not outer[name].branches or outer[name].branches != inner[name].branches:
            continue
        blank = outer[name].read_actions(td)
        sizes = torch.tensor(outer[name].branches, device=blank.discrete.device)
        for turn in range(max(outer[name].branches)):
            choices = (turn + torch.arange(len(sizes), device=sizes.device)) % sizes
            choices = choices.expand_as(blank.discrete)
            outer[name].write_actions(td, Actions(blank.continuous, choices.clone()))
            sent = [trial.transform.inv(td).get(key) for key in inner[name].action_keys]
            expected = inner[name].unflatten(Actions(blank.continuous, choices))
            parts = zip(inner[name].parts, sent, expected, strict=True)
            if any(part.branches and not _same(got, kept) for part, got, kept in parts):
                yield inner[name]
                break


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.flatten().tolist() == second.flatten().tolist()


def _mask_keys(group: Group, state: TensorDictBase, source: str) -> list[NestedKey]:
    own = (
        key for key in state.keys(True, True) if as_path(key)[: len(group.prefix)] == group.prefix
    )
    return [key for key in own if key == group.mask_key or f'["{as_path(key)[-1]}"]' in source]


def _is_untouched(key: NestedKey, states: list[TensorDictBase], first: TensorDictBase) -> bool:
    """Whether the last state holds the very mask that first appeared, with the same values."""
    masks = [state.get(key) for state in states if key in state.keys(True, True)]
    is_kept = key in states[-1].keys(True, True) and masks[-1].data_ptr() == masks[0].data_ptr()
    return is_kept and _same(masks[-1], first.get(key, masks[0]))


def _refusal(transform: Transform, key: NestedKey) -> SetupError:
    return SetupError(
        f"{type(transform).__name__} changes the actions, and leaves the mask {key!r} in the"
        f" numbers of the env below it. Have it translate the mask too: give it in_keys=[{key!r}],"
        " the same out_keys and an `_apply_transform`, and have its `_reset` return"
        " `self._call(tensordict_reset)`."
    )
