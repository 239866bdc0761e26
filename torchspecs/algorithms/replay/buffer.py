"""A replay buffer: a ring of the newest steps of every env, in main memory."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torchrl.data import Composite, NonTensor

from torchspecs.errors import SetupError
from torchspecs.masks.history import Stage, history_key
from torchspecs.policy.actor import Actor
from torchspecs.spec.batch import AgentAxes, Batch, Key, as_key, as_path, next_key

# Where `n_step` is among the columns.
N_STEP_LIMIT_KEY = ("", "spans")


def stored_sizes(actors: list[Actor]) -> dict[Key, int]:
    """The entries of a step that a loss or a hook may read, with their bytes per frame."""
    spec = actors[0].spec
    state = _sizes(spec.observation_spec) | _sizes(spec.state_spec) | _sizes(spec.done_spec)
    following = state | _sizes(spec.reward_spec)
    for actor in actors:  # A hook writes constraints that the env has no spec for.
        group = actor.group
        agents = math.prod(group.agent_shape)
        state[group.mask_key] = agents * group.spec.mask_size
        if group.joint_key in actor.limit_keys:
            state[group.joint_key] = agents * math.prod(group.branches)
        elif actor.dependent and actor.net.reads_mask:  # It saw the mask from before the draw.
            state[history_key(group)] = agents * group.spec.mask_size * len(Stage)
    state |= _sizes(spec.action_spec)
    return state | {next_key(key): size for key, size in following.items()}


def _sizes(specs: Composite) -> dict[Key, int]:
    return {
        key: math.prod(leaf.shape) * leaf.dtype.itemsize
        for key, leaf in specs.items(True, True)
        if not isinstance(leaf, NonTensor) and -1 not in leaf.shape
    }


def _as_array(value: torch.Tensor) -> ndarray:
    # Forcing takes three times as long, even where it has nothing to do.
    return value.numpy(force=value.requires_grad or not value.is_cpu)


class Replay:
    """Holds `steps` consecutive steps of each of `envs` envs. It allocates on the first `add`.

    TorchRL's buffers take longer to give a minibatch than a small net takes to learn from it. A
    frame's row is `step * envs + env`.

    Attributes:
        n_step: By row, the most steps that the frame's target may cover.
        filled: The number of steps held so far.
    """

    def __init__(self, keys: Iterable[Key], envs: int, steps: int) -> None:
        self.envs = envs
        self.steps = steps
        self.filled = 0
        self.n_step = np.zeros(steps * envs, np.int8)
        self._keys = list(keys)
        self._columns: dict[Key, ndarray] = {}  # Each is `[steps * envs, ...]`.
        self._by_env: dict[Key, ndarray] = {}  # The same memory, as `[envs, steps, ...]`.
        self._n_step_by_env = self._viewed_by_env(self.n_step)
        self._frame_bytes = 0
        self._cursor = 0
        self._restored: dict[Key, ndarray] = {}
        # What it takes to give the frames back as they came.
        self._bfloat_keys: list[Key] = []
        self._agent_axes: AgentAxes = {}

    def __len__(self) -> int:
        return self.filled * self.envs

    @property
    def used_bytes(self) -> int:
        return len(self) * self._frame_bytes

    def add(self, batch: Batch, n_step: ndarray | None = None) -> None:
        """Copy an `[envs, time]` batch in, over the oldest steps. `n_step` is 1 unless given."""
        if not self._columns:
            self._allocate(batch)
        self._write(self._as_arrays(batch, self._columns), n_step)

    def _as_arrays(self, batch: Batch, keys: Iterable[Key]) -> dict[Key, ndarray]:
        if self._bfloat_keys:  # NumPy has no such type.
            batch = batch.like({**batch, **{key: batch[key].float() for key in self._bfloat_keys}})
        return {key: _as_array(batch[key]) for key in keys}

    def _allocate(self, batch: Batch) -> None:
        keys = [key for key in self._keys if isinstance(batch.get(key), torch.Tensor)]
        self._bfloat_keys = [key for key in keys if batch[key].dtype == torch.bfloat16]
        self._agent_axes = batch.agent_axes
        values = self._as_arrays(batch, keys)
        self._columns = {key: self._new_column(value) for key, value in values.items()}
        self._by_env = {key: self._viewed_by_env(rows) for key, rows in self._columns.items()}
        self._frame_bytes = sum(column.strides[0] for column in self._columns.values())
        restored = self._restored
        self._restored = {}
        shapes = {key: frames.shape[2:] for key, frames in restored.items()}
        if all(shapes.get(key) == value.shape[2:] for key, value in values.items()):
            self._write(restored, restored.get(N_STEP_LIMIT_KEY))

    def _new_column(self, like: ndarray) -> ndarray:
        frames = self.steps * self.envs
        try:
            return np.empty((frames, *like.shape[2:]), like.dtype)
        except MemoryError as error:
            raise SetupError(
                f"a replay buffer of {frames:,} frames does not fit in memory: {error}. Lower"
                " `buffer_size`."
            ) from error

    def _viewed_by_env(self, column: ndarray) -> ndarray:
        return column.reshape(self.steps, self.envs, *column.shape[1:]).swapaxes(0, 1)

    def _write(self, values: Mapping[Key, ndarray], n_step: ndarray | None) -> None:
        """Write `[envs, time, ...]` values, or as many of the newest as fit."""
        count = min(next(iter(values.values())).shape[1], self.steps)
        end = self._cursor + count
        wraps = end > self.steps
        places = np.arange(self._cursor, end) % self.steps if wraps else slice(self._cursor, end)
        for key, by_env in self._by_env.items():
            by_env[:, places] = values[key][:, -count:]
        self._n_step_by_env[:, places] = 1 if n_step is None else n_step[:, -count:]
        self._cursor = end % self.steps
        self.filled = min(self.filled + count, self.steps)

    def newest(self, steps: int) -> ndarray:
        """The `[envs, steps]` rows of the last steps."""
        first_rows = (self._cursor + np.arange(-steps, 0)) % self.steps * self.envs
        return first_rows + np.arange(self.envs)[:, None]

    def draw(self, *shape: int) -> ndarray:
        """The rows of frames, drawn uniformly with replacement."""
        return torch.randint(len(self), shape, device="cpu").numpy()

    def draw_sequences(self, count: int, length: int) -> ndarray:
        """The `[count, length]` rows of consecutive steps, none past an env's newest."""
        starts = torch.randint((self.filled - length + 1) * self.envs, (count, 1), device="cpu")
        oldest = (self._cursor - self.filled) * self.envs
        return self.later(oldest + starts.numpy(), np.arange(length))

    def later(self, rows: ndarray, steps: ndarray) -> ndarray:
        """The rows of the same envs, so many steps later."""
        return (rows + steps * self.envs) % (self.steps * self.envs)

    def batch(self, rows: ndarray) -> Batch:
        """A copy of these rows. Its batch size is theirs."""
        columns = self._columns.items()
        taken = {key: torch.from_numpy(column.take(rows, 0)) for key, column in columns}
        return self.as_added(Batch(taken, rows.shape, self._agent_axes))

    def columns(self) -> Batch:
        """All rows, filled or not, with `n_step`. They share its memory, and so follow `add`."""
        columns = {**self._columns, N_STEP_LIMIT_KEY: self.n_step}
        tensors = {key: torch.from_numpy(column) for key, column in columns.items()}
        return Batch(tensors, (self.steps * self.envs,), self._agent_axes)

    def as_added(self, frames: Batch) -> Batch:
        """Rows of the `columns`, in the dtypes that they came in."""
        return frames.like({**frames, **{key: frames[key].bfloat16() for key in self._bfloat_keys}})

    def state_dict(self) -> dict[str, Any]:
        """The frames that it holds, without a copy."""
        columns = {**self._columns, N_STEP_LIMIT_KEY: self.n_step}
        held = {as_path(key): torch.from_numpy(rows[: len(self)]) for key, rows in columns.items()}
        return {"columns": held, "envs": self.envs, "cursor": self._cursor}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over the newest frames of a buffer of any size, unless the first batch differs.

        With another number of envs, the old envs' steps are laid end to end and dealt out again.
        """
        old_envs = state["envs"]
        for path, column in state["columns"].items():
            shape = column.shape[1:]
            old_steps = len(column) // old_envs
            kept = min(old_steps, math.ceil(self.steps * self.envs / old_envs))
            newest = (state["cursor"] + np.arange(-kept, 0)) % old_steps
            by_env = column.numpy().reshape(old_steps, old_envs, *shape).swapaxes(0, 1)[:, newest]
            frames = by_env.reshape(kept * old_envs, *shape)
            steps, spare = divmod(len(frames), self.envs)
            self._restored[as_key(path)] = frames[spare:].reshape(self.envs, steps, *shape)
        if old_envs != self.envs:  # A target could now run from one env into another.
            del self._restored[N_STEP_LIMIT_KEY]
