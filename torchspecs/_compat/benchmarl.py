"""The private steps of BenchMARL's `Experiment` that masks have to change."""

from typing import Any

from benchmarl.experiment import Experiment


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
