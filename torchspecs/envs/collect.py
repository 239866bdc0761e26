"""The one loop that steps an env, in training, in evaluation and in workers."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from torchspecs.envs.base import Env
from torchspecs.kernels.branch_arrays import any_set
from torchspecs.spec.batch import RAGGED, Batch, Key, as_key, as_path, next_key

# Returns the state that it gets with the actions added, which it may do in place.
Act = Callable[[Batch], Batch]

# Steps are joined this many at a time. Thousands of small tensors that stay alive would set off
# full garbage collections, each of which takes as long as a batch.
_STEPS_PER_PIECE = 128


@torch.no_grad()
def collect(
    env: Env,
    act: Act,
    steps: int,
    carry: Batch | None = None,
    *,
    keep: Callable[[Key], bool] | None = None,
) -> tuple[Batch, Batch]:
    """Take `steps` steps in each env, and reset those that are done.

    As in TorchRL, what `act` adds to a state stays in view in the following one, and what it
    writes under "next" becomes an entry of that one. Neither outlives the episode: it is zero for
    an env that was reset, and absent if all were.

    Args:
        env: Of any batch size, which is also that of the states that `act` gets.
        act: Chooses the actions.
        steps: At least one.
        carry: The state to go on from. With None, the env is reset first.
        keep: Which entries of a state to store. By default all.

    Returns:
        The `[envs, time]` steps, with what each led to under "next", and the next `carry`.
    """
    state = env.reset() if carry is None else carry
    pieces = []
    for taken in range(0, steps, _STEPS_PER_PIECE):
        piece, state = _piece(env, act, min(steps - taken, _STEPS_PER_PIECE), state, keep)
        pieces.append(piece)
    return concatenated(pieces, 1), state


def _piece(
    env: Env, act: Act, steps: int, state: Batch, keep: Callable[[Key], bool] | None
) -> tuple[Batch, Batch]:
    """`collect` for a few steps."""
    transient_keys = env.transient_keys
    acted_in: list[Batch] = []
    led_to: list[Batch] = []
    for step in range(steps):
        acted = act(state)
        following = env.step(acted)
        acted_in.append(acted)
        led_to.append(following)
        if step == 0:
            handed_on = {key: as_key(key[1:]) for key in acted if as_path(key)[0] == "next"}

        state = acted.copy()
        state.update(following)
        for key in transient_keys:
            state.pop(key, None)
        for key, name in handed_on.items():
            state[name] = following.get(name, state.pop(key))

        done = done_envs(following)
        if done is not None:
            state = _restarted(state, env.reset(done), done)

    _fill_missing_infos(led_to)
    stored = _over_time(acted_in, keep)
    stored.update({next_key(key): value for key, value in _over_time(led_to, keep).items()})
    return stored, state


def concatenated(batches: Sequence[Batch], axis: int) -> Batch:
    """These `[envs, time]` batches as one, along either axis. It may empty them."""
    first = batches[0]
    if len(batches) == 1:
        return first
    size = list(first.batch_size)
    size[axis] = sum(batch.batch_size[axis] for batch in batches)
    _fill_missing_infos(batches)
    columns = _joined(batches, partial(torch.cat, dim=axis), None)
    return Batch(columns, tuple(size), first.agent_axes)


def _fill_missing_infos(batches: Sequence[Batch]) -> None:
    """Write NaN, which means "no value", for what only others of these have under "info".

    An env may report a figure in an episode's last step alone.
    """
    infos = [key for key in set[Key]().union(*batches) if "info" in as_path(key)[:-1]]
    for key in infos:
        lacking = [batch for batch in batches if key not in batch]
        example = next(batch[key] for batch in batches if key in batch)
        if lacking and isinstance(example, Tensor):
            unknown = torch.tensor(torch.nan, dtype=torch.float32, device=example.device)
            for batch in lacking:
                own_shape = example.shape[len(batch.batch_size) :]
                batch[key] = unknown.expand((*batch.batch_size, *own_shape))


def done_envs(state: Batch) -> Tensor | None:
    """Which envs are due for a reset, as `batch_size` bools; None if none is."""
    if "done" in state:
        done = state["done"]
        return _by_env(done, state) if any_set(done) else None
    # TorchRL then resets each group by its own flag.
    due = [_by_env(value, state) for key, value in state.items() if as_path(key)[-1] == "done"]
    return torch.stack(due).any(0) if any(map(any_set, due)) else None


def _by_env(flags: Tensor, state: Batch) -> Tensor:
    if flags.numel() == state.numel():
        return flags.reshape(state.batch_size)
    return flags.reshape(*state.batch_size, -1).any(-1)


def _restarted(state: Batch, first: Batch, which: Tensor) -> Batch:
    """The env's `first` states, and what `act` wrote in `state` for the episodes that go on."""
    has_root_flag = "done" in state
    if has_root_flag and (which.numel() == 1 or which.all()):
        return first
    for key in state.keys() - first.keys():
        value = state[key]
        if isinstance(value, Tensor):
            flags = None if has_root_flag else state.get((as_path(key)[0], "done"))
            ended = which if flags is None else _by_env(flags, state)
            ended = ended.reshape(ended.shape + (1,) * (value.ndim - ended.ndim))
            value = value.masked_fill(ended, 0)
        first[key] = value
    return first


def _over_time(states: Sequence[Batch], keep: Callable[[Key], bool] | None) -> Batch:
    """States as `[envs, time]` steps. It empties them."""
    first = states[0]
    columns = _joined(states, partial(torch.stack, dim=len(first.batch_size)), keep)
    steps = Batch(columns, (*first.batch_size, len(states)), first.agent_axes)
    return steps if len(first.batch_size) == 1 else steps.reshape(first.numel(), len(states))


def _joined(
    batches: Sequence[Batch],
    join: Callable[[list[Tensor]], Tensor],
    keep: Callable[[Key], bool] | None,
) -> dict[Key, Tensor]:
    """`join` of each entry that all of these batches have in one shape. It empties them."""
    axes = len(batches[0].batch_size)
    columns = {}
    for key in list(filter(keep, batches[0])):
        try:  # Popped, so that a batch of images is not held twice.
            values = [batch.pop(key) for batch in batches]
        except KeyError:
            continue
        if as_path(key)[-1] == RAGGED:
            continue
        if not isinstance(values[0], Tensor):  # Such as text. It has a device all the same.
            values = [value.to("cpu") for value in values]
        try:
            columns[key] = join(values)
        except RuntimeError:
            if len({value.shape[axes:] for value in values}) == 1:
                raise
    return columns
