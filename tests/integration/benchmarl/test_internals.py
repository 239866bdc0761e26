"""What `_compat` assumes of BenchMARL's internals. A failure here means that they changed."""

from benchmarl.algorithms import IqlConfig

from tests.integration.benchmarl.market import MarketTask, mlp, settings
from torchspecs.benchmarl.internals import ExperimentWithSteps


class Recording(list):
    def algorithm(self, experiment, original):
        original()
        self.append(("algorithm", hasattr(experiment, "losses")))

    def collector(self, experiment, original):
        self.append(("collector", hasattr(experiment, "collector")))
        original()

    def keys_not_stored(self, experiment, group, original):
        self.append((group, "info" in original))
        return original


def test_an_experiment_goes_through_the_steps_that_we_replace(tmp_path):
    steps, algorithm = Recording(), IqlConfig.get_from_yaml()
    ExperimentWithSteps(steps, MarketTask(), algorithm, mlp(), 0, settings(tmp_path)).run()
    assert steps[:3] == [("algorithm", True), ("collector", False), ("agents", True)]
