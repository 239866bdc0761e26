"""The private steps of BenchMARL's `Experiment` that masks have to change."""

import sys
from collections.abc import Callable
from traceback import walk_stack
from typing import Protocol

from benchmarl.experiment import Experiment
from tensordict import NestedKey
from torch import Tensor


class Steps(Protocol):
    """Each is given BenchMARL's own version of the step, or its result."""

    def algorithm(self, experiment: Experiment, original: Callable[[], None]) -> None: ...

    def collector(self, experiment: Experiment, original: Callable[[], None]) -> None: ...

    def keys_not_stored(
        self, experiment: Experiment, group: str, original: list[NestedKey]
    ) -> list[NestedKey]: ...


class ExperimentWithSteps(Experiment):
    """An `Experiment` that hands those steps to `steps`."""

    def __init__(self, steps: Steps, *args: object) -> None:
        self._steps = steps
        super().__init__(*args)

    def _setup_algorithm(self) -> None:
        self._steps.algorithm(self, super()._setup_algorithm)

    def _setup_collector(self) -> None:
        self._steps.collector(self, super()._setup_collector)

    def _get_excluded_keys(self, group: str) -> list[NestedKey]:
        return self._steps.keys_not_stored(self, group, super()._get_excluded_keys(group))


def experiment_building_its_collector() -> Experiment | None:
    """The caller, if BenchMARL's own set-up is making its collector's env.

    BenchMARL shows a task neither its model nor its config, so only the stack leads to them.
    """
    for frame, _ in walk_stack(sys._getframe(1)):
        if frame.f_code is Experiment._setup_collector.__code__:
            return frame.f_locals["self"]
    return None


def is_written_in_place(tensor: Tensor) -> bool:
    """Whether a new tensor has been assigned to since, even if no value changed."""
    return tensor._version > 0
