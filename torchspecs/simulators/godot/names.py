"""The names that a game cannot give to its actions, observations and policies."""

import re

from torchspecs.errors import SpecError
from torchspecs.torchrl.internals.core import fits_a_spec

# Entries that no env works without.
_TAKEN = {"action", "active", "done", "info", "next", "reward", "terminated", "truncated"}
_TAKEN |= {"action_log_prob", "collector", "joint_mask", "_reset", "_step"}
# Entries of some transforms, policies and losses, which would overwrite the game's or hide them.
_SOMETIMES_TAKEN = re.compile(
    "is_init|step_count|episode_reward|recurrent_state(_h|_c)?|action_bounds"
    "|(action_mask|joint_mask|action_bounds)_(history|stamp)|(chosen_)?action_value"
    "|state_value|advantage|value_target|credited|td_error|priority_weight|steps_to_next_obs"
)


def check_action_name(name: str) -> None:
    """Raise unless a spec can hold this name. Actions have a level of keys to themselves."""
    if not fits_a_spec(name):
        raise _refusal("action", name)


def check_entry_name(kind: str, name: str) -> None:
    """The same for an observation or a policy name, which sits among TorchRL's entries and ours."""
    if name in _TAKEN or _SOMETIMES_TAKEN.fullmatch(name) or not fits_a_spec(name):
        raise _refusal(kind, name)


def _refusal(kind: str, name: str) -> SpecError:
    return SpecError(
        f"the game has the {kind} {name!r}, a name that is empty or that training keeps for"
        " itself. Rename it in the AIController."
    )
