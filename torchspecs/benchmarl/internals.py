"""The private steps of BenchMARL's `Experiment` that masks have to change."""

import sys
from traceback import walk_stack
from typing import Any

from benchmarl.experiment import Experiment
from torch import Tensor


class ExperimentWithSteps(Experiment):
    """An `Experiment` that hands those steps to `steps`, along with BenchMARL's own version."""

    def __init__(self, steps: Any, *args: Any) -> None:
        self._steps = steps
        super().__init__(*args)

    def _setup_algorithm(self) -> None:
        self._steps.algorithm(self, super()._setup_algorithm)

    def _setup_collector(self) -> None:
        self._steps.collector(self, super()._setup_collector)

    def _get_excluded_keys(self, group: str) -> Any:
        return self._steps.keys_not_stored(self, group, super()._get_excluded_keys(group))


def experiment_building_its_collector() -> Experiment | None:
    """The caller, if BenchMARL's own set-up is making its collector's env. It tells no task."""
    for frame, _ in walk_stack(sys._getframe(1)):
        if frame.f_code is Experiment._setup_collector.__code__:
            return frame.f_locals["self"]
    return None


def is_written_in_place(tensor: Tensor) -> bool:
    """Whether a new tensor has been assigned to since, even if no value changed."""
    return tensor._version > 0
