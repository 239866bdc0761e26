"""What a policy keeps of a mask that it narrows.

A policy overwrites `"action_mask"` with the mask that it acted under. Where hooks or dependent
branches can make that differ from the one it was given, it also stores `"action_mask_history"`,
`[..., 3, n]`: the mask at each `Stage`. Losses and critics read it from stored steps.

Acting never reads the history, so a policy can only narrow the mask that it is passed. It takes
back one thing: a dependent draw, for as long as nothing has copied or changed that draw's mask.
"""

from collections.abc import Collection
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchspecs._compat.torch import is_eager, times_changed
from torchspecs.errors import SetupError
from torchspecs.masks.constraints import Constraints, read_constraints, where_rows
from torchspecs.spec.batch import Batch, Key, as_path
from torchspecs.spec.groups import Group

FRESH = "_is_fresh"


class Stage(IntEnum):
    """A mask as a policy was given it, after the policy's hooks and net, and after its draw.

    The last two count from the end: users' buffers may hold histories with a stage before them.
    """

    GIVEN = 0
    HOOKS = -2
    DRAW = -1


def history_key(group: Group) -> Key:
    """The key of the group's history."""
    return group.key("action_mask_history")


def fresh_key(key: Key) -> Key:
    """The flag that says that a model wrote this entry for this very state.

    It is under "next", the one place from which TorchRL carries nothing into the following state.
    """
    *prefix, name = as_path(key)
    return ("next", *prefix, name + FRESH)


def write_history(
    group: Group, state: Batch, given: Tensor | None, after_hooks: Tensor, drawn: Tensor
) -> None:
    """Store a mask's stages. A `given` of None allowed everything."""
    if given is None:
        given = torch.ones_like(drawn)
    state[history_key(group)] = torch.stack([given, after_hooks, drawn], -2)


def rows_with_history(group: Group, stored: Batch, mask: Tensor) -> Tensor | None:
    """The `[*batch, n_agents]` rows whose history ends in `mask`. None if there is no history.

    TorchRL carries a history into the next step, where a random action leaves it as it is.
    """
    history = stored.get(history_key(group), None)
    if history is None:
        return None
    return (history.select(-2, Stage.DRAW.value) == mask).all(-1)


def mask_at(group: Group, stored: Batch, stage: Stage) -> Tensor:
    """The mask of a stored step as it was at `stage`. A row with no history keeps its own."""
    mask = stored[group.mask_key].bool()
    rows = rows_with_history(group, stored, mask)
    if rows is None:
        return mask
    return where_rows(rows, stored[history_key(group)].select(-2, stage.value), mask)


class _Draw(NamedTuple):
    history: Tensor
    times_changed: int


# By the very tensor that holds a draw's mask. A copy of that tensor is not in here.
_draws = WeakIdKeyDictionary()


def remember_draw(group: Group, state: Batch) -> None:
    """Let `before_draw` take back the dependent draw that has just been written into `state`."""
    if not is_eager():
        return
    with torch.inference_mode(False):  # An inference tensor does not count its changes.
        drawn = state[group.mask_key].clone()
    _draws[drawn] = _Draw(state[history_key(group)].clone(), times_changed(drawn))
    state[group.mask_key] = drawn


def before_draw(mask: Tensor) -> Tensor:
    """`mask`, or the mask before the draw if it is that of a remembered one, and untouched."""
    draw: _Draw | None = _draws.get(mask) if is_eager() and _draws else None
    if draw is None or times_changed(mask) != draw.times_changed:
        return mask
    # torch does not count a write through NumPy.
    if mask.is_cpu and not mask.equal(draw.history.select(-2, Stage.DRAW.value)):
        return mask
    return draw.history.select(-2, Stage.HOOKS.value).clone()


def refuse_stored_draw(group: Group, state: Batch) -> None:
    """Raise for a finished step that still holds the mask of its dependent draw.

    A new choice would depend on the stored one. Nor is the draw taken back, since that would also
    take back a filter that the caller has applied since, wherever it left the mask as it was.
    """
    key = history_key(group)
    if ("next", "done") not in state or key not in state or not is_eager():
        return
    if not mask_at(group, state, Stage.HOOKS).equal(state[group.mask_key].bool()):
        raise SetupError(
            "these are stored steps, whose masks allow only what fits the Joint or Dependent"
            " choices that were made then. To act in their states again, put the env's masks back:"
            f" steps[{group.mask_key!r}] = steps.pop({key!r})[..., 0, :]. If you refilled this"
            ' tensordict for a new state, delete its "next".'
        )


def constraints_before_draw(
    group: Group, state: Batch, keys: Collection[Key] | None = None
) -> Constraints:
    """`read_constraints`, for a state that a policy may have acted in."""
    constraints = read_constraints(group, state, keys)
    if constraints.mask is None:
        return constraints
    return constraints._replace(mask=before_draw(constraints.mask))


def constraints_before_policy(group: Group, state: Batch, keys: Collection[Key]) -> Constraints:
    """`read_constraints` for a stateless env, which checks an action by the mask in `state`."""
    constraints = read_constraints(group, state, keys)
    if constraints.mask is None or state.get(fresh_key(history_key(group)), None) is None:
        return constraints
    return constraints._replace(mask=mask_at(group, state, Stage.GIVEN))
