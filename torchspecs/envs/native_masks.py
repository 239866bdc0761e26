"""The three places where a Gymnasium-style env offers its own mask."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, Literal

import numpy as np

from torchspecs.actions.parts import ActionPart
from torchspecs.actions.values import read_mask
from torchspecs.errors import SetupError

MaskSource = Literal["observation", "info", "method"]

_SHAPE = attrgetter("shape")
SOURCE_NAMES = {
    "observation": 'obs["action_mask"]',
    "info": 'info["action_mask"]',
    "method": "action_masks()",
}


def find_source(observation: Any, info: Any, has_method: bool) -> MaskSource | None:
    """Where an env that was just reset offers its mask, if anywhere."""
    if isinstance(observation, Mapping) and "action_mask" in observation:
        return "observation"
    if isinstance(info, list):
        raise SetupError(
            "the vector env gives its infos as a list, in which a mask would be missed. Leave out"
            " the DictInfoToList wrapper."
        )
    if isinstance(info, Mapping) and "action_mask" in info:
        return "info"
    return "method" if has_method else None


def refuse_hidden_mask(innermost_space: Any) -> None:
    """For an env that shows no mask: raise if a wrapper took one out of its observation."""
    if isinstance(innermost_space, Mapping) and "action_mask" in innermost_space.keys():
        raise SetupError(
            'a wrapper such as FlattenObservation hides the env\'s obs["action_mask"]. Remove it:'
            " the policy joins a dict's observations by itself."
        )


def has_mask_method(env: Any) -> bool:
    """Whether a plain env, or a wrapper around it, has `action_masks()`."""
    try:
        return callable(_mask_method(env))
    except AttributeError:
        return False


def _mask_method(env: Any) -> Any:
    wrapped = hasattr(env, "get_wrapper_attr")
    return env.get_wrapper_attr("action_masks") if wrapped else env.action_masks


def offered_mask(
    source: MaskSource | None, env: Any, observation: Any, info: Any, *, done: bool
) -> Any:
    """The mask that a plain env offers now; None if it has none, or is done and gives none."""
    if source == "observation":
        return observation["action_mask"]
    if source == "method":
        return (getattr(env, "action_masks", None) or _mask_method(env))()
    mask = info.get("action_mask")
    if source is None and mask is not None:
        raise SetupError(
            'the env gives info["action_mask"] on step but not on reset, so the first action of'
            " each episode would be unmasked. Return it from reset() too."
        )
    if source is not None and mask is None and not done:
        raise SetupError(
            'the env gave info["action_mask"] on its first reset, and now gives none. Return it'
            " from every reset() and step()."
        )
    return mask


def stack_masks(
    masks: Sequence[Any], source: MaskSource, parts: Sequence[ActionPart], size: int
) -> np.ndarray:
    """One native mask per env or agent, in any form, as new `[len(masks), size]` bools."""
    if {*map(type, masks)} == {np.ndarray} and {*map(_SHAPE, masks)} == {(size,)}:
        stacked = np.array(masks)
        if stacked.dtype == bool:
            return stacked
        if stacked.dtype.kind in "iuf" and ((allowed := stacked.astype(bool)) == stacked).all():
            return allowed
    subject = f"the env's {SOURCE_NAMES[source]} has"
    return np.stack(
        [
            np.ones(size, bool) if mask is None else read_mask(mask, parts, {}, subject).numpy()
            for mask in masks
        ]
    )
