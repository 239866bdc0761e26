"""A `SerialEnv` on arrays, for workers that each run on those."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchspecs.envs.arrays import ArrayEnv
from torchspecs.envs.codecs import Arrays


class SerialArrays(ArrayEnv):
    """Each worker keeps its own wrappers, whose functions may hold its simulator."""

    def __init__(self, workers: Sequence[ArrayEnv]) -> None:
        self._workers, self._first_states = workers, [Arrays()] * len(workers)
        self.layout = workers[0].layout.batched(len(workers))

    def reset(self, envs: list[int] | None, **kwargs: Any) -> Arrays:
        own = kwargs.pop("list_of_kwargs", [{}] * len(self._workers))
        for env in range(len(self._workers)) if envs is None else envs:
            self._first_states[env] = self._workers[env].reset(None, **kwargs, **own[env])
        return _joined(self._first_states)

    def step(self, actions: Arrays) -> Arrays:
        return _joined(
            [
                worker.step({key: array[env : env + 1] for key, array in actions.items()})
                for env, worker in enumerate(self._workers)
            ]
        )

    def hand_back(self) -> None:
        for worker in self._workers:
            worker.hand_back()


def _joined(states: Sequence[Arrays]) -> Arrays:
    return {key: np.concatenate([state[key] for state in states]) for key in states[0]}
