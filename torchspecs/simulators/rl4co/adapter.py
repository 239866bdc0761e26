"""An rl4co env as a batch of episodes that begin and end on their own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Categorical, Composite, TensorSpec, Unbounded

from torchspecs.envs.adapter import Adapter, ByGroup
from torchspecs.envs.base import ResetOptions
from torchspecs.envs.codecs import as_array
from torchspecs.envs.tables import AgentGroup
from torchspecs.errors import SetupError, SpecError
from torchspecs.simulators.rl4co import internals as rl4co
from torchspecs.simulators.rl4co.internals import State

if TYPE_CHECKING:
    from rl4co.envs import RL4COEnvBase

_NO_PICTURES = (
    "rl4co draws whole solutions and no frames. Call env.simulator.render(td, actions) with the"
    " actions of an episode."
)


class Rl4co(rl4co.HoldsEnv, Adapter):
    """An rl4co env is stateless, so this holds each env's instance, and the actions taken in it.

    rl4co expects a batch to start together, so the envs are stepped in groups that have taken
    equally many steps. First states are kept apart: their shapes and dtypes may differ.
    """

    takes_copies = False
    mask_source = 'td["action_mask"]'

    def __init__(self, simulator: RL4COEnvBase, num_envs: int | None = None) -> None:
        self.batched = num_envs is not None
        size = num_envs or 1
        with rl4co.own_random_state(0):
            first, later = _sample_states(simulator)
        self._first, self._later = (_rows(state, np.zeros(size, int)) for state in (first, later))
        self._steps = np.zeros(size, int)
        self._actions = np.zeros((size, 1), np.int64)
        self._mixes = rl4co.mixes_step_counts(simulator)
        self._seed(None)
        choices = first["action_mask"].shape[1]
        seen = Composite()
        for key in sorted(first.keys() & later.keys() - rl4co.unobserved(simulator)):
            seen[key] = _spec(key, first[key], later[key], choices)
        self._observed = [*seen.keys(), "action_mask"]
        self._agent = AgentGroup((size,), seen, spaces.Discrete(choices), mask=True)
        super().__init__([simulator], {"": self._agent})

    def _seed(self, seed: int | None) -> None:
        self._random = np.random.default_rng(seed)
        self._spare = _rows(self._first, slice(0))

    def _new_instances(self, count: int) -> State:
        # A whole batch is drawn ahead, since a call costs about the same for one as for all.
        while len(self._spare["done"]) < count:
            with rl4co.own_random_state(int(self._random.integers(2**32))):
                drawn = rl4co.start(self.simulator, self.num_envs)
            for key, old in self._spare.items():
                if drawn[key].shape[1:] != old.shape[1:]:
                    raise SpecError(
                        f"the generator gave {key!r} of shape {list(old.shape[1:])}, and now of"
                        f" {list(drawn[key].shape[1:])}. Pad its instances to one size."
                    )
                self._spare[key] = np.concatenate([old, drawn[key]])
        taken = _rows(self._spare, slice(count))
        self._spare = _rows(self._spare, slice(count, None))
        return taken

    def _reset(self, envs: list[int], seeds: list[int | None], options: ResetOptions) -> None:
        self._store(self._first, np.array(envs), self._new_instances(len(envs)))
        self._steps[envs] = 0

    def _step(self, envs: list[int], actions: ByGroup) -> None:
        agent = self._agent
        rows = np.array(envs)
        rows = rows[~agent.arrays["terminated"][rows, 0]]
        chosen = as_array(actions[""]["action"]).reshape(-1).astype(np.int64)
        if self._steps.max() == self._actions.shape[1]:
            self._actions = np.hstack([self._actions, self._actions])
        steps = self._steps[rows]
        self._actions[rows, steps] = chosen[rows]
        self._steps[rows] += 1
        for taken, some in _split(rows, steps.clip(max=1) if self._mixes else steps):
            state = _rows(self._later if taken else self._first, some)
            self._store(self._later, some, rl4co.step(self.simulator, state, chosen[some]))
        ended = rows[self._later["done"][rows, 0]]
        for taken, some in _split(ended, self._steps[ended]):
            state = _rows(self._later, some)
            solution = self._actions[some, :taken]
            agent.pay(some.tolist(), rl4co.final_reward(self.simulator, state, solution))
        agent.arrays["terminated"][ended] = True

    def _store(self, states: State, rows: np.ndarray, new: State) -> None:
        for key, array in states.items():
            array[rows] = new[key]
        for key in self._observed:
            array = self._agent.arrays[key]
            value = new[key]
            if value.dtype.kind == "f" and np.isinf(value).any():
                value = np.where(np.isinf(value), 0, value)  # No limit, as rl4co's nets read it.
            array[rows] = value.reshape(len(rows), *array.shape[1:])

    def render_problem(self) -> str:
        return _NO_PICTURES

    def render(self) -> object:
        raise SetupError(_NO_PICTURES)


def _rows(state: State, rows: np.ndarray | slice) -> State:
    return {key: array[rows] for key, array in state.items()}


def _split(rows: np.ndarray, labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each label, and the rows that have it."""
    return ((label, rows[labels == label]) for label in np.unique(labels))


def _sample_states(simulator: RL4COEnvBase) -> tuple[State, State]:
    """A first state and a later one. They give the specs, as rl4co's own omit many entries."""
    first = rl4co.start(simulator, 2)
    if "action_mask" not in first or first["action_mask"].ndim != 2:
        raise SpecError(
            f'a {type(simulator).__name__} gives no td["action_mask"] of shape [batch, actions].'
            " Use an env that builds its solution one choice at a time, such as TSPEnv."
        )
    copy = _rows(first, np.arange(len(first["done"])))
    return first, rl4co.step(simulator, copy, first["action_mask"].argmax(-1))


def _spec(key: str, first: np.ndarray, later: np.ndarray, choices: int) -> TensorSpec:
    shape = torch.Size(later.shape[1:])
    kind = np.result_type(first, later).kind
    is_index = key in rl4co.INDICES and kind == "i" and shape.numel() == 1
    if is_index and np.isin(np.append(first, later), range(choices)).all():
        return Categorical(choices)
    if kind == "b":
        return Categorical(2, shape, dtype=torch.bool)
    return Unbounded(shape, dtype=torch.float32 if kind == "f" else torch.int64)
