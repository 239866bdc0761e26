"""Warns where an engine has sorted its JSON keys, which loses the order of the game's actions."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

from torchspecs.actions.parts import ActionPart
from torchspecs.errors import MaskWarning, listed

_log = logging.getLogger(__name__)


def sorts_keys(info: dict[str, Any]) -> bool:
    """Whether an "env_info" message was sorted. Every plugin writes "type" first, not last."""
    return list(info) == sorted(info)


def report_lost_order(parts: Sequence[ActionPart], masks: list[Any]) -> None:
    """Say what depends on the order of a group's sorted actions, given each agent's mask or None.

    The game may have declared them in this very order, and nothing shows that. So it is no error.
    """
    if len(parts) < 2:
        return
    _log.warning(
        "This game sorts JSON keys, so its actions have the order %s. An exported model keeps it:"
        " declare them in this order in the game that runs the model.",
        listed([part.name for part in parts], 12),
    )
    discrete = [part for part in parts if part.branches]
    sizes = [part.branches[0] for part in discrete]
    if len(discrete) > 1 and any(_depends_on_order(mask, sizes) for mask in masks):
        by_name = ", ".join(f'"{part.name}": [...]' for part in discrete[:12])
        warnings.warn(
            "the game sorts JSON keys, as Godot 3 and plugins before December 2023 do, so the order"
            ' of get_action_space() is lost. Its "action_mask" is read in the order'
            f" {listed([part.name for part in discrete], 12)}; in any other, illegal actions will"
            f' be taken. Send it by action name: "action_mask": {{{by_name}}}.',
            MaskWarning,
            stacklevel=2,
        )


def _depends_on_order(mask: Any, sizes: list[int]) -> bool:
    if not isinstance(mask, list):
        return False
    # With one list per action and no two of one length, a wrong order is an error as it is read.
    return len(set(sizes)) < len(sizes) or not all(isinstance(own, list) for own in mask)
