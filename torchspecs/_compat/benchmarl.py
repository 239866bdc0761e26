"""The private steps of BenchMARL's `Experiment` that masks have to change."""

from collections.abc import Callable
from typing import Any, Protocol

from benchmarl.experiment import Experiment
from tensordict import NestedKey


class SetupSteps(Protocol):
    """Replacements for those steps. Each gets BenchMARL's own step as `original`."""

    def algorithm(self, experiment: Any, original: Callable[[], None]) -> None: ...

    def collector(self, experiment: Any, original: Callable[[], None]) -> None: ...

    def keys_not_stored(
        self, experiment: Any, group: str, original: list[NestedKey]
    ) -> list[NestedKey]: ...


class ExperimentWithSteps(Experiment):
    """An `Experiment` that is set up through `steps`."""

    def __init__(self, steps: SetupSteps, *args: Any) -> None:
        self._steps = steps
        super().__init__(*args)

    def _setup_algorithm(self) -> None:
        self._steps.algorithm(self, super()._setup_algorithm)

    def _setup_collector(self) -> None:
        self._steps.collector(self, super()._setup_collector)

    def _get_excluded_keys(self, group: str) -> list[NestedKey]:
        return self._steps.keys_not_stored(self, group, super()._get_excluded_keys(group))
