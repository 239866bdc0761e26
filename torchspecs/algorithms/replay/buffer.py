"""A replay buffer: a ring of the newest steps of every env, in main memory."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from tensordict import NestedKey, TensorDictBase
from torchrl.data import NonTensor, TensorSpec

from torchspecs.algorithms.returns.sequences import Paths
from torchspecs.errors import SetupError
from torchspecs.masks.history import Stage, history_keys
from torchspecs.policy.actor import Actor
from torchspecs.spec.batch import as_path
from torchspecs.torchrl.internals.core import unchecked_tensordict

Key = tuple[str, ...]
_SPANS = ("", "spans")


def stored_sizes(actors: list[Actor]) -> dict[Key, int]:
    """The entries of a step that a loss or a hook may read, with their bytes per frame."""
    spec = actors[0].spec

    def sizes(*specs: Any) -> dict[Key, int]:
        leaves: Iterable[tuple[NestedKey, TensorSpec]] = (
            item for leaf in specs for item in leaf.items(True, True)
        )
        return {
            as_path(key): math.prod(leaf.shape) * leaf.dtype.itemsize
            for key, leaf in leaves
            if not isinstance(leaf, NonTensor) and -1 not in leaf.shape
        }

    state = sizes(spec.observation_spec, spec.state_spec, spec.done_spec)
    following = state | sizes(spec.reward_spec)
    for actor in actors:  # A hook writes limits that the env has no spec for.
        group, agents = actor.group, math.prod(actor.group.agent_shape)
        state[as_path(group.mask_key)] = agents * group.spec.mask_size
        if group.joint_key in actor.limit_keys:
            state[as_path(group.joint_key)] = agents * math.prod(group.branches)
        elif actor.dependent and actor.net.reads_mask:  # It saw the mask from before the draw.
            history_key = history_keys(group.mask_key)[0]
            state[as_path(history_key)] = agents * group.spec.mask_size * len(Stage)
    state |= sizes(spec.action_spec)
    return state | {("next", *key): size for key, size in following.items()}


class Replay:
    """Holds `steps` consecutive steps of each of `envs` envs. It allocates on the first `add`.

    TorchRL's buffers take longer to give a minibatch than a small net takes to learn from it.

    Attributes:
        columns: By key, `[steps * envs, ...]` values. A frame's row is `step * envs + env`.
        spans: By row, the most steps that the frame's target may cover.
        filled: The number of steps held so far.
    """

    def __init__(self, keys: Iterable[Key], envs: int, steps: int) -> None:
        self._keys, self.envs, self.steps = list(keys), envs, steps
        self.columns: dict[Key, ndarray] = {}
        self.spans = np.zeros(steps * envs, np.int8)
        self.filled = self._cursor = 0
        self._shapes: dict[Key, tuple[int, ...]] = {}
        self._bfloats: set[Key] = set()
        self._restored: dict[Key, ndarray] = {}

    def __len__(self) -> int:
        return self.filled * self.envs

    def add(self, batch: TensorDictBase, spans: ndarray | None = None) -> None:
        """Copy an `[envs, time]` batch in, over the oldest steps. Its `spans` stay within it."""
        if not self.columns:
            self._allocate(batch)
        values = {key: batch.get(key) for key in self.columns}
        values |= {key: values[key].float() for key in self._bfloats}
        self._write({key: value.numpy(force=True) for key, value in values.items()}, spans)

    def _allocate(self, batch: TensorDictBase) -> None:
        for key in self._keys:
            if not isinstance(value := batch.get(key, None), torch.Tensor):
                continue
            if value.dtype == torch.bfloat16:  # NumPy has no such type.
                self._bfloats.add(key)
                value = value.float()
            like = value[0, 0].numpy(force=True)
            self.columns[key] = self._new_column(like)
            for depth in range(1, len(key)):
                self._shapes[key[:depth]] = tuple(batch.get(key[:depth]).shape[2:])
        old, self._restored = self._restored, {}
        if all(k in old and old[k].shape[2:] == v.shape[1:] for k, v in self.columns.items()):
            self._write(old, old.get(_SPANS))

    def _new_column(self, like: ndarray) -> ndarray:
        frames = self.steps * self.envs
        try:
            return np.empty((frames, *like.shape), like.dtype)
        except MemoryError as error:
            raise SetupError(
                f"a replay buffer of {frames:,} frames does not fit in memory: {error}. Lower"
                " `buffer_size`."
            ) from error

    def _write(self, values: Mapping[Key, ndarray], spans: ndarray | None) -> None:
        count = min(next(iter(values.values())).shape[1], self.steps)
        steps: Any = slice(self._cursor, self._cursor + count)
        if steps.stop > self.steps:
            steps = np.arange(steps.start, steps.stop) % self.steps
        for key, column in self.columns.items():
            newest = values[key][:, -self.steps :]
            column.reshape(self.steps, self.envs, *column.shape[1:])[steps] = newest.swapaxes(0, 1)
        by_step = self.spans.reshape(self.steps, self.envs)
        by_step[steps] = 1 if spans is None else spans[:, -self.steps :].T
        self._cursor = (self._cursor + count) % self.steps
        self.filled = min(self.filled + count, self.steps)

    def newest(self, steps: int) -> ndarray:
        """The `[envs, steps]` rows of the last steps."""
        starts = (self._cursor + np.arange(-steps, 0)) % self.steps * self.envs
        return starts + np.arange(self.envs)[:, None]

    def draw(self, count: int) -> ndarray:
        """The rows of `count` frames, drawn uniformly with replacement."""
        return torch.randint(len(self), (count,), device="cpu").numpy()

    def draw_sequences(self, count: int, length: int) -> ndarray:
        """The `[count, length]` rows of consecutive steps, none past an env's newest."""
        starts = torch.randint((self.filled - length + 1) * self.envs, (count, 1), device="cpu")
        oldest = (self._cursor - self.filled) * self.envs
        return (oldest + starts.numpy() + np.arange(length) * self.envs) % (self.steps * self.envs)

    def paths(self, rows: ndarray, gamma: float, follows: Callable[[ndarray], ndarray]) -> Paths:
        """Follow each frame through its span, up to the first later row that fails `follows`."""
        spans = self.spans.take(rows)
        ahead = np.arange(spans.max())[:, None]

        def covered() -> ndarray:
            return (rows + np.minimum(ahead, spans - 1) * self.envs) % len(self.spans)

        if len(ahead) > 1:
            passed = follows(covered()[1:].ravel()).reshape(-1, len(rows))
            spans = np.minimum(spans, 1 + np.logical_and.accumulate(passed).sum(0))
        return Paths(covered(), (ahead < spans) * gamma**ahead, spans)

    def transitions(self, paths: Paths, rewards: Iterable[Key]) -> TensorDictBase:
        """A copy of each path as one step, as from TorchRL's `MultiStep`."""
        sample = self.tensordict(paths.rows[0], paths.rows[-1])
        for key in self.columns.keys() & rewards:
            sample.set(key, torch.from_numpy(paths.summed(self.columns[key])).float())
        return sample.set("steps_to_next_obs", torch.from_numpy(paths.lengths))

    def tensordict(self, rows: ndarray, ends: ndarray | None = None) -> TensorDictBase:
        """A copy of these rows, on the CPU. "next" is that of `ends`, if given."""
        levels: dict[Key, dict[str, Any]] = {key: {} for key in [(), *self._shapes]}
        for key, column in self.columns.items():
            value = torch.from_numpy(
                column.take(ends if ends is not None and key[0] == "next" else rows, 0)
            )
            levels[key[:-1]][key[-1]] = value.bfloat16() if key in self._bfloats else value
        for key in sorted(self._shapes, key=len, reverse=True):
            shape = torch.Size(rows.shape + self._shapes[key])
            levels[key[:-1]][key[-1]] = unchecked_tensordict(levels[key], shape)
        return unchecked_tensordict(levels[()], torch.Size(rows.shape))

    def state_dict(self) -> dict[str, Any]:
        """The frames that it holds, without a copy."""
        columns = {key: torch.from_numpy(v[: len(self)]) for key, v in self.columns.items()}
        columns[_SPANS] = torch.from_numpy(self.spans[: len(self)])
        return {"columns": columns, "envs": self.envs, "cursor": self._cursor}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over the newest frames of a buffer of any size, unless the first batch differs.

        With another number of envs, the old envs' steps are laid end to end and dealt out again.
        """
        envs = state["envs"]
        for key, column in state["columns"].items():
            filled, shape = len(column) // envs, column.shape[1:]
            kept = min(filled, math.ceil(self.steps * self.envs / envs))
            steps = (state["cursor"] + np.arange(-kept, 0)) % filled
            frames = column.numpy().reshape(filled, envs, *shape).swapaxes(0, 1)[:, steps]
            each = kept * envs // self.envs
            frames = frames.reshape(kept * envs, *shape)[kept * envs - each * self.envs :]
            self._restored[tuple(key)] = frames.reshape(self.envs, each, *shape)
        if envs != self.envs:  # A span could now cross from one env into another.
            del self._restored[_SPANS]
